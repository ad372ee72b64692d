"""What happened between the simulator and the policy in training, and is in no deployed policy."""

import math
from collections.abc import Collection, Iterator

import gymnasium
from gymnasium import wrappers

from canter._sources.preprocessed import Preprocessed, innermost
from canter.envs import EnvBase, MultiThreadedEnv, PettingZooWrapper, TransformedEnv
from canter.envs.libs._gym_single import FrameSkip
from canter.envs.transforms import FrameSkipTransform, NoopResetEnv, StepCounter

_HARMLESS = (
    gymnasium.RewardWrapper,
    wrappers.NormalizeReward,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeLimit,
)


def of_transforms(env: EnvBase) -> Iterator[str]:
    for transform in env.chain if isinstance(env, Preprocessed) else ():
        if isinstance(transform, FrameSkipTransform) and transform.frame_skip > 1:
            yield _repeat(transform.frame_skip)
        elif isinstance(transform, NoopResetEnv) and transform.noops:
            yield f"the policy does not take the up to {transform.noops} random first steps"
        elif isinstance(transform, StepCounter) and transform.max_steps:
            yield f"the policy counts steps, but does not end an episode at {transform.max_steps}"


def of_env(env: EnvBase, included: Collection[str] = ()) -> Iterator[str]:
    """`included` names the wrappers and transforms that the policy does hold."""
    own, simulator = innermost(env, past_transforms=False), innermost(env)
    if isinstance(simulator, MultiThreadedEnv):
        yield "the policy reads EnvPool's observations, and holds none of its preprocessing"
    elif isinstance(own, TransformedEnv):
        found = dict.fromkeys(type(part).__name__ for part in own._flat(own.transform))
        if names := [name for name in found if name not in included]:
            yield f"the policy does not hold the env's own transforms: {', '.join(names)}"
    if isinstance(simulator, PettingZooWrapper):
        yield f"each array has a row for each agent of its group: {simulator.group_map}"
    layers = [layer for layer in _wrappers(simulator) if not isinstance(layer, _HARMLESS)]
    kinds = [type(layer) for layer in layers]
    if wrappers.AtariPreprocessing in kinds and kinds[:1] == [wrappers.TransformObservation]:
        yield (
            "the policy does not hold the Atari preprocessing: make the game with frameskip=1, "
            f"and wrap it in Gymnasium's AtariPreprocessing(env, frame_skip={frames_per_step(env)})"
            " and FrameStackObservation(env, 4)"
        )
        return
    if (skip := getattr(getattr(simulator, "unwrapped", None), "_frameskip", None)) is not None:
        yield f"the game must be made with frameskip={skip}"
    for layer in layers:
        if isinstance(layer, FrameSkip):
            yield _repeat(layer._count)
        elif isinstance(layer, wrappers.AddRenderObservation):
            yield 'the policy does not draw: its image is env.render(), in the mode "rgb_array"'
        elif type(layer).__name__ not in included:
            yield f"the policy does not hold the env's wrapper {type(layer).__name__}"


def frames_per_step(env: EnvBase) -> int:
    """How many steps of the simulator one action lasts."""
    chain = env.chain if isinstance(env, Preprocessed) else []
    skips = [part.frame_skip for part in chain if isinstance(part, FrameSkipTransform)]
    for layer in _wrappers(innermost(env)):
        if isinstance(layer, FrameSkip):
            skips.append(layer._count)
        elif isinstance(layer, wrappers.AtariPreprocessing):
            skips.append(layer.frame_skip)
    return math.prod(skips)


def _wrappers(simulator: EnvBase) -> Iterator[object]:
    layer = getattr(getattr(simulator, "_driver", None), "env", None)
    while isinstance(layer, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield layer
        layer = layer.env


def _repeat(count: int) -> str:
    return f"the policy does not skip frames: repeat each of its actions for {count} steps"

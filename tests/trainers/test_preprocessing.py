from functools import partial

import pytest
import torch
import yaml
from toys import Counting

from canter._config.base import Group, plain
from canter._config.transforms import Transforms
from canter._errors import UsageError
from canter._sources.env_source import EnvSource
from canter._sources.evaluation import evaluation_env
from canter._sources.preprocessed import statistics_in
from canter.collectors import Collector
from canter.envs import CatFrames, Transform
from canter.trainers import evaluate


class Settings(Group):
    transforms: Transforms = ()


def source(transforms, env=Counting):
    return EnvSource(env, {}, Settings(transforms=transforms).transforms)


class Bonus(Transform):
    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("reward", next_tensordict["reward"] + 100)


def test_text_and_objects_are_saved_alike():
    text = "[{name: CatFrames, N: 2, dim: -1, in_keys: [[a, b]]}, DoubleToFloat, "
    text += "{name: ClipTransform, high: [1e3, 2]}]"
    objects = [
        {"name": CatFrames, "N": 2, "dim": -1, "in_keys": [("a", "b")]},
        "DoubleToFloat",
        {"name": "ClipTransform", "high": torch.tensor([1000.0, 2.0])},
    ]
    saved = yaml.safe_load(yaml.safe_dump(plain(Settings(transforms=objects))))
    assert Settings(**saved) == Settings(transforms=text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[CatFrame]", 'no transform "CatFrame"; the nearest is "CatFrames"'),
        ("[{name: CatFrames, n: 4}]", 'CatFrames takes no "n"; the nearest is "N"'),
        ("[{name: CatFrames, N: 4}]", "CatFrames needs dim"),
        ("[{name: CatFrames, N: 2.5, dim: -1}]", "CatFrames's N is 2.5, but must be a valid int"),
        ("[{name: CatFrames, N: 1000000, dim: -1}]", "at most 256"),
        ("[{name: CatFrames, N: 4, dim: 0}]", "counts dimensions from the end"),
        ("[{name: ObservationNorm, loc: .nan, scale: 1}]", "finite"),
        ("[{name: ObservationNorm, loc: [[1], 2], scale: 1}]", "cannot make ObservationNorm"),
        ("[{CatFrames: {N: 4}}]", "each transform needs a name"),
        ("[RewardSum]", "leave RewardSum out"),
        ("[StepCounter, NoopResetEnv]", "put NoopResetEnv before StepCounter"),
        ("[{name: mine.py}]", "file.py:Name"),
        ("[{name: ", "expected the node content"),
        ("[{name: CatFrames, N: 4, dim: -1}]", 'needs "pixels".*nearest is "observation"'),
        ("[{name: 'builtins:dict'}]", "made a dict, not a"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        source(text).sample()


@pytest.mark.filterwarnings("ignore:the transforms change the reward")
@pytest.mark.parametrize(
    ("transforms", "first"),
    [
        (
            "[{name: RewardScaling, loc: 0, scale: 7}, {name: FrameSkipTransform, frame_skip: 2}]",
            14,
        ),
        ([Bonus], 101),
    ],
)
def test_evaluation_reports_the_envs_own_reward(transforms, first):
    envs = source(transforms, partial(next, map(Counting, [5, 5, 5, 3])))
    assert envs.one().rollout(1)["next", "reward"].item() == first
    assert evaluate(None, evaluation_env(envs, 2), 4).returns == [5, 5, 3, 3]


def test_statistics_follow_training_and_are_pooled():
    envs = source("[{name: VecNorm, in_keys: [observation], decay: 1}]")
    collectors = [Collector(envs.batch(1), frames_per_batch=frames) for frames in (2, 4)]
    for collector in collectors:
        next(iter(collector))
    pooled = statistics_in({"workers": [collector.state_dict() for collector in collectors]})
    seen = torch.tensor([0, 1, 2, 0, 1, 2, 3, 4.0])
    assert pooled["transforms.0.moments.0.mean"].item() == pytest.approx(seen.mean())
    assert pooled["transforms.0.moments.0.var"].item() == pytest.approx(seen.var(correction=0))
    envs.follow(collectors[1])
    env = envs.freeze(evaluation_env(envs, 3))
    assert env.eval().reset()["observation"].flatten().tolist() == [pytest.approx(-(2**0.5))] * 3


def test_observation_norm_is_calibrated_once_and_alike():
    one, many = (source("[ObservationNorm]", "Pendulum-v1").batch(n).chain[0] for n in (1, 3))
    assert (one.loc.shape, torch.equal(one.scale, many.scale)) == ((3,), True)

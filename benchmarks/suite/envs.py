"""Rollouts, `step_mdp` and collectors."""

import itertools
import sys
from functools import partial

import gymnasium
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from .rows import Group, Row, both, part

STEPS, ENVS = 250, 8


def bare_loop(env, steps):
    """A Gymnasium env alone, with actions that were drawn beforehand."""
    actions = [env.action_space.sample() for _ in range(steps)]

    def run():
        env.reset()
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return run


def bare(name, steps, device):
    return bare_loop(gymnasium.make(name, disable_env_checker=True), steps)


def vector(name, mode, device):
    options = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    if mode == "async" and sys.platform == "linux":
        options["context"] = "fork"  # its default, until TorchRL is imported
    env = gymnasium.make_vec(name, ENVS, mode, options, disable_env_checker=True)
    actions = [env.action_space.sample() for _ in range(STEPS)]
    yield lambda: (env.reset(), [env.step(action) for action in actions])
    env.close()


def gym_env(library, name, **options):
    return part(library, "envs").GymEnv(name, **options)


def rollout(library, name, kind, device):
    envs, make = part(library, "envs"), partial(gym_env, library, name)
    env = getattr(envs, kind)(ENVS, make) if kind.endswith("Env") else make()
    env = envs.TransformedEnv(env, envs.StepCounter(50)) if kind == "StepCounter" else env
    env = env if device.type == "cpu" else env.to(device)
    yield partial(env.rollout, STEPS, break_when_any_done=False)
    env.close()


def rollout_row(name, kind, targets):
    mode = {"SerialEnv": "sync", "ParallelEnv": "async"}.get(kind)
    frames = STEPS * (ENVS if mode else 1)
    sides = both(rollout, name, kind) | {"bare env": partial(bare, name, frames)}
    sides |= {"Gymnasium's vector env": partial(vector, name, mode)} if mode else {}
    return Row(f"{name}, {kind}", sides, {"TorchRL": None} | targets, frames)


ROLLOUTS = [
    rollout_row("CartPole-v1", "simple", {"TorchRL": 8}),
    rollout_row("CartPole-v1", "StepCounter", {"TorchRL": 10}),
    rollout_row("CartPole-v1", "SerialEnv", {"TorchRL": 15}),
    rollout_row("CartPole-v1", "ParallelEnv", {"TorchRL": 15}),
    rollout_row("HalfCheetah-v5", "simple", {"bare env": 0.7}),
    rollout_row("HalfCheetah-v5", "SerialEnv", {"bare env": 0.85}),
    rollout_row("HalfCheetah-v5", "ParallelEnv", {"bare env": 1.25}),
]

FLAGS = "keep_other", "exclude_reward", "exclude_done", "exclude_action"


def step_mdp(library, nested, flags, device):
    ends = {name: torch.zeros(1, dtype=torch.bool) for name in ("done", "terminated", "truncated")}
    now = {"observation": torch.zeros(4), "action": torch.zeros(2), **ends}
    following = {"observation": torch.zeros(4), "reward": torch.zeros(1), **ends}
    if nested:
        now, following = {"agents": now}, {"agents": following}
        flags = flags | {f"{key}_keys": [("agents", key)] for key in ("reward", "done", "action")}
    step = TensorDict(now | {"next": following}).apply(lambda x: x.to(device))
    return partial(part(library, "envs").step_mdp, step, **flags)


def flags_row(nested, *values):
    flags = dict(zip(FLAGS, values, strict=True))
    name = ", ".join(["nested" if nested else "flat", *(flag for flag in flags if flags[flag])])
    return Row(name, both(step_mdp, nested, flags), {"TorchRL": None})


DEFAULTS = [Row("step_mdp", both(step_mdp, False, {}), {"TorchRL": 2})]
COMBINATIONS = [flags_row(*values) for values in itertools.product((False, True), repeat=5)]


def cheetah(library):
    envs = part(library, "envs")
    return envs.TransformedEnv(envs.GymEnv("HalfCheetah-v5"), envs.DoubleToFloat())


def small_policy():
    net = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 6), nn.Tanh())
    return TensorDictModule(net, ["observation"], ["action"])


def pendulum_pixels(library):
    return gym_env(library, "Pendulum-v1", from_pixels=True, pixels_only=True)


class Glance(nn.Linear):
    def forward(self, pixels):
        return super().forward(pixels[..., ::50, ::50, :].flatten(-3) / 255).tanh()


def pixel_policy():
    return TensorDictModule(Glance(300, 1), ["pixels"], ["action"])


def collect(library, kind, make, policy, frames, batches, compile, device):
    source = partial(make, library)
    collector = getattr(part(library, "collectors"), kind)(
        source if kind == "Collector" else [source] * 2,
        policy().to(device),
        frames_per_batch=frames,
        compile_policy=compile,
        **({} if device.type == "cpu" else {"policy_device": device}),
    )
    stream = iter(collector)

    def run():
        for _ in range(batches):
            next(stream)

    yield run
    collector.shutdown()


def collector_row(kind, make, policy, frames, target=None):
    # An asynchronous collector works ahead between its turns, so a turn has many batches.
    batches = 16 if "Async" in kind else 1
    shared = kind, make, policy, frames, batches
    sides = both(collect, *shared, False)
    sides |= both(collect, *shared, True, form="compiled") if target else {}
    return Row(kind, sides, {"TorchRL": target}, frames * batches)


KINDS = {"Collector": 2.5, "MultiSyncCollector": 3, "MultiAsyncCollector": 2}
COLLECTORS = [collector_row(kind, cheetah, small_policy, 400, x) for kind, x in KINDS.items()]
PIXELS = [collector_row(kind, pendulum_pixels, pixel_policy, 20) for kind in KINDS]

GROUPS = [
    Group("envs/rollouts", "µs a frame", ROLLOUTS, rounds=21, seconds=0.08, parallel=True),
    Group("envs/step_mdp", "µs", DEFAULTS),
    Group("envs/step_mdp_flags", "µs", COMBINATIONS, rounds=7, seconds=0.005),
    Group("collectors/states", "µs a frame", COLLECTORS, rounds=5, seconds=0.2, parallel=True),
    Group("collectors/pixels", "µs a frame", PIXELS, rounds=3, seconds=0.2, parallel=True),
]

"""Rollouts, step_mdp and collectors beside TorchRL's. Run it in the peers' environment.

Name parts to run only those: rollouts, step_mdp, collectors, pixels.
"""

import contextlib
import importlib
import sys
from functools import partial

import gymnasium
import torch
from common import bare, header, race, row, verdict
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

LIBRARIES = ("canter", "torchrl")


def part(library, name):
    return importlib.import_module(f"{library}.{name}")


def gym_env(library, name, **kwargs):
    return part(library, "envs").GymEnv(name, **kwargs)


def run_alone(env, steps):
    env.rollout(steps, break_when_any_done=False)


def rollouts():
    steps = 250
    header("Rollout, us a frame", "canter", "TorchRL", "Bare env", "Ratio", "Target")
    for name, kind, target in [
        *(
            ("CartPole-v1", *x)
            for x in [("simple", 8), ("StepCounter", 10), ("SerialEnv", 15), ("ParallelEnv", 15)]
        ),
        *(
            ("HalfCheetah-v5", *x)
            for x in [("simple", 0.7), ("SerialEnv", 0.85), ("ParallelEnv", 1.25)]
        ),
    ]:
        calls, made = {"bare": bare(gymnasium.make(name, disable_env_checker=True), steps)}, []
        for library in LIBRARIES:
            envs, make = part(library, "envs"), partial(gym_env, library, name)
            env = getattr(envs, kind)(8, make) if kind.endswith("Env") else make()
            env = envs.TransformedEnv(env, envs.StepCounter(50)) if kind == "StepCounter" else env
            calls[library] = partial(env.rollout, steps, break_when_any_done=False)
            made.append(env)
        if (
            kind == "ParallelEnv" and target < 2
        ):  # the most that these cores give: workers that never wait
            calls["unsynchronised"] = partial(made[0]._each, run_alone, [steps] * 8)
        times = race(calls, rounds=9, seconds=0.1)
        times = {
            k: t / steps / (1 if k == "bare" else env.batch_size.numel()) for k, t in times.items()
        }
        against = "torchrl" if name == "CartPole-v1" else "bare"
        ratio, goal = verdict(times[against] / times["canter"], target)
        cells = (f"{times[key]:.1f}" for key in (*LIBRARIES, "bare"))
        row(f"{name}, {kind}", *cells, ratio + (" the bare env" if against == "bare" else ""), goal)
        if "unsynchronised" in times:
            free = times["unsynchronised"]
            row(
                "the same workers, never waiting",
                f"{free:.1f}",
                "",
                "",
                f"{times['bare'] / free:.2f}x the bare env",
                "",
            )
        for env in made:
            env.close()


def step_mdp():
    header("us", "canter", "TorchRL", "Ratio", "Target")
    flags = {name: torch.zeros(1, dtype=torch.bool) for name in ("done", "terminated", "truncated")}
    following = {"observation": torch.zeros(4), "reward": torch.zeros(1), **flags}
    td = TensorDict(observation=torch.zeros(4), action=torch.zeros(2), **flags, next=following)
    times = race({name: partial(part(name, "envs").step_mdp, td) for name in LIBRARIES})
    cells = (f"{times[name]:.1f}" for name in LIBRARIES)
    row("step_mdp", *cells, *verdict(times["torchrl"] / times["canter"], 2))


def cheetah(library):
    envs = part(library, "envs")
    return envs.TransformedEnv(envs.GymEnv("HalfCheetah-v5"), envs.DoubleToFloat())


def race_collectors(make, policy, frames, targets, compiled):
    kinds = ("Collector", "MultiSyncCollector", "MultiAsyncCollector")
    header(
        "Collector, us a frame",
        "canter",
        "compiled",
        "TorchRL",
        "compiled",
        "Best to best",
        "Target",
    )
    for kind, target in zip(kinds, targets, strict=True):
        # An asynchronous collector works ahead, so it is timed over many batches.
        batches = 16 if "Async" in kind else 2
        with contextlib.ExitStack() as stack:
            calls = {}
            for library in LIBRARIES:
                for compile_policy in (False, True)[: 1 + compiled]:
                    source = partial(make, library)
                    collector = getattr(part(library, "collectors"), kind)(
                        source if kind == "Collector" else [source] * 2,
                        policy,
                        frames_per_batch=frames,
                        compile_policy=compile_policy,
                    )
                    stack.callback(collector.shutdown)
                    stream = iter(collector)
                    calls[library, compile_policy] = lambda s=stream, n=batches: [
                        next(s) for _ in range(n)
                    ]
            times = race(calls, rounds=5, seconds=0.2)
        times = {key: value / frames / batches for key, value in times.items()}
        ours, theirs = (min(t for key, t in times.items() if key[0] == name) for name in LIBRARIES)
        cells = (
            f"{times[name, c]:.0f}" if (name, c) in times else ""
            for name in LIBRARIES
            for c in (False, True)
        )
        row(
            kind,
            *cells,
            *(verdict(theirs / ours, target) if target else (f"{theirs / ours:.2f}x", "")),
        )


def collectors():
    net = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 6), nn.Tanh())
    policy = TensorDictModule(net, ["observation"], ["action"])
    race_collectors(cheetah, policy, 400, (2.5, 3, 2), compiled=True)


def pendulum_pixels(library):
    return gym_env(library, "Pendulum-v1", from_pixels=True, pixels_only=True)


class Glance(nn.Linear):
    def forward(self, pixels):
        return super().forward(pixels[..., ::50, ::50, :].flatten(-3) / 255).tanh()


def pixels():
    policy = TensorDictModule(Glance(300, 1), ["pixels"], ["action"])
    race_collectors(pendulum_pixels, policy, 40, (None,) * 3, compiled=False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for function in (rollouts, step_mdp, collectors, pixels):
        if function.__name__ in sys.argv[1:] or not sys.argv[1:]:
            function()
            print()

"""Each adapter's `rollout` beside a plain loop over its simulator, and the native envs."""

from functools import partial

import gymnasium
import numpy as np
import torch
from tensordict.nn import TensorDictModule

from .envs import bare_loop
from .rows import Group, Row, part


def named(name, count=None, **options):
    registry = part("canter", "envs.libs.registry")
    return registry.make_batched(name, count) if count else registry.make_env(name, **options)


def sync_vector(name, count):
    vector = gymnasium.make_vec(name, count, "sync", disable_env_checker=True)
    return part("canter", "envs").GymWrapper(vector, True)


def pooled(name, count):
    return part("canter", "envs").MultiThreadedEnv(count, name)


def gym_loop(env, steps):
    return bare_loop(env._env, steps)


def control_loop(env, steps):
    raw, actions = env._env._env, env.action_spec.rand(steps).numpy()
    return lambda: (raw.reset(), [raw.step(action).reward for action in actions])


def vector_loop(env, steps):
    """It leaves resets to the simulator, so some of its frames are no real steps."""
    raw, actions = env._env, env.action_spec.rand(steps).numpy()
    actions = actions.astype(np.int32) if actions.dtype == np.int64 else actions
    return lambda: (raw.reset(), [raw.step(action)[1] for action in actions])


def zoo_loop(env, steps):
    raw = env._env
    actions = [{a: raw.action_space(a).sample() for a in raw.possible_agents} for _ in range(steps)]

    def loop():
        raw.reset()
        for action in actions:
            raw.step(action)
            if not raw.agents:
                raw.reset()

    return loop


def rollout(env, steps):
    return partial(env.rollout, steps, break_when_any_done=False)


def adapter_row(label, make, loop, steps, count=1):
    def side(run, device):
        env = make()
        yield run(env, steps)
        env.close()

    sides = {"canter": partial(side, rollout), "bare env": partial(side, loop)}
    return Row(label, sides, {"bare env": None}, steps * count)


def single(name, loop, steps, pixels=False):
    make = partial(named, name, from_pixels=True) if pixels else partial(named, name)
    return adapter_row(name + ", pixels" * pixels, make, loop, steps)


def batched(label, make, name, steps, count):
    return adapter_row(f"{label} x{count}", partial(make, name, count), vector_loop, steps, count)


ADAPTERS = [
    single("CartPole-v1", gym_loop, 5000),
    single("HalfCheetah-v5", gym_loop, 2000),
    single("CartPole-v1", gym_loop, 50, pixels=True),
    single("ALE/Pong-v5", gym_loop, 300),
    single("dmc/cheetah-run", control_loop, 900),
    single("pettingzoo/mpe2.simple_spread_v4", zoo_loop, 100),
    batched("CartPole-v1, sync", sync_vector, "CartPole-v1", 500, 16),
    batched("envpool/CartPole-v1", named, "envpool/CartPole-v1", 500, 16),
    batched("envpool/HalfCheetah-v5", named, "envpool/HalfCheetah-v5", 100, 16),
    batched("envpool/Pong-v5", pooled, "Pong-v5", 50, 8),
]

STEPS, ENVS = 128, 16


def native(acts, compile, device):
    """The policy samples from a 64x64 network."""
    modules = part("canter", "modules")
    net = TensorDictModule(modules.MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    choice = torch.distributions.Categorical
    policy = modules.ProbabilisticActor(net, ["logits"], distribution_class=choice).to(device)
    collector = part("canter", "collectors").Collector(
        part("canter", "envs.native").CartPole(ENVS, device=device),
        policy if acts else None,
        frames_per_batch=STEPS * ENVS,
        compile_policy=compile,
    )
    yield partial(next, iter(collector))
    collector.shutdown()


NATIVE = [
    Row(name, {"canter": partial(native, *how)}, units=STEPS * ENVS)
    for name, how in {
        "random actions": (False, False),
        "eager policy": (True, False),
        "captured policy": (True, True),
    }.items()
]

GROUPS = [
    Group("simulators/adapters", "µs a frame", ADAPTERS, rounds=5, seconds=0.05, parallel=True),
    Group("simulators/native", "µs a frame", NATIVE),
]

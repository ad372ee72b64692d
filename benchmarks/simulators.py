"""Each adapter's `rollout` beside a plain loop over its simulator, in microseconds a frame."""

import sys
from functools import partial

import gymnasium
import numpy as np
import torch
from common import bare, header, race, row
from tensordict.nn import TensorDictModule, TensorDictSequential

from canter._capture import Capture
from canter.envs import GymWrapper, MultiThreadedEnv
from canter.envs._acting import Acting
from canter.envs._stream import Stream
from canter.envs.libs.registry import make_batched, make_env
from canter.modules import MLP


def gym_loop(env, steps):
    return bare(env._env, steps)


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


def adapters():
    def sync(name):
        return GymWrapper(gymnasium.make_vec(name, 16, "sync", disable_env_checker=True), True)

    header("Env", "Bare", "canter", "Added", packages=("torch", "gymnasium"))
    for label, env, loop, steps in [
        ("CartPole-v1", make_env("CartPole-v1"), gym_loop, 5000),
        ("HalfCheetah-v5", make_env("HalfCheetah-v5"), gym_loop, 2000),
        ("CartPole-v1, pixels", make_env("CartPole-v1", from_pixels=True), gym_loop, 50),
        ("ALE/Pong-v5", make_env("ALE/Pong-v5"), gym_loop, 300),
        ("CartPole-v1, sync x16", sync("CartPole-v1"), vector_loop, 500),
        ("dmc/cheetah-run", make_env("dmc/cheetah-run"), control_loop, 900),
        ("envpool/CartPole-v1 x16", make_batched("envpool/CartPole-v1", 16), vector_loop, 500),
        (
            "envpool/HalfCheetah-v5 x16",
            make_batched("envpool/HalfCheetah-v5", 16),
            vector_loop,
            200,
        ),
        ("envpool/Pong-v5 x8", MultiThreadedEnv(8, "Pong-v5"), vector_loop, 50),
        ("simple_spread_v4", make_env("pettingzoo/mpe2.simple_spread_v4"), zoo_loop, 300),
    ]:
        rollout = partial(env.rollout, steps, break_when_any_done=False)
        times = race({"bare": loop(env, steps), "ours": rollout}, rounds=5, seconds=0.1)
        bare, ours = (taken / steps / env.batch_size.numel() for taken in times.values())
        row(label, f"{bare:.1f}", f"{ours:.1f}", f"{ours - bare:.1f}")


@torch.no_grad()
def native():
    """Batches of 128 steps of 16 envs. The policy samples from a 64x64 network."""
    policy = TensorDictSequential(
        TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]),
        TensorDictModule(
            lambda x: (x - torch.rand_like(x).log().neg().log()).argmax(-1), ["logits"], ["action"]
        ),
    )

    def batches(acts, captured, whole):
        env = make_batched("native/CartPole-v1", 16)
        env._traceable = whole
        stream = Stream(env, capture=Capture("the policy", policy, env) if captured else None)
        acting = Acting(env, policy, None) if acts else None
        stream.restart()
        return lambda: stream.run(128, acting)

    ways = {
        "random actions": batches(False, False, False),
        "eager policy": batches(True, False, False),
        "captured policy, numpy step": batches(True, True, False),
        "policy and step in one graph": batches(True, True, True),
    }
    header("native/CartPole-v1 x16", "canter", packages=("torch",))
    for label, taken in race(ways).items():
        row(label, f"{taken / 128 / 16:.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ["adapters", "native"]:
        {"adapters": adapters, "native": native}[part]()

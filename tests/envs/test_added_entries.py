"""Transforms that add, drop or reshape entries, inside an env."""

import pytest
import torch
from tensordict.nn import TensorDictModuleBase

from canter.collectors import Collector
from canter.data import Unbounded
from canter.envs import (
    CenterCrop,
    Compose,
    DMControlEnv,
    DMControlWrapper,
    DTypeCastTransform,
    EndOfLifeTransform,
    GymEnv,
    PermuteTransform,
    PettingZooEnv,
    SelectTransform,
    SerialEnv,
    SqueezeTransform,
    StepCounter,
    TensorDictPrimer,
    UnsqueezeTransform,
    check_env_specs,
)


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("captured", [False, True])
def test_a_primed_entry_is_the_policys_until_its_episode_ends(captured):
    class Counting(TensorDictModuleBase):
        in_keys, out_keys = ("count",), ("action", ("next", "count"))

        def forward(self, step):
            step["next", "count"] = step["count"] + 1
            return step.set("action", step["count"] * 0)

    env = SerialEnv(2, lambda: GymEnv("Pendulum-v1").append_transform(StepCounter(3)))
    env = env.append_transform(TensorDictPrimer(count=Unbounded((1,)), default_value=10.0))
    batch = Collector(env, Counting(), frames_per_batch=10, compile_policy=captured).next()
    assert batch["count"][..., 0].tolist() == [[10, 11, 12, 10, 11]] * 2


def test_a_lost_life_is_marked_while_the_game_goes_on():
    env = GymEnv("ALE/Breakout-v5", categorical_action_encoding=True, frame_skip=4)
    env = env.append_transform(EndOfLifeTransform())
    env.set_seed(0)
    steps = env.rollout(90, lambda td: td.set("action", torch.tensor(1)))
    lost = steps["next", "lives"] < steps["lives"]
    assert lost.any()
    assert steps["next", "end-of-life"].flatten().equal(lost)
    assert not steps["next", "done"].any()


def test_reshaped_entries_fit_their_specs():
    chain = Compose(
        PermuteTransform((-1, -3, -2), ["pixels"]),
        CenterCrop(4, 6),
        UnsqueezeTransform(-4, in_keys=["pixels"]),
        SqueezeTransform(-4, in_keys=["pixels"]),
        DTypeCastTransform(torch.uint8, torch.float32),
        SelectTransform("pixels"),
    )
    env, raw = (GymEnv("Pendulum-v1", from_pixels=True, pixels_only=False) for _ in range(2))
    check_env_specs(env := env.append_transform(chain))
    env.set_seed(0), raw.set_seed(0)
    assert env.observation_keys == ["pixels"]
    assert env.reset()["pixels"].equal(
        raw.reset()["pixels"][248:252, 247:253].permute(2, 0, 1).float()
    )


def test_a_wrapped_task_is_the_one_of_that_name():
    named = DMControlEnv("cartpole", "swingup")
    from dm_control import suite  # after canter has chosen how it draws without a display

    wrapped = DMControlWrapper(suite.load("cartpole", "swingup"))
    wrapped.set_seed(3), named.set_seed(3)
    assert wrapped.reset()["position"].equal(named.reset()["position"])


def test_a_pettingzoo_env_by_name_takes_its_arguments():
    env = PettingZooEnv("mpe2.simple_spread_v4", N=2, max_cycles=4, return_state=True)
    steps = env.rollout(9)
    assert steps["agent", "action"].shape == (4, 2)
    assert steps["state"].equal(steps["agent", "observation"].flatten(1))

import envpool
import numpy as np
import pytest
import torch
from adapter_checks import assert_paths_agree, assert_same, run, through_json
from tensordict import TensorDict

from canter._errors import UsageError
from canter.envs import GymWrapper, MultiThreadedEnv, check_env_specs
from canter.envs._core import derive_seed

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@pytest.mark.parametrize("name", ["CartPole-v1", "HalfCheetah-v5", "FrozenLake-v1"])
@pytest.mark.parametrize("stop", [{"break_when_any_done": False}, {"break_when_all_done": True}])
def test_each_row_is_what_a_pool_of_one_gives(name, stop):
    kwargs = {"max_episode_steps": 18}
    data = assert_paths_agree(
        lambda: MultiThreadedEnv(3, name, create_env_kwargs=kwargs), 45, **stop
    )
    for index, row in enumerate(data):
        raw = envpool.make(name, "gymnasium", seed=derive_seed(0, index) >> 1, **kwargs)
        observation = raw.reset()[0]
        for step in row[row["collector", "mask"]] if "collector" in row else row:
            np.testing.assert_array_equal(step["observation"], observation[0])
            observation, reward, terminated, truncated, info = raw.step(
                step["action"][None].numpy()
            )
            assert info["elapsed_step"] > 0
            np.testing.assert_array_equal(step["next", "observation"], observation[0])
            outcome = [step["next", key].item() for key in ("reward", "terminated", "truncated")]
            assert outcome == [reward[0], terminated[0], truncated[0]]
            if terminated or truncated:
                observation = raw.reset()[0]
        assert row["next", "done"].any()


def test_envs_that_are_left_out_do_not_move():
    env, twin = (MultiThreadedEnv(3, "Pendulum-v1", create_env_kwargs={"seed": 1}) for _ in "ab")
    root, rows = env.rand_action(env.reset()), torch.tensor([False, True, False])
    twin.reset()
    env.step(root.clone().set("_step", rows))
    env.reset(TensorDict(_reset=rows, batch_size=[3]))
    assert_same(env.step(root.clone())["next"][~rows], twin.step(root.clone())["next"][~rows])


@pytest.mark.parametrize("name", ["CheetahRun-v1", "Pong-v5"])
def test_specs_hold(name):
    check_env_specs(MultiThreadedEnv(1, name))


def test_a_loaded_pool_must_be_reset():
    env = MultiThreadedEnv(2, "CartPole-v1")
    first = run(env, 3)["observation"][:, 0]
    with pytest.warns(UserWarning, match="must be reset"):
        env.load_state_dict(through_json(env.state_dict()))
    assert not env._restored
    with pytest.raises(UsageError, match="no running episode"):
        env.rand_step()
    assert (env.reset()["observation"] != first).all()


def test_bad_arguments_are_refused():
    with pytest.raises(UsageError, match='nearest is "Pong-v5"'):
        MultiThreadedEnv(2, "Pong-v55")
    with pytest.raises(TypeError, match="batch_size"):
        MultiThreadedEnv(2, "CartPole-v1", create_env_kwargs={"batch_size": 1})
    with pytest.raises(TypeError, match="gravty"):
        MultiThreadedEnv(2, "CartPole-v1", create_env_kwargs={"gravty": 1})
    with pytest.raises(UsageError, match="use MultiThreadedEnv"):
        GymWrapper(envpool.make("CartPole-v1", "gymnasium"))

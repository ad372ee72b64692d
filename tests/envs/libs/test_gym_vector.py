import multiprocessing
from functools import partial

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from adapter_checks import Counting, assert_paths_agree, assert_same, run, through_json
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics
from tensordict import TensorDict

from canter._errors import UsageError
from canter.data import Unbounded
from canter.envs import GymEnv, GymWrapper, SerialEnv, StepCounter

modes = pytest.mark.parametrize("mode", AutoresetMode)
kinds = pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
BREAKS = [
    {"break_when_any_done": False},
    {"break_when_any_done": True},
    {"break_when_all_done": True},
]


@pytest.fixture(autouse=True, scope="module")
def _clean_workers():
    """Gymnasium forks by default, and a fork of a process that has run Ray can crash."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_forkserver_preload(["canter.envs", "canter.collectors", "pytest"])
    multiprocessing.set_start_method("forkserver", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def counting(kind, mode, lengths=(5, 3), reuse=False, **kwargs):
    makers = [partial(Counting, length, reuse) for length in lengths]
    return GymWrapper(kind(makers, autoreset_mode=mode), **kwargs)


@modes
@kinds
def test_three_episodes_of_five_steps_have_five_steps_each(kind, mode):
    with counting(kind, mode) as env:
        data = run(env, 15)
    assert data["next", "done"][0].flatten().nonzero().flatten().tolist() == [4, 9, 14]
    assert data["observation"][0].tolist() == [[e, t] for e in range(3) for t in range(5)]
    assert data["next", "observation"][0].tolist() == [
        [e, t + 1] for e in range(3) for t in range(5)
    ]
    assert data["next", "reward"][1].flatten().tolist() == [1, 2, 3] * 5


@modes
@kinds
@pytest.mark.parametrize("limit", [None, 4])
def test_every_kind_of_rollout_gives_what_separate_envs_give(kind, mode, limit):
    lengths, info = (5, 3, 2), {"info_keys": ["time", "paid"]}
    serial = SerialEnv(3, [lambda n=n: GymWrapper(Counting(n), **info) for n in lengths])
    serial = serial.append_transform(StepCounter(limit))
    with counting(kind, mode, lengths, **info).append_transform(StepCounter(limit)) as env:
        for stop in BREAKS:
            for general in (False, True):
                assert_same(run(env, 13, general=general, **stop), run(serial, 13, **stop))


@modes
@kinds
def test_seeds_and_random_streams_are_those_of_separate_envs(kind, mode):
    vector = kind([lambda: gymnasium.make("CartPole-v1")] * 2, autoreset_mode=mode)
    with GymWrapper(vector) as env:
        assert_same(run(env, 80), run(SerialEnv(2, lambda: GymEnv("CartPole-v1")), 80))


@modes
@kinds
def test_a_reused_buffer_gives_right_data_or_an_error(kind, mode):
    with counting(kind, mode, reuse=True) as env:
        if kind is AsyncVectorEnv and mode is AutoresetMode.SAME_STEP:
            with pytest.raises(UsageError, match="env 1 writes each observation over the last"):
                run(env, 7)
        else:
            assert_same(run(env, 7), run(counting(SyncVectorEnv, mode), 7))


def test_an_episode_may_end_on_the_next_ones_first_observation():
    make = partial(gymnasium.make, "FrozenLake-v1", max_episode_steps=1)
    with GymWrapper(AsyncVectorEnv([make], autoreset_mode="SameStep"), True) as env:
        data = run(env, 20)
    assert set(data["next", "observation"].flatten().tolist()) == {0, 1, 4}


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_workers_without_shared_memory(mode):
    piped = partial(AsyncVectorEnv, shared_memory=False)
    with counting(piped, mode) as env:
        assert_same(run(env, 12), run(counting(SyncVectorEnv, AutoresetMode.DISABLED), 12))
    vector = piped([Counting])
    with pytest.raises(UsageError, match="shared_memory=True"):
        GymWrapper(vector)
    vector.close()


@modes
def test_an_env_that_was_left_out_or_has_finished_must_be_reset(mode):
    env = counting(SyncVectorEnv, mode, (5, 2))
    root = env.rand_action(env.reset())
    stepped = env.step(root.clone().set("_step", torch.tensor([False, True])))
    assert stepped["next", "observation"].tolist() == [[0, 0], [0, 1]]
    with pytest.raises(UsageError, match="env 0 was left out"):
        env.step(root)
    env.reset(TensorDict(_reset=torch.tensor([True, False]), batch_size=[2]))
    assert env.step(root)["next", "observation"].tolist() == [[1, 1], [0, 2]]
    with pytest.raises(UsageError, match="env 1 has no running episode"):
        env.step(root)


def test_gymnasiums_own_batched_cartpole_resets_only_its_finished_envs():
    def make():
        return GymWrapper(gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=20), True)

    data, raw = assert_paths_agree(make, 60), gymnasium.make("CartPole-v1").unwrapped
    assert data["next", "terminated"].any()
    for row in data:
        age = 0
        for step in row:
            raw.reset()
            raw.state, age = step["observation"].numpy(), age + 1
            observation = raw.step(step["action"].item())[0]
            np.testing.assert_allclose(step["next", "observation"], observation, atol=1e-5)
            assert (step["next", "reward"], step["next", "truncated"]) == (1, age == 20)
            age *= not step["next", "done"]


def test_an_unknown_vector_env_is_not_trusted_with_a_partial_reset():
    class Unknown(type(gymnasium.make_vec("CartPole-v1", 1))):
        pass

    env = GymWrapper(Unknown(4))
    assert run(env, 99, break_when_all_done=True)["next", "done"][:, -1].all()
    with pytest.raises(UsageError, match="cannot reset only some"):
        run(env, 99)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_own_vector_env_shows_no_reset_step(mode):
    kwargs = {"max_num_frames_per_episode": 60, "autoreset_mode": mode, "num_threads": 1}
    env = GymWrapper(ale_py.AtariVectorEnv("pong", 2, **kwargs), info_keys=["episode_frame_number"])

    def staggered():
        root = env.step_mdp(run(env, 4)[:, -1])
        root = env.reset(root.set("_reset", torch.tensor([True, False])))
        return env.rollout(30, auto_reset=False, tensordict=root, break_when_any_done=False)

    data = staggered()
    going = ~data["next", "done"][..., 0]
    assert (~going).sum() >= 4
    assert (going[0] != going[1]).any()
    frames = data["next", "episode_frame_number"] - data["episode_frame_number"]
    assert (frames[going] == 4).all()
    assert torch.equal(data["next", "observation"][:, :, :3], data["observation"][:, :, 1:])
    assert_same(data, staggered())


def test_a_loaded_vector_env_starts_unseen_episodes():
    def make():
        return GymWrapper(SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2))

    env, starts = make(), []
    first = run(env, 5)["observation"][:, 0]
    for twin in (make(), make()):
        with pytest.warns(UserWarning, match="must be reset"):
            twin.load_state_dict(through_json(env.state_dict()))
        assert not twin._restored
        starts.append(twin.reset()["observation"])
    assert torch.equal(*starts)
    assert (starts[0] != first).all()


@kinds
def test_wrappers_outside_a_vector_env_see_which_envs_are_reset(kind):
    vector = RecordEpisodeStatistics(kind([partial(Counting, length) for length in (5, 3)]))
    with GymWrapper(vector, info_keys={("episode", "l"): Unbounded(())}) as env:
        lengths = run(env, 10)["next", "episode", "l"]
    assert lengths.tolist() == [[0, 0, 0, 0, 5] * 2, [0, 0, 3] * 3 + [0]]


def test_normalisers_outside_a_vector_env_see_only_the_envs_that_are_reset():
    counted = NormalizeObservation(SyncVectorEnv([partial(Counting, n) for n in (5, 3)]))
    with GymWrapper(paid := NormalizeReward(counted, gamma=1)) as env:
        run(env, 4)
        assert counted.obs_rms.count == pytest.approx(2 + 2 * 4 + 1, abs=1e-3)
        assert paid.accumulated_reward.tolist() == [1 + 2 + 3 + 4, 1]

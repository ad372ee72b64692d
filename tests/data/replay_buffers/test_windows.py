"""n-step returns and compact storage."""

import math
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from data.replay_buffers.steps import STORAGES, assert_same, episodes, make, slices
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import canter.data as cd
from canter._errors import UsageError
from canter.data.replay_buffers._runs import NumpyRuns, Runs


def by_batch(data, gamma, n):
    return cd.MultiStep(gamma, n)(data)


def by_buffer(data, gamma, n):
    sampler = cd.SamplerWithoutReplacement(shuffle=False)
    buffer = make(len(data), sampler=sampler, multi_step=cd.MultiStep(gamma, n), compact=True)
    for row in data:
        buffer.add(row)
    return buffer.sample(len(data)).exclude("index")


both_ways = pytest.mark.parametrize("fold", [by_batch, by_buffer])


@both_ways
@pytest.mark.parametrize(("end", "target"), [("terminated", 2), ("truncated", 4), (None, 4)])
def test_three_step_target_of_a_two_step_episode(fold, end, target):
    first = fold(episodes(2, 5, end=end), 0.5, 3)[0]
    value = 8 if first["next", "observation"][0] == 2 else math.nan
    assert first["next", "reward"] + first["gamma"] * first["nonterminal"] * value == target
    assert first["next", "terminated"] == (end == "terminated")


@both_ways
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    end=st.sampled_from(["terminated", "truncated", None]),
    n=st.integers(1, 5),
    gamma=st.sampled_from([0.0, 0.5, 1.0]),
)
def test_n_step_returns_equal_a_loop(fold, lengths, end, n, gamma):
    data, expected = episodes(*lengths, end=end), []
    for episode in data.split(lengths):
        for t, step in enumerate(episode):
            window = episode[t : t + n]["next"]
            outcome = window[-1].clone()
            outcome["reward"] = sum(gamma**k * r for k, r in enumerate(window["reward"]))
            outcome["original_reward"] = step["next", "reward"]
            added = {
                "next": outcome,
                "gamma": gamma ** len(window),
                "steps_to_next_obs": len(window),
                "nonterminal": ~outcome["terminated"][0],
            }
            expected.append(step.clone().update(added))
    assert_same(fold(data, gamma, n), torch.stack(expected))
    assert_same(data, episodes(*lengths, end=end))


def test_a_window_never_passes_the_newest_row_of_a_ring():
    buffer = make(4, multi_step=cd.MultiStep(0.5, 3))
    buffer.extend(episodes(6, end=None))
    sample = buffer.sample(100)
    pairs = zip(sample["code"].tolist(), sample["next", "observation"][:, 0].tolist(), strict=True)
    assert set(pairs) == {(2, 5), (3, 6), (4, 6), (5, 6)}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    num_envs=st.integers(1, 3),
    depth=st.integers(1, 12),
    writes=st.lists(st.integers(1, 12), min_size=1, max_size=5),
    length=st.integers(1, 15),
    seed=st.integers(0, 100),
)
def test_runs_and_windows_in_numpy_equal_the_kernels(num_envs, depth, writes, length, seed):
    rng, size, written = np.random.default_rng(seed), depth * num_envs, 0
    runs, twin = Runs(size, num_envs, 2), NumpyRuns(size, num_envs, 2)
    for steps in writes:
        count = min(steps, depth) * num_envs
        evidence = *(rng.random((2, count, 2)) < 0.03).astype(np.uint8), rng.random(count) < 0.1
        assert twin.extend(written, *evidence) == runs.extend(written, *evidence)
        written += count
        assert_same(twin.state(written), runs.state(written))
    rows = np.arange(max(0, written - size), written)
    expected = runs.window(rows, written, ahead=length - 1)
    np.testing.assert_equal(twin.following(rows % size, written, length), expected)


def test_uniform_n_step_replay_does_not_load_numba():
    script = """
import sys, torch
from tensordict import TensorDict
from canter.data import LazyTensorStorage, MultiStep, TensorDictReplayBuffer
storage, fold = LazyTensorStorage(64, ndim=2), MultiStep(0.9, 3)
buffer = TensorDictReplayBuffer(storage=storage, multi_step=fold)
outcome = {"reward": torch.ones(2, 8, 1), "done": torch.zeros(2, 8, 1, dtype=torch.bool)}
buffer.extend(TensorDict({"next": outcome}, [2, 8]))
buffer.update_tensordict_priority(buffer.sample(32))
buffer.load_state_dict(buffer.state_dict())
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_envs_and_groups_are_folded_apart():
    data = episodes(4, end=None, ids=False).reshape(2, 2).refine_names(None, "time")
    data["next", "agents"] = TensorDict(reward=torch.ones(2, 2, 3, 1), batch_size=[2, 2, 3])
    out = cd.MultiStep(0.5, 3)(data)
    assert out.names == [None, "time"]
    assert out["next", "reward"][..., 0].tolist() == [[2, 2], [5, 4]]
    assert out["next", "agents", "reward"][:, :, 0, 0].tolist() == [[1.5, 1], [1.5, 1]]


@both_ways
def test_another_episodes_nan_does_not_leak(fold):
    data = episodes(2, 2)
    data["next", "reward"][2:] = math.nan
    assert fold(data, 0.5, 4)["next", "reward"][:2, 0].tolist() == [2, 2]


@both_ways
def test_n_step_returns_refuse_the_wrong_data(fold):
    with pytest.raises(UsageError, match="already summed"):
        fold(by_batch(episodes(3), 0.5, 2), 0.5, 2)
    with pytest.raises(UsageError, match="reward"):
        fold(episodes(3).exclude(("next", "reward")), 0.5, 2)


def test_a_buffer_of_dicts_has_no_place_for_the_discount():
    buffer = cd.ReplayBuffer(multi_step=cd.MultiStep(0.5, 2))
    with pytest.raises(UsageError, match="must be TensorDicts"):
        buffer.extend(episodes(3).to_dict())


def two_rollouts(buffer, resumed):
    """Two envs, two steps at a time, with no ids and no end flags. Only env 1 may be `resumed`."""
    a, b, c, d = (episodes(4, first=n, end=None, ids=False) for n in range(4))
    buffer.extend(torch.stack([a[:2], b[:2]]))
    buffer.extend(torch.stack([c[:2], b[2:] if resumed else d[:2]]))
    return buffer


@pytest.mark.parametrize("resumed", [False, True])
def test_returns_stop_at_an_unmarked_reset_of_one_env(resumed):
    sample = two_rollouts(make(8, ndim=2, multi_step=cd.MultiStep(1.0, 3)), resumed).sample(200)
    steps = dict(zip(sample["code"].tolist(), sample["steps_to_next_obs"].tolist(), strict=True))
    assert [steps[code] for code in (0, 1, 100, 101)] == ([2, 1, 3, 3] if resumed else [2, 1, 2, 1])
    assert (
        sample["next", "observation"][:, 0] == sample["code"] + sample["steps_to_next_obs"]
    ).all()


def test_slices_stop_at_an_unmarked_reset_of_one_env():
    buffer = two_rollouts(make(8, sampler=cd.SliceSampler(slice_len=4), ndim=2), resumed=True)
    assert set(slices(buffer.sample(200), 4)) == {(100, 101, 102, 103)}


@both_ways
def test_flattened_envs_without_ids_are_folded_apart(fold):
    out = fold(episodes(2, 2, end=None, ids=False), 1.0, 3)
    assert out["next", "reward"][:, 0].tolist() == [3, 2, 3, 2]
    assert out["next", "observation"][:, 0].tolist() == [2, 2, 102, 102]


def with_agents(done, reward, end="terminated", carried=True):
    """Five steps of two agents. The first has these flags and rewards, and the second goes on."""
    data = episodes(5, end=None)
    done = torch.tensor([[flag, 0] for flag in done]).bool()[..., None]
    outcome = {
        "observation": torch.arange(1.0, 6)[:, None].repeat(1, 2),
        "reward": torch.tensor([[each, 1.0] for each in reward])[..., None],
        "done": done,
        end: done,
    }
    data["next", "agents"] = TensorDict(outcome, [5, 2])
    if carried:
        data["agents"] = TensorDict(
            done=torch.cat([done[:1] & False, done[:-1]]), batch_size=[5, 2]
        )
    return data


@both_ways
@pytest.mark.parametrize("end", ["terminated", "truncated"])
@pytest.mark.parametrize(
    ("done", "reward", "carried", "steps"),
    [
        ([0, 1, 0, 0, 0], [1, 2, 4, 8, 16], True, [2, 1, 3, 2, 1]),
        ([0, 1, 0, 0, 0], [1, 2, 4, 8, 16], False, [2, 1, 3, 2, 1]),
        ([0, 1, 1, 1, 1], [1, 2, 0, 0, 0], True, [2, 1, 3, 2, 1]),
        ([0, 1, 1, 1, 1], [1, 2, 0, 0, 0], False, [2, 1, 1, 1, 1]),
        ([0, 1, 1, 1, 1], [1, 2, 4, 8, 16], True, [2, 1, 1, 1, 1]),
        ([0, 1, 1, 0, 0], [1, 2, 0, 0, 16], True, [2, 1, 1, 2, 1]),
    ],
)
def test_a_return_stops_where_an_agent_ends(fold, end, done, reward, carried, steps):
    out = fold(with_agents(done, reward, end, carried), 1.0, 3)
    assert out["steps_to_next_obs"].tolist() == steps
    for t, n in enumerate(steps):
        agents = out["next", "agents"][t]
        assert agents["reward"][:, 0].tolist() == [sum(reward[t : t + n]), n]
        assert agents[end][:, 0].tolist() == [done[t + n - 1], False]
        assert agents["observation"].tolist() == [t + n] * 2


@both_ways
def test_one_step_returns_leave_agents_as_they_are(fold):
    data = with_agents([0, 1, 1, 1, 1], [1, 2, 0, 0, 0])
    out = fold(data, 0.5, 1)["next", "agents"]
    assert_same(out.exclude("original_reward"), data["next", "agents"])


@both_ways
@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("real", [[1, 1, 0, 0], [1, 1, 0, 1]])
def test_padding_is_not_folded_into_a_real_row(fold, ids, real):
    data, real = episodes(4, end="truncated", ids=ids), torch.tensor(real).bool()
    data["collector", "mask"] = real
    data["next", "reward"][~real] = math.nan
    out = fold(data, 1.0, 3)
    assert out["next", "reward"][:2, 0].tolist() == [3, 2]
    assert out["next", "observation"][:2, 0].tolist() == [2, 2]
    assert not out["next", "done"][:2].any()
    assert_same(out["collector", "mask"], real)


def test_compact_storage_keeps_final_observations():
    buffer = make(8, compact=True)
    buffer.extend(episodes(2, 2, end="truncated", ids=False))
    sample = buffer.sample(100)
    pairs = torch.stack([sample["observation"][:, 0], sample["next", "observation"][:, 0]], 1)
    assert set(map(tuple, pairs.tolist())) == {(0, 1), (1, 2), (100, 101), (101, 102)}


def test_compact_storage_is_exact_for_rows_in_any_order():
    data = episodes(9, 9)[torch.randperm(18, generator=torch.Generator().manual_seed(0))]
    data["observation"][3] = math.nan
    buffer = make(18, compact=True)
    buffer.extend(data)
    assert_same(buffer[:].exclude("index"), data)


def stacked_cartpole(padding, steps=150):
    env = gym.make("CartPole-v1", max_episode_steps=12)
    env = gym.wrappers.FrameStackObservation(env, 4, padding_type=padding)
    env.action_space.seed(0)
    rows, (seen, _) = [], env.reset(seed=0)
    for _ in range(steps):
        following, reward, ended, cut, _ = env.step(env.action_space.sample())
        outcome = {"frames": following.copy(), "reward": [reward], "done": [ended or cut]}
        rows.append(TensorDict({"frames": seen.copy(), "next": outcome}))
        seen = env.reset()[0] if ended or cut else following
    return torch.stack(rows)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("padding", "arrange", "stack"),
    [
        ("reset", lambda x: x, 4),
        ("zero", lambda x: x.flatten(1), (4, -1)),
        ("zero", lambda x: x.transpose(1, 2), (4, 1)),
    ],
)
def test_gymnasiums_frame_stacks_come_back_exactly(storage, padding, arrange, stack):
    data = stacked_cartpole(padding, 60)
    for key in "frames", ("next", "frames"):
        data[key] = arrange(data[key])
    compact = make(17, storage, compact=True, frame_stacks={"frames": stack})
    plain = make(17)
    for batch in data.split([1, 1, 5, 30, 2, 17, 4]):
        compact.extend(batch)
        plain.extend(batch)
        assert_same(compact[:], plain[:])


def test_a_compact_transition_takes_about_one_frame(tmp_path):
    frames = torch.randint(256, (51, 84, 84), dtype=torch.uint8)
    stacks = frames[(torch.arange(51)[:, None] + torch.arange(-3, 1)).clamp(min=0)]
    data = episodes(50, width=0).update({"pixels": stacks[:-1], "next": {"pixels": stacks[1:]}})
    buffer = make(500, compact=True, frame_stacks={"pixels": 4})
    for _ in range(30):
        buffer.extend(data)
    buffer.dumps(tmp_path)
    assert 84 * 84 < sum(path.stat().st_size for path in tmp_path.iterdir()) / 500 < 7500


@pytest.mark.parametrize(
    ("stacks", "data", "message"),
    [
        ({"observation": 3}, episodes(2), "not 3 frames along dimension 0"),
        ({"pixels": 4}, episodes(2), 'names "pixels"'),
        (None, episodes(2).exclude("observation"), "no observation"),
    ],
)
def test_compact_storage_refuses_what_it_cannot_rebuild(stacks, data, message):
    with pytest.raises(UsageError, match=message):
        make(4, compact=True, frame_stacks=stacks).extend(data)

"""Steps on a line. A position is unique to its step, so it tells where a goal was taken from."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from canter._errors import UsageError
from canter.data import (
    Hindsight,
    LazyTensorStorage,
    MultiStep,
    PrioritizedSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)

FAR = -5.0


def reached(achieved, desired, info):
    return (achieved == desired).all(-1)


LINE = SimpleNamespace(compute_reward=lambda *x: reached(*x) - 1.0, compute_terminated=reached)


def steps(lengths, first=0, cut=0):
    """Episodes that are truncated short of their goal. Episode e has the positions 100 e + t."""
    time = torch.cat([torch.arange(n) for n in lengths])
    episode = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)) + first
    at = (100.0 * episode + time)[:, None]
    last = (time + 1 == torch.tensor(lengths)[episode - first])[:, None]
    goal, never = torch.full_like(at, FAR), torch.zeros_like(last)
    after = {"achieved_goal": at + 1, "desired_goal": goal, "reward": -torch.ones_like(at)}
    after |= {"done": last, "truncated": last, "terminated": never}
    rows = TensorDict({"achieved_goal": at, "desired_goal": goal, "next": after}, [len(at)]).clone()
    return rows[: len(rows) - cut]


def buffer(strategy="future", size=100, ndim=1, env=LINE, share=1.0, **options):
    storage = LazyTensorStorage(size, ndim=ndim)
    hindsight = Hindsight(env, strategy, share=share)
    return TensorDictReplayBuffer(storage=storage, hindsight=hindsight, **options)


@pytest.mark.parametrize("strategy", ["future", "final"])
@pytest.mark.parametrize("layout", ["streams", "flat", "compact", "prioritized"])
def test_goals_come_from_the_rest_of_the_stored_episode(strategy, layout):
    """Two envs, in writes of three steps, into a ring that wraps in the middle of episodes."""
    data = torch.stack([steps([7, 1, 9, 12], cut=2), steps([20, 3, 9], first=10, cut=5)])
    options = {
        "compact": {"compact": True},
        "prioritized": {"sampler": PrioritizedSampler(30, 0.6, 0.4)},
    }.get(layout, {})
    replay = buffer(strategy, 30, 1 if layout == "flat" else 2, **options)
    for part in data.split(3, 1):
        replay.extend(part.transpose(0, 1).reshape(-1) if layout == "flat" else part)
    sample, ends = replay.sample(20_000), {2: 209, 3: 310, 10: 1020, 11: 1103, 12: 1204}
    found = set(
        zip(*(sample[k].flatten().tolist() for k in ("achieved_goal", "desired_goal")), strict=True)
    )
    held = data[:, -15:]["achieved_goal"].flatten().int().tolist()
    assert found == {
        (at, goal)
        for at in held
        for goal in range(at + 1 if strategy == "future" else ends[at // 100], ends[at // 100] + 1)
    }
    hit = sample["next", "achieved_goal"] == sample["desired_goal"]
    assert sample["next", "desired_goal"].equal(sample["desired_goal"])
    assert sample["next", "reward"].equal(hit.float() - 1)
    assert sample["next", "terminated"].equal(hit)
    assert sample["next", "done"][hit].all()
    assert (replay[:]["desired_goal"] == FAR).all()


def test_the_share_and_the_later_step_are_uniform():
    replay = buffer(share=0.8)
    replay.extend(steps([4]))
    sample = replay.sample(80_000)
    goals = sample["desired_goal"][sample["achieved_goal"] == 0]
    shares = [(goals == goal).float().mean() for goal in (FAR, 1, 2, 3, 4)]
    assert shares == pytest.approx([0.2] * 5, abs=0.015)


def test_an_end_at_the_old_goal_is_lifted_and_any_other_stays():
    class Maze:
        """Like the mazes of Gymnasium-Robotics."""

        compute_reward = staticmethod(LINE.compute_reward)

        def compute_terminated(self, achieved, desired, info):
            return bool(np.linalg.norm(achieved - desired) < 0.5)  # one answer for a whole batch

    data = steps([2, 2])
    data["next", "truncated"][:], data["next", "terminated"] = False, data["next", "done"].clone()
    data["desired_goal"][:2] = data["next", "desired_goal"][:2] = 2
    data["next", "reward"][1] = 0
    rule = Hindsight(Maze())
    entries = {(k,) if isinstance(k, str) else k: x for k, x in data.items(True, True)}
    rule._relabel(entries, torch.arange(4), torch.tensor([[1.0], [7], [7], [7]]))
    flags = [data["next", name].flatten().tolist() for name in ("terminated", "truncated", "done")]
    assert flags == [[1, 0, 0, 1], [0, 1, 0, 0], [1, 1, 0, 1]]


def test_what_cannot_be_relabelled_is_refused_and_not_stored():
    data, ended = steps([3]), steps([3])
    ended["next", "terminated"][-1] = True
    asks = SimpleNamespace(compute_reward=lambda achieved, desired, info: info["speed"])
    for env, rows, message in [
        (LINE, data.clone().set(("next", "reward"), torch.zeros(3, 1)), "is 0, but .* makes it -1"),
        (LINE, data.exclude("desired_goal"), 'needs "desired_goal"'),
        (SimpleNamespace(compute_reward=LINE.compute_reward), ended, "compute_terminated"),
        (asks, data, "stores no info, .* 'speed'"),
    ]:
        replay = buffer(env=env)
        with pytest.raises(UsageError, match=message):
            replay.extend(rows)
        assert len(replay) == 0
    for options in ({"multi_step": MultiStep(0.9, 2)}, {"sampler": SliceSampler(slice_len=2)}):
        with pytest.raises(UsageError, match="relabels single steps"):
            buffer(**options)
    with pytest.raises(UsageError, match="an env with compute_reward"):
        Hindsight(object())

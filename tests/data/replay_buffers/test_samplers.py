import itertools
import math
from collections import Counter

import pytest
import torch
from data.replay_buffers.steps import assert_same, episodes, make, slices
from tensordict import TensorDict

import canter.data as cd
from canter._errors import UsageError


def assert_distribution(draws, weights):
    """Pearson's test, at a level that a right sampler fails once in a million seeds."""
    counts, total = Counter(draws), sum(weights.values())
    assert set(counts) <= {key for key, weight in weights.items() if weight}
    expected = {key: len(draws) * weight / total for key, weight in weights.items() if weight}
    statistic = sum((counts[key] - mean) ** 2 / mean for key, mean in expected.items())
    p = torch.special.gammaincc(*torch.tensor([len(expected) - 1, statistic]).double() / 2)
    assert p > 1e-6, (counts, expected)


def test_the_distribution_test_can_fail():
    with pytest.raises(AssertionError):
        assert_distribution([0] * 10_500 + [1] * 9_500, {0: 1, 1: 1})


@pytest.mark.parametrize("rows", [13, 27])
def test_uniform_distribution(rows):
    buffer = make(20)
    buffer.extend(episodes(rows))
    codes = range(rows)[-20:]
    assert_distribution(buffer.sample(50_000)["code"].tolist(), dict.fromkeys(codes, 1))


def test_every_order_of_an_epoch_is_as_likely():
    buffer = cd.ReplayBuffer(
        storage=cd.LazyTensorStorage(9),
        sampler=cd.SamplerWithoutReplacement(),
        batch_size=3,
        generator=torch.Generator().manual_seed(0),
    )
    buffer.extend(torch.arange(4))
    orders = [tuple(torch.cat(list(buffer)).tolist()) for _ in range(3000)]
    assert_distribution(orders, dict.fromkeys(itertools.permutations(range(4)), 1))
    # Each epoch shuffles the one before, but does not depend on it.
    pairs = [(a[0], b[0]) for a, b in zip(orders[::2], orders[1::2], strict=True)]
    assert_distribution(pairs, dict.fromkeys(itertools.product(range(4), repeat=2), 1))


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [3, 3, 1]), (True, [3, 3])])
def test_iteration_ends_with_the_epoch(drop_last, sizes):
    buffer = make(20, sampler=cd.SamplerWithoutReplacement(drop_last), batch_size=3)
    buffer.extend(episodes(7))
    for _ in range(2):
        batches = list(buffer)
        assert [len(batch) for batch in batches] == sizes
        assert len(set(torch.cat(batches)["code"].tolist())) == sum(sizes)
    buffer.sample()
    buffer.extend(episodes(2, first=1))
    assert sorted(torch.cat(list(buffer))["code"].tolist()) == [*range(7), 100, 101]


def test_drop_last_needs_one_whole_batch():
    buffer = make(20, sampler=cd.SamplerWithoutReplacement(drop_last=True))
    buffer.extend(episodes(2))
    with pytest.raises(RuntimeError, match="no batch of 3"):
        buffer.sample(3)


@pytest.mark.parametrize("size", [1, 8, 9, 75])
def test_prioritized_distribution_and_weights(size):
    buffer = make(size + 3, sampler=cd.PrioritizedSampler(size + 3, 0.6, 0.4, eps=0))
    priorities = torch.arange(1, size + 2).double() % 7
    buffer.update_priority(buffer.extend(episodes(size + 1)), priorities)
    sample, masses = buffer.sample(50_000), priorities**0.6
    assert_distribution(sample["index"].tolist(), dict(enumerate(masses.tolist())))
    # Schaul et al.'s (N * P) ** -beta, over its largest value.
    weights = ((size + 1) * masses / masses.sum()) ** -0.4
    expected = weights[sample["index"]] / weights[masses > 0].max()
    torch.testing.assert_close(sample["priority_weight"], expected.float())


def test_priorities_one_and_four_weigh_one_and_a_quarter():
    buffer = cd.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1)
    buffer.extend(TensorDict(td_error=[1.0, 4.0], batch_size=[2]))
    sample = buffer.sample(100)
    torch.testing.assert_close(sample["priority_weight"], 1 / sample["td_error"])


def test_sums_do_not_drift():
    buffer = make(100, sampler=cd.PrioritizedSampler(100, 1, 1, eps=0))
    index = buffer.extend(episodes(100))
    buffer.update_priority(index, 1e30)
    buffer.update_priority(index, 0.0)
    with pytest.raises(RuntimeError, match="every priority is 0"):
        buffer.sample(1)
    buffer.update_priority(41, 1e-30)
    assert set(buffer.sample(1000)["index"].tolist()) == {41}


def test_the_extremes_of_the_noise_draw_rows_with_mass(monkeypatch):
    buffer = make(100, sampler=cd.PrioritizedSampler(100, 1, 1, eps=0))
    index = buffer.extend(episodes(70))
    noise = torch.tensor([0, 1 - 2**-53], dtype=torch.float64).numpy()
    monkeypatch.setattr(buffer, "_noise", lambda count: noise)
    for seed in range(200):
        priorities = torch.rand(70, generator=torch.Generator().manual_seed(seed), dtype=float)
        buffer.update_priority(index, priorities * (index > 2))
        assert buffer.sample(2)["index"].tolist() == [3, 69]


def weights_by_slot(buffer):
    sample = buffer.sample(2000)
    return dict(zip(sample["index"].tolist(), sample["priority_weight"].tolist(), strict=True))


def prioritized(size, **options):
    return make(size, sampler=cd.PrioritizedSampler(size, 1, 1, eps=0, **options))


def test_new_rows_get_the_largest_priority_so_far():
    buffer = prioritized(4)
    buffer.update_priority(buffer.extend(episodes(2)), [8, 2])
    buffer.update_priority([0, 0], torch.tensor([[4.0], [1.0]]))  # the last one counts
    buffer.extend(episodes(1))
    buffer.extend(episodes(1).set("td_error", torch.tensor([4.0])))
    assert weights_by_slot(buffer) == {0: 1, 1: 0.5, 2: 0.125, 3: 0.25}


def test_written_priorities_follow_their_envs():
    buffer = make(4, sampler=cd.PrioritizedSampler(4, 1, 1, eps=0), ndim=2)
    buffer.extend(TensorDict(td_error=[[1.0, 2.0], [4.0, 8.0]], batch_size=[2, 2]))
    sample = buffer.sample(100)
    assert_same(sample["priority_weight"], 1 / sample["td_error"])


@pytest.mark.parametrize("bad", [math.nan, -1.0, math.inf, 1e300])
def test_a_bad_priority_is_refused_and_changes_nothing(bad):
    buffer = prioritized(4)
    buffer.extend(episodes(3))
    sample, priorities = buffer.sample(2), torch.tensor([2.0, bad], dtype=torch.float64)
    before = buffer.state_dict()
    for attempt in (
        lambda: buffer.update_priority([0, 1], priorities),
        lambda: buffer.update_tensordict_priority(sample.set("td_error", priorities)),
        lambda: buffer.update_tensordict_priority(sample.set("td_error", priorities.expand(2, 2))),
        lambda: buffer.extend(episodes(2).set("td_error", priorities)),
    ):
        with pytest.raises(UsageError, match="a priority must be finite"):
            attempt()
    assert_same(buffer.state_dict(), before)


def test_a_bad_index_is_refused():
    buffer = prioritized(4)
    buffer.extend(episodes(3))
    for index in 3, -1, 99:
        with pytest.raises(IndexError, match=f"index {index} holds no row"):
            buffer.update_priority([0, index], 5.0)
    with pytest.raises(UsageError, match=r"shape \[3\], but index has \[2\]"):
        buffer.update_priority([0, 1], [1, 2, 3])
    with pytest.raises(KeyError, match="td_error"):
        buffer.update_tensordict_priority(buffer.sample(2))
    assert weights_by_slot(buffer) == {0: 1, 1: 1, 2: 1}


@pytest.mark.parametrize("emptied", [False, True])
def test_an_update_to_an_overwritten_row_is_dropped(emptied):
    buffer = prioritized(3)
    buffer.extend(episodes(3))
    sample = buffer.sample(100).set("td_error", torch.full((100,), 4.0))
    if emptied:
        buffer.empty()
    buffer.extend(episodes(3 if emptied else 1))
    buffer.update_tensordict_priority(sample)
    kept = 1 if emptied else 0.25
    assert weights_by_slot(buffer) == {0: 1, 1: kept, 2: kept}


@pytest.mark.parametrize(
    ("reduction", "priority"), [("max", 8), ("min", 2), ("mean", 14 / 3), ("median", 4)]
)
def test_several_errors_of_a_row_are_reduced(reduction, priority):
    buffer = prioritized(2, reduction=reduction)
    buffer.extend(episodes(2))
    update = TensorDict(index=[1], td_error=[[2.0, 8.0, 4.0]], batch_size=[1])
    buffer.update_tensordict_priority(update)
    assert weights_by_slot(buffer) == pytest.approx({0: 1, 1: 1 / priority})


def test_padding_sets_no_priority():
    buffer = prioritized(2)
    buffer.extend(episodes(2))
    update = {"index": [1, 1], "td_error": [2.0, math.nan], ("collector", "mask"): [True, False]}
    buffer.update_tensordict_priority(TensorDict(update, [2]))
    assert weights_by_slot(buffer) == {0: 1, 1: 0.5}


def test_beta_anneals_and_can_be_set():
    buffer = make(2, sampler=cd.PrioritizedSampler(2, 1, 0, eps=0, anneal_samples=2))
    buffer.update_priority(buffer.extend(episodes(2)), [1, 4])
    assert [weights_by_slot(buffer)[1] for _ in range(4)] == [1, 0.5, 0.25, 0.25]
    buffer.sampler.beta = 0.5
    assert [weights_by_slot(buffer)[1] for _ in range(2)] == [0.5, 0.5]


def slicer(kind, size, **options):
    if kind == "uniform":
        return cd.SliceSampler(**options)
    return cd.PrioritizedSliceSampler(size, 1, 1, eps=0, **options)


both_slicers = pytest.mark.parametrize("kind", ["uniform", "prioritized"])


def test_slices_pick_an_episode_and_then_a_place():
    buffer = make(14, sampler=cd.SliceSampler(slice_len=2))
    buffer.extend(episodes(5, 1, 6, 2))
    buffer.extend(episodes(2, first=4, end=None))  # overwrites steps 0 and 1
    expected = {2: 1 / 2, 3: 1 / 2, **dict.fromkeys(range(200, 205), 1 / 5), 300: 1, 400: 1}
    assert_distribution(buffer.sample(60_000)["code"][::2].tolist(), expected)


def test_prioritized_slices_follow_their_first_rows():
    buffer = make(9, sampler=slicer("prioritized", 9, slice_len=3))
    buffer.update_priority(buffer.extend(episodes(5, 4)), [2, 4, 8, 99, 1, 2, 6, 99, 99])
    sample = buffer.sample(60_000)
    masses = {0: 2, 1: 4, 2: 8, 100: 2, 101: 6}
    starts = sample["code"][::3].tolist()
    assert_distribution(starts, masses)
    expected = torch.tensor([2 / masses[start] for start in starts]).repeat_interleave(3)
    torch.testing.assert_close(sample["priority_weight"], expected)


@both_slicers
@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("end", ["terminated", None])
def test_slices_stay_clear_of_the_rings_seam(kind, ids, end):
    buffer = make(6, sampler=slicer(kind, 6, slice_len=3))
    buffer.extend(episodes(4, ids=ids))
    buffer.extend(episodes(4, first=1, ids=ids, end=end))
    buffer.update_priority(torch.arange(6), [1e9, 1e9, 1e9, 1e9, 1, 2])
    assert set(slices(buffer.sample(600), 3)) == {(100, 101, 102), (101, 102, 103)}


@both_slicers
@pytest.mark.parametrize("ids", [True, False])
def test_interleaved_envs_need_two_dimensions(kind, ids):
    envs = torch.stack([episodes(6, first=env, ids=ids) for env in range(4)])
    flat, by_env = (make(24, sampler=slicer(kind, 24, slice_len=3), ndim=n) for n in (1, 2))
    for t in range(6):
        flat.extend(envs[:, t])
        by_env.add(envs[:, t])
    with pytest.raises(RuntimeError, match="ndim=2" if ids else "observation equals"):
        flat.sample(6)
    wanted = {tuple(range(100 * e + t, 100 * e + t + 3)) for e in range(4) for t in range(4)}
    assert set(slices(by_env.sample(3000), 3)) == wanted


def test_a_named_end_key_is_trusted():
    data = episodes(3, ids=False).set(("next", "observation"), torch.rand(3, 20))
    buffer = make(6, sampler=cd.SliceSampler(slice_len=3, end_key=("next", "done")))
    buffer.extend(data)
    assert slices(buffer.sample(3), 3) == [(0, 1, 2)]


@both_slicers
def test_slices_that_cannot_be_cut(kind):
    buffer = make(20, sampler=slicer(kind, 20, num_slices=2))
    buffer.extend(episodes(3, 4))
    with pytest.raises(RuntimeError, match="slices of 5 steps: the longest stored episode has 4"):
        buffer.sample(10)
    with pytest.raises(UsageError, match="not a multiple of num_slices=2"):
        buffer.sample(7)
    assert slices(buffer.sample(8), 4) == [(100, 101, 102, 103)] * 2


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, episodes(3).select("code"), "cannot tell episodes apart"),
        ({"traj_key": "run"}, episodes(3), 'traj_key is "run"'),
        ({}, episodes(3, 3).reshape(2, 3), "ndim=2"),
    ],
)
def test_slices_say_what_the_data_lacks(options, data, message):
    with pytest.raises(UsageError, match=message):
        make(6, sampler=cd.SliceSampler(slice_len=2, **options)).extend(data)


@both_slicers
def test_first_and_last_rows_are_marked(kind):
    buffer = make(8, sampler=slicer(kind, 8, slice_len=3))
    buffer.extend(episodes(5))
    sample, info = buffer.sample(60, return_info=True)
    place = (torch.arange(60) % 3)[:, None]
    assert_same(sample["is_init"], place == 0)
    assert_same(sample["next", "truncated"], place == 2)
    assert_same(sample["next", "done"], place == 2)
    assert_same(sample["next", "terminated"], sample["code"][:, None] == 4)
    assert_same(info["next", "truncated"], place == 2)
    assert_same(buffer[:].exclude("index"), episodes(5))


def test_an_end_without_other_flags_stays_a_termination():
    buffer = make(8, sampler=cd.SliceSampler(slice_len=2))
    buffer.extend(TensorDict({"code": [0, 1, 2], ("next", "done"): [False, False, True]}, [3]))
    sample = buffer.sample(40)
    assert_same(sample["next", "terminated"], sample["code"] == 2)
    assert_same(sample["next", "truncated"], torch.arange(40) % 2 == 1)


@both_slicers
def test_short_episodes_come_whole(kind):
    options = {"slice_len": 3, "strict_length": False}
    ragged = make(8, sampler=slicer(kind, 8, **options))
    padded = make(
        8, sampler=slicer(kind, 8, **options, pad_output=True, output_layout="batch_time")
    )
    for buffer in ragged, padded:
        buffer.extend(episodes(2, 3))
    sample = ragged.sample(90)
    starts = sample["is_init"].flatten().nonzero().flatten()[1:]
    pieces = [tuple(piece.tolist()) for piece in sample["code"].tensor_split(starts)]
    assert (len(pieces), set(pieces)) == (30, {(0, 1), (100, 101, 102)})

    sample = padded.sample(90)
    assert (sample.shape, sample.names) == ((30, 3), [None, "time"])
    assert set(slices(sample, 3)) == {(0, 1, 1), (100, 101, 102)}
    length = torch.where(sample["code"][:, :1] == 0, 2, 3)
    assert_same(sample["collector", "mask"], torch.arange(3) < length)
    assert_same(sample["collector", "slice_end"][..., 0], torch.arange(3) == length - 1)
    assert not sample["next", "truncated"].any()


@both_slicers
def test_a_sample_after_a_write_does_not_rebuild_the_index(kind, monkeypatch):
    buffer = make(20, sampler=slicer(kind, 20, num_slices=2))
    buffer.extend(episodes(5))
    buffer.sample(6)
    monkeypatch.setattr(buffer.sampler, "_reindex", pytest.fail)
    for episode in range(1, 10):
        buffer.extend(episodes(5, first=episode))
        assert buffer.sample(6)["code"].min() >= 100 * (episode - 3)

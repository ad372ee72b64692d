import json
import signal
import sys
from pathlib import Path

import pytest
import torch
from data.replay_buffers import jobs
from data.replay_buffers.steps import SAMPLERS, STORAGES, assert_same, episodes, make
from tensordict import NonTensorStack

import canter.data as cd
from canter._errors import UsageError

FIXTURES = Path(__file__).parents[2] / "fixtures"
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and /proc")


@pytest.mark.parametrize("storage", STORAGES)
def test_the_cursor_and_the_next_samples_survive(storage, tmp_path):
    saved, loaded = (cd.ReplayBuffer(storage=STORAGES[storage](4)) for _ in range(2))
    saved.extend(torch.arange(6))
    saved.dumps(tmp_path / "new" / "folder")
    loaded.loads(str(tmp_path / "new" / "folder"))
    for buffer in saved, loaded:
        buffer.add(torch.tensor(6))
        assert (buffer[:].tolist(), buffer.write_count) == ([4, 5, 6, 3], 7)
    assert_same(loaded.sample(30), saved.sample(30))


def train(buffer, turns):
    """Episodes run on from one write into the next, and priorities change."""
    stream, samples = episodes(*[7] * 9), []
    stream["note"] = NonTensorStack(*map(str, range(len(stream))))
    for turn in turns:
        buffer.extend(stream[5 * turn : 5 * turn + 5])
        samples.append(sample := buffer.sample())
        buffer.update_tensordict_priority(sample.set("td_error", sample["code"] % 5 + 0.5))
    return torch.cat(samples)


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_resumed_buffer_equals_one_left_alone(sampler, prefetch, tmp_path):
    options = {"compact": True, "multi_step": cd.MultiStep(0.9, 3), "prefetch": prefetch}
    alone, saved, from_file, from_dict = (
        make(18, sampler=sampler, seed=seed, batch_size=4, **options) for seed in (0, 0, 1, 2)
    )
    train(alone, range(5))
    train(saved, range(5))
    train(from_dict, range(8))
    saved.dumps(tmp_path)
    state = saved.state_dict()
    expected = train(alone, range(5, 12))
    assert_same(train(saved, range(5, 12)), expected)
    from_file.loads(tmp_path)
    from_dict.load_state_dict(state)
    assert_same(train(from_file, range(5, 12)), expected)
    assert_same(train(from_dict, range(5, 12)), expected)


def test_a_state_has_only_tensors_and_json():
    buffer = make(8, "compressed", "prioritized slices", compact=True, batch_size=2, prefetch=1)
    train(buffer, range(3))
    others = []
    json.dumps(buffer.state_dict(), default=lambda leaf: others.append(type(leaf)))
    assert set(others) == {torch.Tensor}


def test_annealing_and_transforms_are_saved(tmp_path):
    def new():
        sampler = cd.PrioritizedSampler(4, 1, 0, anneal_samples=4)
        transform = torch.nn.Linear(1, 1)
        return cd.ReplayBuffer(sampler=sampler, storage=cd.ListStorage(4), transform=transform)

    saved, loaded = new(), new()
    saved.extend(torch.ones(2, 1))
    saved.sample(1)
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert loaded.sampler.beta == 0.25
    assert_same(loaded[0], saved[0])


def test_an_update_to_a_row_that_a_load_took_away_is_dropped():
    buffer = make(8, sampler="prioritized")
    buffer.extend(episodes(2))
    state = buffer.state_dict()
    buffer.extend(episodes(4, first=1))
    sample = buffer.sample(50)
    buffer.load_state_dict(state)
    buffer.update_tensordict_priority(sample.set("td_error", sample["code"] + 2.0))
    assert buffer.sampler.default_priority == 3


def test_an_empty_save_empties(tmp_path):
    buffer = make(4)
    buffer.dumps(tmp_path)
    buffer.extend(episodes(3))
    buffer.loads(tmp_path)
    assert len(buffer) == 0


@pytest.mark.parametrize("storage", ["memmap", "list"])
def test_uncompressed_storages_load_each_other(storage, tmp_path):
    saved, loaded = make(4), make(4, storage)
    saved.extend(episodes(3))
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert_same(loaded[:], saved[:])


def test_version_one_still_loads():
    """The fixture was saved after `train(buffer, range(3))` and one `buffer.sample()`."""
    buffer = make(8, "compressed", "prioritized slices", compact=True, batch_size=4)
    buffer.loads(FIXTURES / "replay-v1")
    stream = episodes(7, 7, 1, end="terminated")
    expected = torch.cat([stream[8:], stream[7:8]])
    assert_same(buffer[:]["next", "observation"], expected["next", "observation"])
    assert buffer["note"] == ["8", "9", "10", "11", "12", "13", "14", "7"]
    assert buffer.write_count == 15
    assert buffer.sample()["code"].tolist() == [103, 104, 102, 103]


@pytest.mark.parametrize(
    ("other", "data", "message"),
    [
        (lambda: make(9), episodes(2), "max_size = 8, but this one has 9"),
        (lambda: make(8, "compressed"), episodes(2), "storage = arrays"),
        (lambda: make(8, sampler="prioritized"), episodes(2), "sampler = RandomSampler"),
        (lambda: make(8, compact=True), episodes(2), "compact = False"),
        (lambda: make(8), episodes(2, width=3), r'"observation" the save has float32 \[20\]'),
        (lambda: make(8), episodes(2, ids=False), "traj_ids"),
    ],
)
def test_a_save_of_another_kind_of_buffer_is_refused(other, data, message, tmp_path):
    saved, buffer = make(8), other()
    saved.extend(episodes(5))
    saved.dumps(tmp_path)
    buffer.extend(data)
    before = buffer.state_dict()
    with pytest.raises(UsageError, match=message):
        buffer.loads(tmp_path)
    assert_same(buffer.state_dict(), before)


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state.pop("generator"),
        lambda state: state.update(version=2),
        lambda state: state["ring"].update(oldest=99),
        lambda state: state["columns"].update({'["code"]': torch.zeros(5)}),
        lambda state: state["episodes"]["age"].fill_(-1),
        lambda state: state["sampler"]["masses"].fill_(torch.nan),
    ],
)
def test_a_bad_state_changes_nothing(spoil, is_new):
    saved, buffer = (make(8, sampler="prioritized slices") for _ in range(2))
    saved.extend(episodes(5))
    if not is_new:
        buffer.extend(episodes(3, first=1))
    state, before = saved.state_dict(), buffer.state_dict()
    spoil(state)
    with pytest.raises(ValueError, match="save"):
        buffer.load_state_dict(state)
    assert_same(buffer.state_dict(), before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:], "checksum of columns"),
    ],
)
def test_a_damaged_file_changes_nothing(spoil, message, tmp_path):
    buffer = make(8)
    buffer.extend(episodes(5))
    buffer.dumps(tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(spoil(file.read_bytes()))
    buffer.extend(episodes(5, first=1))
    before = buffer.state_dict()
    with pytest.raises(UsageError, match=message):
        buffer.loads(tmp_path)
    assert_same(buffer.state_dict(), before)


def test_an_object_that_needs_pickle_leaves_the_earlier_save(tmp_path):
    buffer = cd.ReplayBuffer()
    buffer.extend(["a", {"b": (1, None)}])
    buffer.dumps(tmp_path)
    buffer.add(Path())
    with pytest.raises(TypeError, match="Path without pickle"):
        buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert buffer[:] == ["a", {"b": (1, None)}]


def test_a_disk_that_fills_leaves_the_earlier_save(tmp_path):
    resource = pytest.importorskip("resource")
    buffer, scratch = make(5000), make(5000, "memmap")
    buffer.extend(episodes(5))
    buffer.dumps(tmp_path)
    buffer.extend(episodes(4000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not save: File too large"):
            buffer.dumps(tmp_path)
        with pytest.raises(OSError, match="File too large"):
            scratch.extend(episodes(5))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (len(buffer), len(scratch), len(list(tmp_path.iterdir()))) == (4005, 0, 1)
    buffer.loads(tmp_path)
    assert_same(buffer[:].exclude("index"), episodes(5))


@linux
def test_a_killed_save_leaves_the_old_or_the_new(tmp_path):
    with jobs.running(jobs.kill_savers, tmp_path) as job:
        outcomes = job.stdout.read().split()
    assert (len(outcomes), set(outcomes)) == (20, {b"old", b"new"})


@linux
def test_saving_does_not_double_memory(tmp_path):
    with jobs.running(jobs.peak_of_a_save, tmp_path) as job:
        arrays, objects = map(float, job.stdout.read().split())
    assert max(arrays, objects) < 0.3

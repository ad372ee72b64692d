import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from data.replay_buffers import jobs
from data.replay_buffers.steps import SAMPLERS, assert_same, assert_whole, episodes, make

import canter.data as cd
from canter._errors import UsageError
from canter._storage import memory

linux = pytest.mark.skipif(sys.platform != "linux", reason="sharing needs Linux")


def sample_and_update(buffer):
    sample = buffer.sample(16)
    assert_whole(sample, buffer.sampler)
    buffer.update_tensordict_priority(sample.set("td_error", sample["code"] % 7 + 1.0))


@pytest.mark.parametrize(
    ("storage", "sampler", "options"),
    [
        ("tensor", "uniform", {}),
        ("memmap", "prioritized slices", {"compact": True}),
        ("compressed", "slices", {}),
        ("list", "prioritized", {"prefetch": 2, "batch_size": 16}),
    ],
)
def test_threads_write_and_sample_at_once(storage, sampler, options):
    buffer, start = make(23, storage, sampler, **options), threading.Barrier(4)
    batches = [episodes(5, first=episode, width=3000) for episode in range(200)]
    written = threading.Event()

    def write(mine):
        start.wait()
        for batch in mine:
            buffer.extend(batch)
            written.set()

    def read():
        start.wait()
        assert written.wait(60)
        for _ in range(60):
            sample_and_update(buffer)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            work = [pool.submit(write, batches[i::2]) for i in (0, 1)]
            for future in [*work, pool.submit(read), pool.submit(read)]:
                future.result()
    finally:
        sys.setswitchinterval(interval)
    assert buffer.write_count == 1000


def test_prefetching_works_ahead_on_another_thread():
    threads, three_made = [], threading.Event()

    def note(batch):
        threads.append(threading.get_ident())
        if len(threads) == 3:
            three_made.set()
        return batch

    buffer = make(8, prefetch=2, batch_size=4, transform=note)
    buffer.extend(episodes(8))
    buffer.sample()
    assert three_made.wait(60)
    assert threads[1] == threads[2] != threading.get_ident()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_prefetching_keeps_the_order_of_samples(sampler):
    def samples(prefetch):
        buffer = make(20, sampler=sampler, prefetch=prefetch, batch_size=6)
        buffer.extend(episodes(9, 11))
        return torch.cat([buffer.sample() for _ in range(10)])

    assert_same(samples(3), samples(None))


def test_prefetching_serves_nothing_from_an_earlier_epoch_or_an_emptied_buffer():
    buffer = make(6, sampler="epochs", prefetch=4, batch_size=2)
    for episode in range(3):
        buffer.extend(episodes(6, first=episode))
        assert (torch.cat(list(buffer))["code"] // 100).tolist() == [episode] * 6
    buffer.sample()
    buffer.empty()
    with pytest.raises(RuntimeError, match="empty"):
        buffer.sample()


def test_an_error_while_prefetching_reaches_the_caller():
    divisors = iter([1, 0, *[1] * 9])
    buffer = make(4, prefetch=2, batch_size=2, transform=lambda batch: len(batch) // next(divisors))
    buffer.extend(episodes(4))
    assert buffer.sample() == 2
    with pytest.raises(ZeroDivisionError):
        buffer.sample()
    assert buffer.sample() == 2


@linux
def test_processes_write_while_the_parent_samples():
    buffers = [make(64, "tensor", sampler) for sampler in SAMPLERS]
    buffers += [make(1000, "memmap", "prioritized slices")]
    for buffer in buffers:
        assert len(buffer.share(episodes(5))) == 0
    with (
        jobs.running(jobs.write, buffers, 0, 100) as one,
        jobs.running(jobs.write, buffers, 100, 100) as two,
    ):
        assert [worker.stdout.readline() for worker in (one, two)] == [b"ready\n"] * 2
        for worker in one, two:
            worker.stdin.close()
        running = True
        while running:
            running = one.poll() is None or two.poll() is None
            for buffer in filter(len, buffers):
                sample_and_update(buffer)
        assert (one.returncode, two.returncode) == (0, 0)
    assert [buffer.write_count for buffer in buffers] == [1000] * len(buffers)
    assert sorted(buffers[-1]["code"].tolist()) == episodes(*[5] * 200)["code"].tolist()
    # The priorities depend on timing. At the worst, the rarest row is expected 32 times.
    assert len(set(buffers[-1].sample(200_000)["code"].tolist())) == 1000


@linux
def test_a_killed_writer_leaves_no_torn_row_and_no_held_lock():
    samplers = "prioritized", "slices", "prioritized slices"
    buffers = [make(17, sampler=sampler).share(episodes(5)) for sampler in samplers]
    with jobs.running(jobs.kill_writers, buffers) as worker:
        # 12 rows remain if the kill came in the middle of the write.
        assert worker.stdout.read().splitlines() == [b"12 17"] * 3
    for buffer in buffers:
        sample_and_update(buffer)


@linux
def test_a_killed_owner_leaves_nothing_behind(tmp_path):
    with jobs.running(jobs.own_buffers, tmp_path) as owner:
        pickled = bytes.fromhex(owner.stdout.readline().decode())
        buffers = pickle.loads(pickled)
        maps = Path(f"/proc/{owner.pid}/maps").read_text().splitlines()
        writable = [line for line in maps if " rw-s " in line]
        assert len(writable) >= 4
        assert all(line.endswith("(deleted)") for line in writable)  # no name to leave behind
    assert list(tmp_path.iterdir()) == []
    for buffer in buffers:  # those who have it keep it
        buffer.extend(torch.ones(2))
        assert buffer.sample(3).tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="must still be running"):
        pickle.loads(pickled)


@linux
def test_sharing_keeps_the_rows_and_frees_its_files(tmp_path):
    make(8, sampler="prioritized slices").extend(episodes(5))  # imports may open files
    descriptors = len(os.listdir("/proc/self/fd"))
    buffer = make(8, sampler="prioritized slices")
    buffer.extend(episodes(5))
    buffer.dumps(tmp_path)
    twin = pickle.loads(pickle.dumps(buffer.share()))
    twin.extend(episodes(2, first=1))
    assert_same(buffer[:].exclude("index"), episodes(5, 2))
    assert buffer.sample(200)["code"].tolist() != twin.sample(200)["code"].tolist()
    buffer.loads(tmp_path)
    assert_same(twin[:].exclude("index"), episodes(5))
    del buffer, twin
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@linux
def test_a_lock_that_is_never_released_is_an_error_not_a_hang(monkeypatch):
    monkeypatch.setattr(memory, "LOCK_TIMEOUT", 0.01)
    buffer = make(8).share(episodes(5))
    twin = pickle.loads(pickle.dumps(buffer))
    with twin._table.lock, pytest.raises(TimeoutError, match="suspended or stuck"):
        buffer.extend(episodes(5))
    assert len(buffer) == 0


@linux
@pytest.mark.parametrize(
    ("options", "example", "message"),
    [
        ({}, None, r"share\(example\)"),
        ({"storage": "list"}, episodes(2), "LazyTensorStorage"),
        ({}, episodes(2).set("text", "a"), '"text" cannot be shared'),
        ({"compact": True}, episodes(2), "compact"),
    ],
)
def test_what_cannot_be_shared_is_refused(options, example, message):
    buffer = make(8, **options)
    with pytest.raises(UsageError, match=message):
        buffer.share(example)
    buffer.extend(episodes(3))
    assert len(buffer) == 3


def test_sharing_names_the_platform_that_it_needs(monkeypatch):
    buffer = cd.ReplayBuffer(storage=cd.LazyTensorStorage(4))
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UsageError, match="needs Linux"):
        buffer.share(torch.ones(2))


@linux
def test_sharing_works_in_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    buffer = cd.ReplayBuffer(storage=cd.LazyTensorStorage(4)).share(torch.ones(1, 2))
    pickle.loads(pickle.dumps(buffer)).add(torch.tensor([3.0, 4.0]))
    assert buffer.sample(1).tolist() == [[3.0, 4.0]]

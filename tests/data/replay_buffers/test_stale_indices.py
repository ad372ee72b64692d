"""A priority is for the row that was at an index when that was given out."""

import pytest
import torch
from data.replay_buffers.steps import episodes, make

import canter.data as cd

FORMS = {
    "itself": lambda index: [index],
    "clone": lambda index: [index.clone()],
    "numpy": lambda index: [index.numpy()],
    "list": lambda index: [index.tolist()],
    "views": lambda index: index.split(5),
    "sorted": lambda index: [index.sort().values],
    "numbers": lambda index: index.tolist(),
}


def filled(**options):
    buffer = cd.PrioritizedReplayBuffer(
        alpha=1, beta=1, eps=0, storage=cd.LazyTensorStorage(4), **options
    )
    buffer.extend(torch.arange(4))
    return buffer


def priorities(buffer):
    return buffer.state_dict()["sampler"]["masses"].tolist()


@pytest.mark.parametrize("form", FORMS)
def test_a_late_priority_skips_overwritten_rows(form):
    buffer = filled()
    index = buffer.sample(64, return_info=True)[1]["index"]
    buffer.extend(torch.tensor([4, 5]))
    for part in FORMS[form](index):
        buffer.update_priority(part, 9.0)
    assert priorities(buffer) == [1, 1, 9, 9]


@pytest.mark.parametrize("copied", [False, True])
def test_an_older_sample_is_told_from_a_newer_one(copied):
    buffer = filled()
    old = buffer.sample(64, return_info=True)[1]["index"]
    buffer.add(torch.tensor(4))
    new = buffer.sample(64, return_info=True)[1]["index"]
    buffer.update_priority(new.clone() if copied else new, 3.0)
    buffer.update_priority(old.clone() if copied else old, 9.0)
    assert priorities(buffer) == [3, 9, 9, 9]


def test_a_prefetched_sample_is_as_old_as_its_rows():
    buffer = filled(batch_size=64, prefetch=2)
    buffer.sample()
    buffer.add(torch.tensor(4))
    buffer.update_priority(buffer.sample(return_info=True)[1]["index"], 9.0)
    assert priorities(buffer) == [1, 9, 9, 9]


def test_the_index_of_a_write_holds_until_its_rows_are_overwritten():
    buffer = filled()
    buffer.sample(64)
    buffer.update_priority(buffer.add(torch.tensor(4)), 2.0)
    index = buffer.extend(torch.tensor([5, 6]))
    buffer.update_priority(index.tolist(), [3.0, 4.0])
    assert priorities(buffer) == [2, 3, 4, 1]
    buffer.extend(torch.tensor([7, 8, 9]))
    buffer.update_priority(index, 9.0)
    assert priorities(buffer) == [4, 4, 9, 4]
    buffer.update_priority(torch.arange(4), 5.0)
    assert priorities(buffer) == [5] * 4


@pytest.mark.parametrize("source", ["sample", "read", "emptied"])
def test_a_batch_without_stamps_skips_overwritten_rows(source):
    buffer = make(4, sampler=cd.PrioritizedSampler(4, 1, 1, eps=0))
    buffer.extend(episodes(4))
    batch = buffer[:] if source == "read" else buffer.sample(64).exclude("write_stamp")
    if source == "emptied":
        buffer.empty()
    buffer.extend(episodes(2))
    buffer.update_tensordict_priority(batch.set("td_error", torch.full(batch.shape, 9.0)))
    assert priorities(buffer) == ([1, 1] if source == "emptied" else [1, 1, 9, 9])

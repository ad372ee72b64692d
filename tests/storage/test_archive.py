import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict

from canter._errors import UsageError
from canter._storage import archive, objects
from canter._storage.archive import DamagedArchiveError, Stream, read_archive, write_archive
from canter._storage.memory import Block


def test_an_archive_gives_back_what_it_was_given(tmp_path):
    tensors = {
        "scalar": torch.tensor(True),
        "half": torch.randn(3, 2).bfloat16().T,
        "empty": torch.zeros(0, 3),
    }
    pieces = Stream(torch.int64, (2,), torch.arange(10).view(5, 2).split(2))
    write_archive(tmp_path / "a", {"in": tensors, "pieces": pieces, "json": [1, None, {"a": "é"}]})
    tree = read_archive(tmp_path / "a")
    torch.testing.assert_close(tree["in"], tensors, rtol=0, atol=0)
    assert tree["pieces"].tolist() == torch.arange(10).view(5, 2).tolist()
    assert tree["json"] == [1, None, {"a": "é"}]


def test_every_changed_byte_and_every_truncation_is_noticed(tmp_path):
    path = tmp_path / "a"
    write_archive(path, {"x": torch.arange(3), "y": torch.ones(2), "n": 1})
    data = path.read_bytes()
    for i in range(len(data)):
        for damaged in data[:i], data[:i] + bytes([data[i] ^ 4]) + data[i + 1 :]:
            (path := tmp_path / f"{i}-{len(damaged)}").write_bytes(damaged)
            with pytest.raises(DamagedArchiveError, match="is damaged"):
                read_archive(path)


def test_a_newer_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 2)
        write_archive(tmp_path / "a", {})
    with pytest.raises(UsageError, match="version 2"):
        read_archive(tmp_path / "a")


def round_trip(items):
    return objects.decode(archive.materialize(objects.encode(items)))


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
plain = st.recursive(
    scalars | st.sets(st.integers()),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(scalars, inner),
    max_leaves=8,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(plain, max_size=3))
def test_plain_objects_survive(items):
    assert round_trip(items) == items


def test_arrays_and_tensordicts_survive():
    td = TensorDict({"x": torch.ones(2, 3), "in": {"s": NonTensorStack("a", "b")}, "t": "c"}, [2])
    items = [math.nan, np.float32(1.5), np.array([["a", "bc"]]), td.refine_names("time")]
    nan, scalar, array, copy = round_trip(items)
    assert math.isnan(nan)
    assert (type(scalar), scalar, array.tolist()) == (np.float32, 1.5, [["a", "bc"]])
    assert (copy.names, copy["in", "s"], copy[1]["t"]) == (["time"], ["a", "b"], "c")
    assert copy["x"].tolist() == td["x"].tolist()


@pytest.mark.parametrize("item", [object(), np.array([None]), [{1: len}]])
def test_other_objects_are_refused(item):
    with pytest.raises(TypeError, match="without pickle"):
        round_trip([item])


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_pickled_block_is_a_copy_until_it_is_shared(on_disk, tmp_path):
    block = Block((3,), np.int32, tmp_path if on_disk else None)
    block.array[0] = 1
    copy = pickle.loads(pickle.dumps(block))
    block.share()
    same = pickle.loads(pickle.dumps(block))
    block.array[1] = 2
    assert (copy.array.tolist(), same.array.tolist()) == ([1, 0, 0], [1, 2, 0])

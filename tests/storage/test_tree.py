import errno
import os
import stat

import numpy as np
import pytest
import safetensors.torch
import torch

from canter._errors import UsageError
from canter._storage.tree import _DTYPES, load_tree, save_tree

SHARED = torch.arange(6.0)
TREE = {
    "a": [SHARED, SHARED.view(2, 3).T, torch.tensor(True)],
    "a/0": torch.zeros(0),
    3: (2**100, 0.1),
}


def test_a_tree_comes_back_as_it_was(tmp_path):
    save_tree({**TREE, "plain": {"tensor": "text", "none": None}}, tmp_path / "f", "test")
    loaded = load_tree(tmp_path / "f", "test")
    assert loaded.pop("plain") == {"tensor": "text", "none": None}
    assert loaded.pop(3) == TREE[3]
    torch.testing.assert_close(loaded, {key: TREE[key] for key in loaded}, atol=0, rtol=0)
    assert len(loaded) == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-9] + b"\xff" + data[-8:], "checksum"),
        (lambda data: data.replace(b"0.1", b"0.2"), "checksum"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "version was altered"),
        (lambda data: data.replace(b':"1"', b':"2"').replace(b"sha256", b"sha512"), "upgrade"),
        (lambda data: data.replace(b'"test"', b'"else"'), "not a test file"),
    ],
)
def test_damage_is_noticed(tmp_path, damage, message):
    save_tree(TREE, file := tmp_path / "f", "test")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UsageError, match=message):
        load_tree(file, "test")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    save_tree({"x": 1}, tmp_path / "f", "test")
    with pytest.raises(TypeError, match='"x/0": a set'):
        save_tree({"x": [set()]}, tmp_path / "f", "test")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_tree({"x": 2}, tmp_path / "f", "test")
    assert load_tree(tmp_path / "f", "test") == {"x": 1}
    assert len(list(tmp_path.iterdir())) == 1


def test_the_library_reads_every_type_that_is_written(tmp_path):
    tree = {str(dtype): torch.arange(3).to(dtype) for dtype in _DTYPES}
    save_tree(tree | {"array": np.eye(2), "scalar": np.float32(2)}, tmp_path / "f", "test")
    found = safetensors.torch.load_file(tmp_path / "f")
    for name, tensor in tree.items():
        assert (found[name].dtype, found[name].tolist()) == (tensor.dtype, tensor.tolist())
    loaded = load_tree(tmp_path / "f", "test")
    assert repr((loaded["array"], loaded["scalar"])) == repr((np.eye(2), np.float32(2)))


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
@pytest.mark.parametrize("files_too", [False, True])
def test_a_file_system_that_cannot_sync_is_written_to(tmp_path, monkeypatch, code, files_too):
    def refuse(descriptor):
        if files_too or stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr("os.fsync", refuse)
    save_tree({"x": 1}, tmp_path / "f", "test")
    assert load_tree(tmp_path / "f", "test") == {"x": 1}


def test_a_header_too_long_for_the_library_loads(tmp_path):
    tensors = {str(dtype): torch.arange(3).to(dtype) for dtype in _DTYPES}
    tensors |= {"empty": torch.zeros(0, 2), "scalar": torch.tensor(2.5)}
    save_tree([text := "x" * 10**8, tensors], file := tmp_path / "f", "test")
    with pytest.raises(safetensors.SafetensorError, match="too large"):
        safetensors.torch.load_file(file)
    found, loaded = load_tree(file, "test")
    assert hash(found) == hash(text)  # pytest would take minutes to show a difference
    for name, tensor in tensors.items():
        assert repr(loaded[name]) == repr(tensor)
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(UsageError, match="damaged"):
        load_tree(file, "test")
    file.unlink()

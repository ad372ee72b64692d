"""A cache of compiled code that fails may cost time, and nothing else."""

import errno
import shutil

import numba
import pytest

from canter._jit import kernel


def doubled(x):
    return 2 * x


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("kind", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: bytes(len(x))]
)
def test_a_damaged_kernel_is_compiled_and_cached_again(cache, kind, damage):
    kernel(doubled)(1)
    (file,) = cache.rglob(f"*.{kind}")
    file.write_bytes(damage(file.read_bytes()))
    for hits in (0, 1):
        compiled = kernel(doubled)
        assert (compiled(4), len(compiled.stats.cache_hits)) == (8, hits)


def test_a_kernel_runs_when_the_disk_is_full(cache, monkeypatch):
    def full(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.replace", full)
    assert kernel(doubled)(4) == 8
    assert not [*cache.rglob("*.nb*")]


def test_a_kernel_runs_when_its_folder_has_gone(cache):
    compiled = kernel(doubled)
    shutil.rmtree(cache)
    cache.touch()
    assert compiled(4) == 8

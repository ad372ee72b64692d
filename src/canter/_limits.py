"""How much memory this process may have: by the machine, its control groups and `ulimit`."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_GROUPS, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self")


def memory_limit() -> float:
    """The bytes of RAM in this machine or container; infinite where the system does not say."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_group_limits()])


def memory_available() -> float:
    """The bytes that further processes could have now."""
    lines = _text(Path("/proc/meminfo")).splitlines()
    free = [int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:")]
    return min([memory_limit() - memory_used(), *free])


def memory_room() -> float:
    """The most bytes that this process could allocate, whatever it holds already."""
    return min(memory_limit(), ulimit_room("-v"), ulimit_room("-d"))


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def _group_limits() -> Iterator[int]:
    """Of the process's control group and those above it. SLURM and systemd nest theirs."""
    places = [(_GROUPS, "memory.max", "/"), (_GROUPS / "memory", "memory.limit_in_bytes", "/")]
    for line in _text(_OWN / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            places.append((*places[bool(controllers)][:2], group))
    for root, name, group in places:
        own = Path(group.lstrip("/"))
        texts = (_text(root / folder / name).strip() for folder in (own, *own.parents))
        yield from (int(text) for text in texts if text.isdigit())


def memory_used(kind: str = "RssAnon") -> int:
    """Bytes of a `kind` that /proc/self/status lists, by default of RAM. 0 without that file."""
    lines = _text(_OWN / "status").splitlines()
    return next((int(x.split()[1]) * 1024 for x in lines if x.startswith(f"{kind}:")), 0)


def ulimit_room(flag: str) -> float:
    """The bytes that `ulimit -v` or `ulimit -d` leaves. Only -v counts mapped files."""
    if sys.platform != "linux":  # where they are enforced
        return math.inf
    import resource

    kinds = {"-v": (resource.RLIMIT_AS, "VmSize"), "-d": (resource.RLIMIT_DATA, "VmData")}
    number, kind = kinds[flag]
    limit = resource.getrlimit(number)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit - memory_used(kind)


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""

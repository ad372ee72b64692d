"""The code that a run's settings name: what needs trust, and what may be given again."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from canter._config.base import Group
from canter._config.user_code import UNNAMED, Reference
from canter._errors import UsageError

TRUST = "pass --trust-code (in Python, trust_code=True)"


def may_name_code(saved: object) -> bool:
    """Whether a saved setting holds a reference, or stands for an object from Python."""
    return any(isinstance(x, str) and (":" in x or x == UNNAMED) for _, x in single_values(saved))


def differences(
    was: object, now: object, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, object, object]]:
    """Each key whose value has changed. Code may move, and an object may be passed again."""
    if isinstance(was, Mapping) and isinstance(now, Mapping):
        for key in {**was, **now}:
            if key in was and key in now:
                yield from differences(was[key], now[key], (*path, str(key)))
            else:
                yield ".".join((*path, str(key))), was.get(key, "unset"), now.get(key, "none")
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for index, (old, new) in enumerate(zip(was, now, strict=True)):
            yield from differences(old, new, (*path, str(index)))
    elif was != now and repr(was) != repr(now):  # NaN is unlike itself
        is_reference = isinstance(was, str) and ":" in was and not path[0].endswith("kwargs")
        if now is None or not (is_reference or was == UNNAMED):
            yield ".".join(path), was, now


def refuse_code(
    folder: Path, names: list[str], values: list[tuple[tuple[str, ...], object]]
) -> None:
    references = [*names, *(value for _, value in values if isinstance(value, Reference))]
    places = [name.rpartition(":")[0] for name in references if ":" in name]
    steps = [f"import {place}" for place in dict.fromkeys(places)]
    # A simulator may import a module, or run a program, that one of its arguments names.
    steps += [
        f"pass {'.'.join(path)}={value} to the env, which may import or run it"
        for path, value in values
        if path[0] == "env_kwargs"
        and isinstance(value, str)
        and (re.search(r":\D|[/\\]", value) or path[-1].endswith(("path", "file", "dir", "args")))
    ]
    if any(path == ("trust_remote_code",) and value for path, value in values):
        steps.append("run the code that comes with its model")
    steps += [
        f"join the Ray cluster at {value}, which can run code on this machine"
        for path, value in values
        if path == ("ray", "address") and value not in (None, "auto")
    ]
    if steps:
        what = printable(", and ".join(steps))
        raise UsageError(f"opening {folder} would {what}; if you trust that code, {TRUST}")


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)


def single_values(
    node: object, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], object]]:
    """Each single value of some settings, with the keys above it."""
    if isinstance(node, Group | Mapping):
        for key, value in dict(node).items():
            yield from single_values(value, (*path, str(key)))
    elif isinstance(node, list | tuple):
        for value in node:
            yield from single_values(value, path)
    else:
        yield path, node

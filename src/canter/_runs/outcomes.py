"""How a run ended: its final evaluation, or what stopped it."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic

from canter._errors import UsageError
from canter._storage.atomic import atomic_write

VERSION = 1
_Record = TypeVar("_Record")


@dataclasses.dataclass(frozen=True)
class FinalEvaluation:
    frames: int
    mean_return: float
    returns: list[float]
    lengths: list[int]


@dataclasses.dataclass(frozen=True)
class Failure:
    cause: Literal["crashed", "diverged", "pruned"]
    message: str
    traceback: str = ""


_FILES = {FinalEvaluation: "evaluation.json", Failure: "failure.json"}


def write_json(file: Path, content: dict[str, object]) -> None:
    with atomic_write(file) as stream:
        stream.write(json.dumps({"version": VERSION, **content}, indent=1).encode())


def read_json(file: Path, kind: type[_Record]) -> _Record | None:
    """None if there is no such file."""
    if not file.is_file():
        return None
    try:
        content = json.loads(file.read_bytes())
        if content["version"] != VERSION:
            raise UsageError(
                f"{file} has format version {content['version']!r:.20}: upgrade canter"
            )
        return _reader(kind).validate_python(content)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, pydantic.ValidationError):
        raise UsageError(f"{file} is not as canter wrote it, so move it away") from None


_reader: Callable[[Any], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


def save(run: Path, outcome: FinalEvaluation | Failure) -> None:
    write_json(run / _FILES[type(outcome)], dataclasses.asdict(outcome))


def evaluation_of(run: Path) -> FinalEvaluation | None:
    return read_json(run / _FILES[FinalEvaluation], FinalEvaluation)


def failure_of(run: Path) -> Failure | None:
    return read_json(run / _FILES[Failure], Failure)


def forget(run: Path) -> None:
    """The run goes on, so it has not ended."""
    for name in _FILES.values():
        (run / name).unlink(missing_ok=True)

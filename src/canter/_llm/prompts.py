"""Rows of prompts, from a list or from a JSON Lines file."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from canter._errors import UsageError

_MAX_LINE_BYTES = 2**24

Message = dict[str, Any]
Prompts = str | os.PathLike[str] | Iterable[Any]


class Row(NamedTuple):
    name: str  # where it came from, for errors
    fields: Mapping[str, Any]

    def messages(self) -> list[Message]:
        prompt = self.fields["prompt"]
        if isinstance(prompt, str):
            return [{"role": "user", "content": prompt}]
        return [dict(message) for message in prompt]


def read_rows(prompts: Prompts) -> list[Row]:
    if isinstance(prompts, str | os.PathLike):
        found = _lines(Path(prompts).expanduser())
    elif hasattr(prompts, "columns"):  # a data frame would give the names of those
        raise TypeError('prompts must be a list of rows, as from `frame.to_dict("records")`')
    elif isinstance(prompts, Iterable) and not isinstance(prompts, Mapping):
        found = ((f"prompts[{index}]", value) for index, value in enumerate(prompts))
    else:
        raise TypeError(f"prompts must be a list or a file's path, not a {type(prompts).__name__}")
    if rows := [x if isinstance(x, Row) else _checked(name, x) for name, x in found]:
        return rows
    raise UsageError("there are no prompts")


def _lines(file: Path) -> Iterator[tuple[str, object]]:
    if not os.path.isfile(file):
        raise UsageError(f"there is no file {file!s:.200}; give a JSON Lines file, or a list")
    with file.open("rb") as stream:
        for number, line in enumerate(iter(partial(stream.readline, _MAX_LINE_BYTES + 1), b""), 1):
            name = f"{file}, line {number}"
            if len(line) > _MAX_LINE_BYTES:
                raise UsageError(f"{name}: a line may have at most 16 MiB")
            if line.strip():
                try:
                    yield name, json.loads(line.decode("utf-8-sig"))
                except (ValueError, RecursionError) as error:
                    cause = getattr(error, "msg", error)
                    raise UsageError(f"{name}: this is no JSON ({cause})") from None


def _checked(name: str, value: object) -> Row:
    fields = {"prompt": value} if isinstance(value, str | list) else value
    if not isinstance(fields, Mapping) or "prompt" not in fields:
        raise UsageError(f'{name}: a row needs a "prompt", but it is {value!r:.80}')
    prompt = fields["prompt"]
    is_chat = isinstance(prompt, list) and all(
        isinstance(x, Mapping) and all(isinstance(x.get(key), str) for key in ("role", "content"))
        for x in prompt
    )
    if not (is_chat or isinstance(prompt, str)) or not prompt:
        raise UsageError(
            f'{name}: a prompt is some text, or a list of messages that each have a "role" and '
            f'a "content", not {prompt!r:.80}'
        )
    return Row(name, fields)


def checksum(rows: list[Row]) -> str:
    """Of the prompts, and of those other fields that JSON could hold."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(dict(row.fields), skipkeys=True, default=lambda _: None).encode())
    return digest.hexdigest()

"""Reading settings: YAML or JSON files, and `key=value` words."""

import dataclasses
import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml

from canter._config.base import Dotted, Group, SettingError, merged
from canter._errors import UsageError
from canter._trees import GivenOptions, Options

MAX_BYTES, MAX_DEPTH, MAX_ALIASES, MAX_VALUES = 2**18, 20, 100, 100_000

Keys = tuple[str, ...]
G = TypeVar("G", bound=Group)

_WORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL", "None"]),
    **{form: True for x in ("true", "yes", "on") for form in (x, x.title(), x.upper())},
    **{form: False for x in ("false", "no", "off") for form in (x, x.title(), x.upper())},
}
_NUMBER = re.compile(r"[-+]?((\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?|\.inf|\.nan)\Z", re.I | re.A)
_WITH_COMMA = re.compile(r"[-+]?[\d.]+(,\d[\d.]*)+(e[-+]?\d+)?", re.I)
_QUOTED = r""""(?:\\.|[^"\\\n])*"?|'[^'\n]*'"""
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map", "python/tuple")}
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep"
_COMMA = "write a number with a point and no commas, such as 0.5 or 10_000, and quote text"


@dataclasses.dataclass
class Settings:
    """What a file gives, and the line of each key."""

    name: str
    values: dict[str, Any]
    lines: dict[Keys, int]

    def only(self, key: str) -> "Settings":
        return Settings(self.name, {key: self.values[key]}, self.lines)

    def config(self, kind: type[G], over: GivenOptions) -> G:
        """The defaults, then these settings, then `over`. A mistake in the file names its line."""
        try:
            return kind(**merged(self.values, over))
        except SettingError as error:
            if error.path in self.lines and not _has(over, error.path):
                raise UsageError(f"{self.name}, line {self.lines[error.path]}: {error}") from None
            raise


def _has(settings: object, path: Keys) -> bool:
    if not path or not isinstance(settings, Mapping):
        return True
    return path[0] in settings and _has(settings[path[0]], path[1:])


def read_settings(file: Path) -> Settings:
    if not file.exists():
        raise UsageError(f"there is no file {file}")
    with file.open("rb") as stream:
        return settings_in(stream.read(MAX_BYTES + 1), str(file))


def settings_in(data: bytes, name: str) -> Settings:
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is larger than {MAX_BYTES // 1024} KiB, the limit for a config")
    lines: dict[Keys, int] = {}
    try:
        found = _Reader(_tidied(data), lines).value()
    except _Mistake as mistake:
        raise UsageError(f"{name}, line {mistake.line}: {mistake}") from None
    if not data.strip():
        raise UsageError(f"{name} is empty")
    if not isinstance(found, dict | None):
        raise UsageError(f"{name}, line 1: a config is made of lines such as `seed: 1`")
    return Settings(name, {str(key): value for key, value in (found or {}).items()}, lines)


def parse_settings(words: list[str]) -> Options:
    """Settings from `key=value` words. Dots in a key reach into a group."""
    settings: Options = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise UsageError(f'"{word}" is no setting: write it as key=value')
        path = tuple(key.split("."))
        try:
            if len(path) > MAX_DEPTH:
                raise _Mistake(0, _TOO_DEEP)
            is_yaml = text.startswith(("[", "{", '"', "'"))
            _put(settings, path, _Reader(text, {}).value(path) if is_yaml else _scalar(text, path))
        except _Mistake as mistake:
            raise UsageError(f"{word:.80}: {mistake}") from None
    return settings


class _Mistake(Exception):
    def __init__(self, line: int, text: str) -> None:
        """`line` is 0 where only a caller knows it."""
        super().__init__(text)
        self.line = line


def _tidied(data: bytes) -> str:
    """The text without what editors add and YAML refuses. Every line keeps its number."""
    text = data.decode(json.detect_encoding(data), "replace").rstrip("\x1a")
    text = re.sub(r"\r{1,2}\n|\r", "\n", text).replace("\ufeff", "")
    text = re.sub(r"^```\w*$", "", text, flags=re.M)  # copied with its Markdown fence
    if re.match(r"\s*[{/]", text):  # JSON, perhaps with comments
        text = re.sub(
            rf"({_QUOTED})|(?<!:)//.*|(?s:/\*.*?(\*/|\Z))",
            lambda found: found[1] or "\n" * found[0].count("\n"),
            text,
        )
    elif found := re.search(r"^ *\t[ \t]*[^\s#]", text, re.M):
        raise _Mistake(text.count("\n", 0, found.start()) + 1, "indent with spaces, not with tabs")
    return re.sub(rf"({_QUOTED})|[\t\xa0\u202f]", lambda found: found[1] or " ", text)


def _scalar(text: str, path: Keys) -> object:
    """Unquoted text as a value. Unlike in YAML 1.1, 3e-4 is a number and 1:30 is none."""
    if text in _WORDS:
        return _WORDS[text]
    number = text.replace("\u2212", "-")
    if len(text) < 100 and _NUMBER.match(number):
        if number.lstrip("+-").replace("_", "").isdigit():
            return int(number)
        value = float(re.sub(r"\.(?=[in])", "", number.lower()))
        if Dotted.form.fullmatch(number):
            return Dotted(value)
        return int(value) if "." not in text and value.is_integer() and value < 2**53 else value
    if len(path) > 1 and path[0].endswith("kwargs"):  # no type would catch these
        if re.fullmatch(r"[-+]?(inf|infinity|nan)", number, re.I | re.A):
            return float(number)
        if _WITH_COMMA.fullmatch(text):
            raise _Mistake(0, f"{'.'.join(path)} cannot be {text}: {_COMMA}")
        if text.startswith("("):
            advice = "write a list in square brackets, such as [3, 4], and quote text"
            raise _Mistake(0, f"{'.'.join(path)} cannot be {text:.40}: {advice}")
    if text.startswith(("\u201c", "\u2018", "\u201e")):
        raise _Mistake(0, f"{text:.40} is in curly quotes: use straight ones")
    return text


def _put(settings: dict[Any, Any], path: tuple[object, ...], value: Any) -> None:
    for depth, key in enumerate(path, 1):
        last = depth == len(path)
        if key not in settings:
            settings[key] = value if last else {}
        elif not isinstance(settings[key], dict) or (last and not isinstance(value, dict)):
            raise _Mistake(0, f'"{".".join(map(str, path[:depth]))}" is given twice')
        elif last:
            for name, item in value.items():
                _put(settings[key], (name,), item)
        settings = settings[key]


def _refuse_cut_numbers(items: list[Any]) -> None:
    """YAML reads [1,024] as two numbers."""
    for first, second in itertools.pairwise(items):
        if (
            first.tag == second.tag == "bare"
            and first.end_mark.index + 1 == second.start_mark.index
            and _NUMBER.match(first.value)
            and re.match(r"0\d", second.value)
        ):
            text = f"a number is cut at the comma before {second.value:.40}: {_COMMA}"
            raise _Mistake(second.start_mark.line + 1, text)


class _Reader(yaml.BaseLoader):
    """YAML within the limits, as plain values. No tag makes an object."""

    def __init__(self, text: str, lines: dict[Keys, int]) -> None:
        try:
            super().__init__(text)
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise _Mistake(line, "there is a control character, so this is no text") from None
        self.lines, self.depth, self.aliases, self.count = lines, 0, 0, 0

    def value(self, path: Keys = ()) -> Any:
        try:
            node = self.get_single_node()
        except yaml.MarkedYAMLError as error:
            mark, start = error.problem_mark, error.context_mark
            context = f" ({error.context} from line {start.line + 1})" if start else ""
            raise _Mistake(mark.line + 1 if mark else 1, f"{error.problem}{context}") from None
        except (ValueError, OverflowError):
            raise _Mistake(self.line + 1, "an escape names no character") from None
        return node and self._plain(node, path, 0)

    def resolve(self, kind: type[Any], value: Any, implicit: Any) -> str:
        is_bare = kind is yaml.ScalarNode and implicit[0]
        return "bare" if is_bare else super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        line = self.peek_event().start_mark.line + 1
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > MAX_ALIASES:
            raise _Mistake(line, f"there are more than {MAX_ALIASES} aliases")
        if self.depth > MAX_DEPTH:
            raise _Mistake(line, _TOO_DEEP)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def _plain(self, node: yaml.Node, path: Keys, depth: int) -> object:
        self.count += 1
        try:
            if self.count > MAX_VALUES:
                raise _Mistake(0, f"there are more than {MAX_VALUES:,} values, counting aliases in")
            if depth > MAX_DEPTH:
                raise _Mistake(0, _TOO_DEEP)
            if node.tag != "bare" and node.tag not in _TAGS:
                raise _Mistake(0, f"the tag {node.tag:.80} is not read: write a plain value")
            if isinstance(node, yaml.SequenceNode):
                _refuse_cut_numbers(node.value)
                return [self._plain(item, path, depth + 1) for item in node.value]
            if isinstance(node, yaml.MappingNode):
                return self._mapping(node, path, depth + 1)
            if "\ufffd" in node.value:
                raise _Mistake(0, "a character cannot be read: save the file as UTF-8")
            if node.tag == "bare":
                return _scalar(node.value, path)
            # JSON writes some characters as two halves.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        except _Mistake as mistake:
            mistake.line = mistake.line or node.start_mark.line + 1
            raise

    def _mapping(self, node: Any, path: Keys, depth: int) -> dict[object, object]:
        own: dict[object, object] = {}
        shared: dict[object, object] = {}
        seen: dict[object, int] = {}
        for name, item in node.value:
            line, key = name.start_mark.line + 1, self._plain(name, (), depth)
            if isinstance(key, list | dict):
                raise _Mistake(line, "a key must be a word")
            key = name.value if isinstance(key, bool | None) else key
            if node.flow_style and item.value == "" and _NUMBER.match(name.value):
                raise _Mistake(line, f"a number is cut at the comma before {name.value}: {_COMMA}")
            keys = tuple(key.split(".")) if isinstance(key, str) and not path else (key,)
            if len(keys) > MAX_DEPTH:
                raise _Mistake(line, _TOO_DEEP)
            whole = (*path, *map(str, keys))
            if key in seen:
                raise _Mistake(
                    line, f'"{".".join(whole)}" is given twice, first on line {seen[key]}'
                )
            seen[key] = line
            for length in range(len(path) + 1, len(whole) + 1):
                self.lines.setdefault(whole[:length], line)
            merges = key == "<<" and name.tag == "bare"
            value = self._plain(item, path if merges else whole, depth + len(keys) - 1)
            if not merges:
                try:
                    _put(own, keys, value)
                except _Mistake as mistake:
                    raise _Mistake(line, str(mistake)) from None
                continue
            for group in value if isinstance(value, list) else [value]:
                if not isinstance(group, dict):
                    raise _Mistake(line, "<< takes keys with their values")
                shared = group | shared
        return shared | own


def is_bare_text(text: str) -> bool:
    """Whether `text` is read as itself without quotes."""
    try:
        return _scalar(text, ("kwargs", "")) is text and text.isprintable()
    except _Mistake:
        return False

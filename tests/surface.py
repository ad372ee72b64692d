"""All that is public, as one line for each thing. `python tests/surface.py` writes surface.txt.

It refuses to drop a name, an argument or a key for which CHANGELOG.md has no upgrade step.
"""

import dataclasses
import enum
import importlib
import inspect
import re
import sys
import typing
from pathlib import Path

import pydantic
import typer

import canter
from canter.algorithms.base import DataSource
from canter.cli import app

FILE = Path(__file__).with_suffix(".txt")
SPECIAL = {f"__{x}__" for x in ("call", "contains", "enter", "getitem", "iter", "len", "setitem")}


def listing():
    exports = [(f"{m.__name__}.{n}", getattr(m, n)) for m in modules() for n in sorted(m.__all__)]
    homes = {}  # the first name of each thing, which is the one in the uppermost package
    for name, thing in sorted(exports, key=lambda pair: pair[0].count(".")):
        homes.setdefault(id(thing), name)
    lines = [*commands()]
    for name, thing in exports:
        home = homes[id(thing)]
        lines += described(name, thing, homes) if home == name else [f"{name} = {home}"]
    return lines


def modules():
    """Those with an `__all__`, and no underscore at the start of any part of their name."""
    root = Path(canter.__file__).parent
    for file in sorted(root.rglob("*.py")):
        parts = file.relative_to(root.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts) and "__all__" in file.read_text("utf-8"):
            yield importlib.import_module(".".join(parts))


def commands():
    top = typer.main.get_command(app)
    for name, command in {"": top, **top.commands}.items():
        for own in command.params:
            words = own.opts if own.opts[0].startswith("-") else [own.metavar]
            default = [] if own.default in (None, False) else [f"(default {own.default})"]
            yield " ".join(filter(None, ["$ canter", name, *words, *default]))


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("canter.")


def described(name, thing, homes):
    if not is_ours(thing) or not callable(thing):
        yield name
    elif not isinstance(thing, type):
        yield name + signature(thing)
        result = inspect.signature(thing).return_annotation
        if isinstance(result, type) and is_ours(result) and id(result) not in homes:
            yield from members(f"{name}(...)", result, homes)
    elif issubclass(thing, enum.Enum):
        yield from (f"{name}.{member}" for member in thing.__members__)
    elif issubclass(thing, DataSource):  # an algorithm only names one
        yield name
    elif issubclass(thing, pydantic.BaseModel):
        yield from (f"{name}: {key}" for key in keys(thing))
    else:
        forms = typing.get_overloads(thing.__init__) if is_ours(thing.__init__) else []
        yield from [name + signature(x) for x in forms] or [name + signature(*constructors(thing))]
        for base in thing.__mro__[1:]:
            if id(base) in homes:
                yield f"{name} is a {homes[id(base)]}"
        yield from members(name, thing, homes)


def constructors(kind):
    """Its own, and those that its `**options` go on to."""
    for base in filter(is_ours, kind.__mro__):
        if (init := vars(base).get("__init__")) is not None:
            yield init
            if inspect.getfullargspec(init).varkw != "options":
                return


def members(name, kind, homes):
    """Apart from those that a public base class has in the same form."""
    inherited = {line for base in kind.__mro__[1:] if id(base) in homes for line in _members(base)}
    return [name + line for line in _members(kind) if line not in inherited]


def _members(kind):
    lines = {f".{field}" for field in getattr(kind, "__dataclass_fields__", ()) if field[0] != "_"}
    for key in {key for base in filter(is_ours, kind.__mro__) for key in vars(base)}:
        if key in SPECIAL or not (key.startswith("_") or key == "extra_repr"):
            value = inspect.getattr_static(kind, key)
            value = getattr(value, "__func__", getattr(value, "__wrapped__", value))
            if not inspect.isfunction(value):
                lines.add(f".{key}")
            elif is_ours(value):
                lines.add(f".{key}{signature(value)}")
    if accepted := getattr(kind, "_AcceptedKeys", None):
        lines |= {f".tensor_keys.{f.name} = {f.default!r}" for f in dataclasses.fields(accepted)}
    return sorted(lines)


def signature(first=lambda: None, *later):
    """Without annotations. The keywords of `later` stand for the `**options` before them."""
    found = dict(inspect.signature(first).parameters)
    for function in later:
        found = {key: p for key, p in found.items() if p.kind is not p.VAR_KEYWORD}
        for key, p in inspect.signature(function).parameters.items():
            if p.kind >= p.KEYWORD_ONLY:
                found.setdefault(key, p)
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else Shown(p.default))
        for key, p in found.items()
        if key not in ("self", "cls") and not key.startswith("_")
    ]
    return str(inspect.Signature(parameters))


class Shown:
    """A default, in words that are the same in every process and version."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        if isinstance(self.value, enum.Enum):
            return self.value.name
        text = getattr(self.value, "__name__", None) or repr(self.value)
        return "..." if " at 0x" in text else text


def keys(config):
    """With their choices. Defaults are left out: they depend on the env, and a run saves them."""
    for key, field in sorted(config.model_fields.items()):
        if isinstance(field.default, pydantic.BaseModel):
            yield from (f"{key}.{inner}" for inner in keys(type(field.default)))
        else:
            yield " ".join([key, *map(str, choices(field.annotation))])


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return sorted(typing.get_args(annotation), key=str)
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def withdrawn(before, now, changelog):
    """What a program may use by the lines `before`, but not by those `now`, without notice."""
    lost = _usable(before) - _usable(now)
    return sorted(x for x in lost if f"`{re.split('[. (]', x)[-1]}`" not in changelog)


def _usable(lines):
    """Each name, keyword, key and flag, under every name that leads to it."""
    found, same = set(), []
    for line in lines:
        if alias := re.fullmatch(r"([\w.]+) (?:=|is a) (canter[\w.]+)", line):
            same.append(alias.groups())
            found.add(alias[1])
        elif line.startswith("$"):
            found.add(line.partition(" (default")[0])
        elif ": " in line.partition("(")[0]:
            name, key, *options = line.replace(":", "", 1).split()
            found |= {f"{name}.{key}", *(f"{name}.{key} {option}" for option in options)}
        else:
            name, arguments = re.match(r"((?:[\w.]|\(\.\.\.\))+)(.*)", line).groups()
            found |= {name, *(f"{name}({x}" for x in re.findall(r"(?:^\(|, )(\w+)", arguments))}
    for name, home in same:
        own = (x for x in found if x.startswith((f"{home}.", f"{home}(")))
        found |= {name + x.removeprefix(home) for x in own}
    return found


if __name__ == "__main__":
    lines, changelog = listing(), (FILE.parents[1] / "CHANGELOG.md").read_text("utf-8")
    if lost := withdrawn(FILE.read_text("utf-8").splitlines(), lines, changelog):
        sys.exit("\n".join(["Keep these, or name each in CHANGELOG.md with its upgrade:", *lost]))
    FILE.write_text("".join(f"{line}\n" for line in lines), "utf-8")

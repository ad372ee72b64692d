"""The API reference as Markdown: a page for each package, with every name in each `__all__`.

It reads the imported objects. A config's defaults, and the methods that a class has from a private
base, cannot be seen in its source alone.
"""

import ast
import enum
import functools
import importlib
import inspect
import json
import pkgutil
import re
import typing
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import pydantic

import canter
from canter.algorithms.base import DataSource

_WIDTH = 80  # a longer signature has a line for each parameter
_ONLY_RETURNED = {"Tree", "EnvSpecs", "GameSpecs"}  # classes whose constructors are not for users


def public_modules(package: ModuleType = canter) -> Iterator[ModuleType]:
    """Those with an `__all__`, and no part of whose path is private. Parents come first."""
    for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        if "._" not in found.name:
            module = importlib.import_module(found.name)
            if hasattr(module, "__all__"):
                yield module
            yield from public_modules(module)


def pages() -> dict[str, str]:
    """Each package's page, by its name. An object is described at its shortest path."""
    homes: dict[int, str] = {}
    for module in sorted(public_modules(), key=lambda module: module.__name__.count(".")):
        for name in sorted(module.__all__, key=lambda name: _is_alias(module, name)):
            homes.setdefault(id(getattr(module, name)), f"{module.__name__}.{name}")
    found: dict[str, list[str]] = {}
    for module in public_modules():
        found.setdefault(module.__name__.split(".")[1], []).extend(_module(module, homes))
    return {package: "\n\n".join(filter(None, parts)) for package, parts in found.items()}


def _is_alias(module: ModuleType, name: str) -> bool:
    return getattr(getattr(module, name), "__name__", name) != name


def _is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith("canter.")


def _link(path: str, text: str = "") -> str:
    return f"[`{text or path.rpartition('.')[2]}`]({path.split('.')[1]}.md#{path})"


def _module(module: ModuleType, homes: dict[int, str]) -> Iterator[str]:
    depth = min(module.__name__.count("."), 2)
    yield f"{'#' * depth} {module.__name__}"
    yield markdown(module.__doc__)
    heading, elsewhere = "#" * (depth + 1), []
    for name in sorted(module.__all__, key=str.lower):
        thing, path = getattr(module, name), f"{module.__name__}.{name}"
        if homes[id(thing)].rpartition(".")[0] != module.__name__:
            elsewhere.append(_link(homes[id(thing)], name))
            continue
        yield f"{heading} `{name}` {{#{path}}}"
        if homes[id(thing)] != path:
            yield f"Another name for {_link(homes[id(thing)])}."
        elif typing.get_origin(thing):
            yield f"Short for `{_type(thing)}`."
        elif not callable(thing):
            yield f"A `{type(thing).__module__}.{type(thing).__name__}`."
        elif not _is_ours(thing):
            yield f"This is `{thing.__name__}` from {thing.__module__.partition('.')[0]}."
        elif inspect.isclass(thing):
            yield from _class(name, thing, homes)
        else:
            yield _signature(name, thing)
            yield markdown(thing.__doc__)
    if elsewhere:
        yield f"These can be imported from here too: {', '.join(elsewhere)}."


def _class(name: str, kind: type, homes: dict[int, str]) -> Iterator[str]:
    if issubclass(kind, pydantic.BaseModel):
        yield markdown(kind.__doc__)
        yield "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *_keys(kind())])
        return
    if issubclass(kind, enum.Enum):
        yield markdown(kind.__doc__)
        yield f"Its members are {', '.join(f'`{member.name}`' for member in kind)}."
        return
    if issubclass(kind, DataSource):  # an algorithm only names one
        yield markdown(kind.__doc__)
        return
    if inspect.isfunction(init := kind.__init__) and name not in _ONLY_RETURNED:
        yield from (_signature(name, form) for form in typing.get_overloads(init) or [init])
    yield markdown(kind.__doc__)
    if config := vars(kind).get("Config"):
        path = homes.get(id(config))
        yield f"Its keys are those of {_link(path)}." if path else ""
    base = next((base for base in kind.__mro__[1:] if id(base) in homes), object)
    foreign = {member for owner in kind.__mro__ if not _is_ours(owner) for member in vars(owner)}
    members: dict[str, Any] = {}
    for owner in reversed(kind.__mro__):
        if _is_ours(owner) and owner not in base.__mro__:
            members |= {key: x for key, x in vars(owner).items() if not key.startswith("_")}
    lines = []
    for key, member in sorted(members.items()):
        if isinstance(member, property | functools.cached_property):
            call, text = key, member.__doc__
        elif inspect.isroutine(method := inspect.unwrap(getattr(kind, key))):
            call, text = f"{key}({', '.join(_parameters(method, typed=False))})", method.__doc__
        else:
            continue
        if text or not (key in foreign or hasattr(base, key)):
            indented = markdown(text).replace("\n", "\n    ")
            lines.append(f"- **`{call}`** {indented}")
    yield "\n\n".join(lines)  # without the gap, an item joins the second paragraph before it
    if base is not object:
        yield f"It also has the methods of {_link(homes[id(base)])}."


def _keys(group: pydantic.BaseModel, prefix: str = "") -> Iterator[str]:
    for key, value in group:
        if isinstance(value, pydantic.BaseModel):
            yield from _keys(value, f"{prefix}{key}.")
        else:
            meaning = _escaped(" ".join(type(group).model_fields[key].description.split()))
            yield f"| `{prefix}{key}` | `{json.dumps(value)}` | {meaning} |"


def _signature(name: str, function: Any) -> str:
    parameters = _parameters(function, typed=True)
    result = inspect.signature(function).return_annotation
    end = "" if result in (None, inspect.Signature.empty) else f" -> {_type(result)}"
    text = f"{name}({', '.join(parameters)}){end}"
    if len(text) > _WIDTH:
        text = "\n".join([f"{name}(", *(f"    {x}," for x in parameters), f"){end}"])
    return f"```python\n{text}\n```"


def _parameters(function: Any, typed: bool) -> list[str]:
    words, starred = [], False
    for x in inspect.signature(function).parameters.values():
        if x.kind is x.KEYWORD_ONLY and not starred:
            words.append("*")
        starred = x.kind in (x.KEYWORD_ONLY, x.VAR_POSITIONAL)
        word = {x.VAR_POSITIONAL: "*", x.VAR_KEYWORD: "**"}.get(x.kind, "") + x.name
        if typed and x.annotation is not x.empty:
            word += f": {_type(x.annotation)}"
        if x.default is not x.empty:
            word += (" = " if ":" in word else "=") + _value(x.default)
        if x.name != "self":
            words.append(word)
    return words


def _type(annotation: Any) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(?!torch\.\w+\b(?!\.))(\w+\.)+(?=\w)", "", text)  # keeps torch.device


def _value(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    text = repr(value)
    try:
        ast.parse(text)
    except SyntaxError:  # such as <class 'Tanh'>
        return getattr(value, "__name__", "...")
    return text


def markdown(docstring: str | None) -> str:
    return "\n\n".join(map(_paragraph, inspect.cleandoc(docstring or "").split("\n\n")))


def _paragraph(text: str) -> str:
    if text.startswith(">>>"):
        return f"```pycon\n{text}\n```"
    if text.startswith("    ") or re.match(r"\S+ = ", text):  # a diagram or an equation
        return f"```text\n{text}\n```"
    if text.startswith(("Args:", "Attributes:")):
        arguments = re.sub(r"\n {8}", " ", _escaped(text.partition("\n")[2]))
        return re.sub(r"^ +([^:]+):", r"- `\1`:", arguments, flags=re.MULTILINE)
    return _escaped(text)


def _escaped(text: str) -> str:
    """Outside backticks, < and * mean themselves."""
    plain = {"<": "&lt;", "*": "&ast;"}
    return re.sub(r"`[^`]*`|[<*]", lambda found: plain.get(found[0], found[0]), text)

"""References to the user's own code: `file.py:Name` or `package.module:Name`."""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from canter._errors import UsageError, nearest

UNNAMED = "<passed from Python>"  # what a run stores for an object that has no reference
_FORM = re.compile(r"(.+\.py|[^\W\d]\w*(\.\w+)*):[^\W\d]\w*")


class Reference(str):
    """A checked reference, with an absolute path. Making one imports nothing."""

    def __new__(cls, text: str) -> "Reference":
        if not _FORM.fullmatch(text):
            raise UsageError("name the code as file.py:Name or package.module:Name")
        place, _, name = text.rpartition(":")
        if place.endswith(".py"):
            place = str(Path(place).expanduser().resolve())
        return super().__new__(cls, f"{place}:{name}")


def load(code: str | Callable[..., object]) -> Callable[..., Any]:
    """The class or function that a reference names. One that is given itself is passed on."""
    if not isinstance(code, str):
        return code
    if code.endswith(".py"):
        raise UsageError(f"name the class too, as in {code}:Name")
    place, _, name = Reference(code).rpartition(":")
    module = _file(place) if place.endswith(".py") else _module(place)
    found = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in found:
        if name in vars(module):
            kind = type(vars(module)[name]).__name__
            raise UsageError(f'"{name}" in {place} is a {kind}: name a class or a function')
        raise UsageError(f'{place} defines no "{name}"{nearest(name, found)}')
    return found[name]


def reference_of(code: object) -> str | None:
    """A reference that `load` follows to `code`, or None if only Python can pass it."""
    if isinstance(code, str):
        return str.__str__(code)
    name = getattr(code, "__qualname__", "")
    module = sys.modules.get(getattr(code, "__module__", None) or "")
    file = getattr(module, "__file__", None)
    # Importing the main script again would run it again.
    if module is None or file is None or module.__name__ in ("__main__", "__mp_main__"):
        return None
    if vars(module).get(name) is not code:
        return None
    return f"{module.__name__ if module.__package__ else Path(file).resolve()}:{name}"


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f'there is no module "{name}"; name a file as file.py:Name') from None
        raise


def _file(file: str) -> ModuleType:
    if not Path(file).is_file():
        raise UsageError(f"there is no file {file}")
    key = f"_canter_code_{hashlib.sha256(file.encode() + Path(file).read_bytes()).hexdigest()[:16]}"
    if key not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(key, file)
        if (folder := str(Path(file).parent)) not in sys.path:
            sys.path.append(folder)  # so that it can import its neighbours
        sys.modules[key] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[key])
        except BaseException:
            del sys.modules[key]
            raise
    return sys.modules[key]

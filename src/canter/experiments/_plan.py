"""What a study is to run: its file, and the cells of its grid."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from canter._config.base import Seeds, merged, plain
from canter._config.text import read_settings
from canter._config.user_code import UNNAMED, Reference, reference_of
from canter._config.writing import as_yaml
from canter._errors import UsageError, nearest
from canter._runs.run_folder import STUDY
from canter._storage.atomic import atomic_write
from canter._trees import Options
from canter.algorithms._registry import ALGORITHMS

VERSION = 1
MAX_TRIALS = 100_000
SEEDS = (0, 1, 2, 3, 4)


@dataclasses.dataclass(frozen=True)
class Cell:
    """One algorithm on one env, at one point of the grid."""

    algorithm: Any
    env: Any
    point: Options  # by dotted keys

    @property
    def label(self) -> str:
        """What it shares with the same setting on other envs."""
        own = (f"{k}={text_of(x)}" for k, x in self.point.items() if not k.startswith("env_kwargs"))
        return " ".join([short(self.algorithm), *own])

    @property
    def name(self) -> str:
        """Of its folder. Where that cannot hold all that tells cells apart, it ends in a hash."""
        values = (f"{key}={text_of(value)}" for key, value in self.point.items())
        whole = "-".join([short(self.algorithm), short(self.env).replace("/", "-"), *values])
        safe = re.sub(r"[^\w.,=+-]+", "_", whole, flags=re.ASCII)[:120]
        is_cased = any(text_of(value) != text_of(value).lower() for value in self.point.values())
        if safe == whole and not is_cased:
            return safe
        return f"{safe}-{hashlib.sha256(whole.encode()).hexdigest()[:6]}"


@dataclasses.dataclass
class Plan:
    """Empty fields were not given."""

    algorithms: list[Any] = dataclasses.field(default_factory=list)
    envs: list[Any] = dataclasses.field(default_factory=list)
    seeds: list[int] = dataclasses.field(default_factory=list)
    settings: Options = dataclasses.field(default_factory=dict)
    grid: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    search: dict[str, str] = dataclasses.field(default_factory=dict)
    trials: int = 0

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Plan":
        """From a file's values or a call's arguments, which are checked."""
        keys = [field.name for field in dataclasses.fields(cls)]
        for key in given.keys() - keys:
            hint = nearest(key, keys, "the keys of a run go under settings")
            raise UsageError(f'a study has no key "{key}"{hint}')
        for key in ("settings", "grid", "search"):
            if not isinstance(given.get(key) or {}, Mapping):
                raise UsageError(f"{key} must have keys with their values")
        trials, seeds = given.get("trials") or 0, given.get("seeds")
        if type(trials) is not int or not 0 <= trials <= MAX_TRIALS:
            raise UsageError(f"trials must be from 1 to {MAX_TRIALS:,}, not {trials!r:.40}")
        return cls(
            _distinct(map(_absolute, _listed(given.get("algorithms")))),
            _distinct(map(_absolute, _listed(given.get("envs")))),
            [] if seeds is None else list(Seeds(seeds=seeds).seeds),
            {k: _anchored(k, x) for k, x in (given.get("settings") or {}).items()},
            {
                k: _distinct(_anchored(k, own) for own in _values(k, x))
                for k, x in dotted(given.get("grid") or {}).items()
            },
            {key: str(x) for key, x in dotted(given.get("search") or {}).items()},
            trials,
        )

    @classmethod
    def read(cls, file: Path) -> "Plan":
        values = read_settings(file).values
        if (version := values.pop("version", VERSION)) != VERSION:
            raise UsageError(f"{file} has format version {version!r:.20}: upgrade canter")
        return cls.of(values)

    def write(self, folder: Path) -> None:
        with atomic_write(folder / STUDY) as file:
            file.write(as_yaml({"version": VERSION, **self.saved()}).encode())

    def saved(self) -> Options:
        """As its file has it."""
        values: Options = {
            "algorithms": [*map(_saved, self.algorithms)],
            "envs": [*map(_saved, self.envs)],
            "seeds": self.seeds,
            "settings": {k: plain(x, not k.endswith("kwargs")) for k, x in self.settings.items()},
            "grid": {key: [*map(_saved_value, values)] for key, values in self.grid.items()},
        }
        return values | ({"search": self.search, "trials": self.trials} if self.trials else {})

    def over(self, under: "Plan") -> "Plan":
        """A command's words over its file's."""
        own = {key: value for key, value in vars(self).items() if value}
        joined: dict[str, Any] = {
            k: merged(vars(under)[k], vars(self)[k]) for k in ("settings", "grid", "search")
        }
        return Plan(**vars(under) | own | joined)

    def added_to(self, old: "Plan") -> "Plan":
        """The study `old`, with these algorithms, envs, seeds, values and trials too."""
        now, was = self.saved(), old.saved()
        if self.settings and dotted(now["settings"]) != dotted(was["settings"]):
            said = " ".join(f"{k}={text_of(x)}" for k, x in dotted(was["settings"]).items())
            raise _fixed(f"its settings are {said or 'the defaults'}")
        if self.grid.keys() - old.grid.keys():
            raise _fixed(f"its grid has {', '.join(old.grid) or 'no keys'}")
        if (self.search and self.search != old.search) or (self.trials and not old.trials):
            raise _fixed("it has another search" if old.trials else "it is no search")
        return Plan(
            _distinct([*old.algorithms, *self.algorithms]),
            _distinct([*old.envs, *self.envs]),
            _distinct([*old.seeds, *self.seeds]),
            self.settings or old.settings,
            {key: _distinct([*own, *self.grid.get(key, ())]) for key, own in old.grid.items()},
            old.search,
            max(self.trials, old.trials),
        )

    def cells(self) -> list[Cell]:
        if not (self.algorithms and self.envs):
            raise UsageError("a study needs an algorithm and an env, as in `sweep ppo CartPole-v1`")
        if self.search and not self.trials:
            raise UsageError("a search needs a number of trials, as in --trials 50")
        places = [dotted(self.settings), self.grid, self.search]
        for key, count in Counter(key for place in places for key in place).items():
            if count > 1 or key in ("seed", "seeds"):
                raise UsageError(
                    f"{key} is given twice" if count > 1 else "give seeds as seeds=0..9"
                )
        count = math.prod(map(len, (self.algorithms, self.envs, *self.grid.values())))
        if (count := count * (len(self.seeds) + self.trials)) > MAX_TRIALS:
            raise UsageError(f"this study has {count:,} trials, and the limit is {MAX_TRIALS:,}")
        points = itertools.product(self.envs, self.algorithms, *self.grid.values())
        cells = [Cell(a, e, dict(zip(self.grid, x, strict=True))) for e, a, *x in points]
        for name, count in Counter(cell.name.lower() for cell in cells).items():
            if count > 1:
                raise UsageError(f"two algorithms or envs would share the name {name}: rename one")
        return cells


def _fixed(how: str) -> UsageError:
    return UsageError(f"that folder has a study which can only be added to, and {how}")


def dotted(settings: Mapping[str, Any], prefix: str = "") -> Options:
    found: Options = {}
    for key, value in settings.items():
        is_group = isinstance(value, Mapping) and value
        found |= dotted(value, f"{prefix}{key}.") if is_group else {f"{prefix}{key}": value}
    return found


def nested(point: Mapping[str, object]) -> Options:
    found: Options = {}
    for key, value in point.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        found = merged(found, value)  # type: ignore[arg-type]
    return found


def text_of(value: object) -> str:
    value = _saved_value(value)
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )


def short(code: object) -> str:
    """The name of an algorithm or an env, without its file."""
    return _saved(code).removeprefix(f"{UNNAMED} ").rpartition(":")[2]


def _saved(code: object) -> str:
    names = (name for name, kind in ALGORITHMS.items() if kind is code)
    name = getattr(getattr(code, "func", code), "__name__", type(code).__name__)
    return next(names, None) or reference_of(code) or f"{UNNAMED} {name}"


def _saved_value(value: object) -> object:
    return _saved(value) if callable(value) else plain(value)


def _absolute(name: object) -> object:
    if not (isinstance(name, str) or callable(name)):
        raise UsageError(f"an algorithm or an env is a name or a class, not {name!r:.60}")
    return str(Reference(name)) if isinstance(name, str) and ".py:" in name else name


def _anchored(key: str, value: object) -> object:
    """With absolute paths, so that the study can go on from any working folder."""
    if key.partition(".")[0].endswith("kwargs"):
        return value
    if isinstance(value, list):
        return [_anchored(key, own) for own in value]
    if isinstance(value, dict):
        return {name: _anchored(key, own) for name, own in value.items()}
    if key == "init_from" and isinstance(value, str | Path):
        return str(Path(value).expanduser().absolute())
    return _absolute(value) if isinstance(value, str) else value


def _listed(names: object) -> list[object]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    return [] if names is None else list(names) if isinstance(names, list | tuple) else [names]


def _values(key: str, values: object) -> Sequence[object]:
    if not isinstance(values, list | tuple | range) or not 0 < len(values) <= MAX_TRIALS:
        raise UsageError(f"the grid's {key} must be a list of values, such as [1, 2]")
    return values


def _distinct(values: Iterable[Any]) -> list[Any]:
    """An object takes the place of the name that a file has for it."""
    found: dict[str, Any] = {}
    for value in values:
        before = found.get(name := text_of(value), value)
        if callable(before) and callable(value) and before is not value:
            raise UsageError(f"two objects are called {short(value)}: give each its own __name__")
        found[name] = value
    return list(found.values())

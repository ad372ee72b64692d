"""A run's folder: its config and its policies, its one writer, and what opening it may import."""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import yaml

from canter import _ranks
from canter._errors import UsageError, nearest
from canter._storage.atomic import atomic_write
from canter._storage.tree import save_tree
from canter.trainers._checkpoints import Checkpoints
from canter.trainers._code import UNNAMED, Reference
from canter.trainers._settings import Settings, as_yaml, read_settings, settings_in
from canter.trainers.config import Group, RunConfig, Seeds, merged

if TYPE_CHECKING:
    from canter.trainers.recipe import Recipe

Env = str | Callable[..., Any]

CONFIG_VERSION = 1
# What a resumed run may change.
CHANGEABLE = (
    *("total_frames", "eval_every", "checkpoint_every", "keep_checkpoints", "log_every"),
    *("loggers", "device", "num_threads", "ray"),
)
_POLICY = "canter.policy"


def refuse_if_taken(folder: Path) -> None:
    if not folder.exists():
        return
    # A run that was killed before it had a config has left nothing of value.
    if not folder.is_dir() or any(
        not re.fullmatch(r"\.lock|\.config\.yaml\.\w+\.tmp", file.name) for file in folder.iterdir()
    ):
        hint = ", or go on with `canter resume`" if runs_in(folder) else ""
        raise UsageError(
            f"{folder} already exists, and a run is never overwritten: choose another{hint}"
        )


def runs_in(folder: Path) -> list[Path]:
    """The run that `folder` is, or those of its seeds."""
    if (folder / "config.yaml").exists():
        return [folder]
    found = (file.parent for file in folder.glob("seed-*/config.yaml"))
    return sorted(found, key=lambda run: (len(run.name), run.name))


def fresh_folder(algorithm: str, env: str) -> Path:
    """An unused name under runs/."""
    name = re.sub(r"[^\w.-]+", "_", env.rpartition(":")[2])[:60]
    stem = f"{algorithm}-{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (Path("runs", stem + (f"-{n}" if n > 1 else "")) for n in itertools.count(1))
    return next(folder for folder in names if not folder.exists())


class RunFolder:
    def __init__(self, folder: Path) -> None:
        self.name, self.path = folder, folder.absolute()  # an env may change the working folder
        self.checkpoints = Checkpoints(self.path)

    @classmethod
    def create(cls, folder: Path, settings: Mapping[str, Any]) -> "RunFolder":
        data, run = _config_text(settings), cls(folder)
        refuse_if_taken(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with run.locked():
            refuse_if_taken(folder)  # another may have started at the same moment
            with atomic_write(run.path / "config.yaml") as file:
                file.write(data)
        return run

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock when its process dies, so none is ever stale."""
        if _ranks.rank():  # rank 0 holds it for all
            yield
            return
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"{self.name} is being written by another process") from None
        try:
            yield
        finally:
            lock.release()

    def write_config(self, settings: Mapping[str, Any]) -> None:
        data = _config_text(settings)
        with atomic_write(self.path / "config.yaml") as file:
            file.write(data)

    def save_policy(self, weights: Mapping[str, Any], name: str) -> None:
        save_tree(weights, self.path / f"{name}.safetensors", _POLICY)

    def go_back(self, frames: int) -> None:
        """Remove the checkpoints after `frames`, and the drafts that a kill left."""
        self.checkpoints.go_back(frames)
        for kind in ("yaml", "csv", "safetensors"):
            for draft in self.path.glob(f".*.{kind}.*.tmp"):
                draft.unlink()


def _config_text(settings: Mapping[str, Any]) -> bytes:
    try:
        data = as_yaml({"version": CONFIG_VERSION, **settings}).encode()
        settings_in(data, "config.yaml")
    except (yaml.YAMLError, UsageError) as error:
        cause = error if isinstance(error, UsageError) else f"{error.args[-1]!r:.60} is none"
        raise UsageError(
            f"settings must be small, plain values to be saved with a run ({cause}); "
            "in place of such env_kwargs, pass a function that makes the env"
        ) from None
    return data


def read_config(folder: Path) -> Settings:
    """A run's settings, with its algorithm and env."""
    file = folder / "config.yaml"
    if not file.is_file():
        if runs := runs_in(folder):
            raise UsageError(
                f"{folder} holds several runs: choose one of its seeds, such as {runs[0]}"
            )
        raise UsageError(f"{folder} is no run folder: it has no config.yaml")
    saved = read_settings(file)
    if not {"version", "algorithm", "env"} <= saved.values.keys():
        raise UsageError(f"{file} is no run's config: it must have version, algorithm and env")
    _check_version(saved)
    return saved


def _check_version(saved: Settings) -> None:
    if (version := saved.values.pop("version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise UsageError(f"{saved.name} has format version {version!r:.20}: upgrade canter")


def open_config(
    folder: Path,
    *,
    trust_code: bool,
    env: Env | None = None,
    unused: Collection[str] = (),
    **objects: Any,
) -> tuple[type["Recipe"], Env, Any]:
    """A run's recipe, env and config. Nothing is imported, and untrusted code is refused.

    `env` and `objects` replace the code that the run names. The keys in `unused`, which the
    caller will not follow, get their defaults.
    """
    folder = folder.expanduser()
    saved = read_config(folder)
    recipe = _recipe(saved.values.pop("algorithm"))
    objects = {key: value for key, value in objects.items() if value is not None}
    if unknown := objects.keys() - (keys := recipe._config_class.model_fields):
        raise TypeError(f'unknown keyword "{min(unknown)}"{nearest(min(unknown), keys)}')
    saved.values = {key: value for key, value in saved.values.items() if key not in unused}
    return recipe, *_applied(folder, saved, recipe, env, objects, trust_code)


def open_file(
    file: Path,
    recipe: "type[Recipe] | None",
    env: Env | None,
    settings: Mapping[str, Any],
    trust_code: bool,
) -> tuple[type["Recipe"], Env, Any, tuple[int, ...]]:
    """The recipe, env, config and seeds from a config file, and from `settings` over it.

    A file of the user's own is trusted, like their command line. One that a run saved is not.
    """
    saved = read_settings(file := file.expanduser())
    is_saved = "version" in saved.values or file.with_name("metrics.csv").exists()
    _check_version(saved)
    named = saved.values.pop("algorithm", None)
    if recipe is None and named is None:
        raise UsageError(f"{file} names no algorithm, so give one, as in `canter train ppo`")
    recipe = recipe or _recipe(named)
    if named not in (None, recipe._algorithm):
        line = saved.lines["algorithm",]
        raise UsageError(f"{file}, line {line}: the algorithm is {named}, not {recipe._algorithm}")
    if env is None and "env" not in saved.values:
        raise UsageError(f"{file} names no env, so give one after the algorithm")
    seeds: tuple[int, ...] = ()
    if "seeds" in saved.values:
        seeds = saved.only("seeds").config(Seeds, {}).seeds
        del saved.values["seeds"]
    return recipe, *_applied(file, saved, recipe, env, settings, trust_code or not is_saved), seeds


def _recipe(name: Any) -> type["Recipe"]:
    from canter.trainers._registry import recipe_named  # the recipes import this module

    return recipe_named(str(name))


def _applied(
    source: Path,
    saved: Settings,
    recipe: type["Recipe"],
    env: Env | None,
    given: Mapping[str, Any],
    trusted: bool,
) -> tuple[Env, RunConfig]:
    named = saved.values.pop("env", None)
    lost = ["env"] if env is None and not isinstance(named, str) else []
    lost += [
        path[0]
        for path, x in _values(merged(saved.values, given))
        if isinstance(x, str) and x == UNNAMED
    ]
    if lost:
        raise UsageError(
            f"the {lost[0]} of {source} was passed from Python: pass it again, as {lost[0]}=..."
        )
    config = saved.config(recipe._config_class, given)
    if not trusted:
        own = {path for path, _ in _values(given)}
        theirs = [(path, x) for path, x in _values(config) if not _within(path, own)]
        _refuse_code(source, named if env is None else "", theirs)
    return named if env is None else env, config


def _within(path: tuple[str, ...], paths: Collection[tuple[str, ...]]) -> bool:
    return any(path[:length] in paths for length in range(1, len(path) + 1))


def may_name_code(saved: Any) -> bool:
    """Whether a saved setting holds a reference, or stands for an object from Python."""
    return any(isinstance(x, str) and (":" in x or x == UNNAMED) for _, x in _values(saved))


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The keys that both have, with unlike values that name no code."""
    for key in a.keys() & b.keys():
        if isinstance(a[key], Mapping) and isinstance(b[key], Mapping):
            yield from ((f"{key}.{k}", x, y) for k, x, y in differences(a[key], b[key]))
        elif str(a[key]) != str(b[key]) and not may_name_code([a[key], b[key]]):
            yield key, a[key], b[key]


def _refuse_code(folder: Path, env: str, values: list[tuple[tuple[str, ...], Any]]) -> None:
    references = [env, *(value for _, value in values if isinstance(value, Reference))]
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
        what = "".join(c if c.isprintable() else "?" for c in ", and ".join(steps))
        raise UsageError(
            f"opening {folder} would {what}; "
            "if you trust that code, pass --trust-code (in Python, trust_code=True)"
        )


def _values(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each single value of some settings, with the keys above it."""
    if isinstance(node, Group | Mapping):
        for key, value in dict(node).items():
            yield from _values(value, (*path, str(key)))
    elif isinstance(node, list | tuple):
        for value in node:
            yield from _values(value, path)
    else:
        yield path, node

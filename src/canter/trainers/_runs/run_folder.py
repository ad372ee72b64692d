"""A run's folder: its config and its policies, its one writer, and what opening it may import."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import yaml

from canter import _ranks
from canter._errors import UsageError, nearest
from canter._storage.atomic import atomic_write
from canter._storage.tree import load_tree, save_tree
from canter.trainers._config.base import RunConfig, Seeds, merged
from canter.trainers._config.text import Settings, as_yaml, read_settings, settings_in
from canter.trainers._config.user_code import UNNAMED, load
from canter.trainers._runs.checkpoints import Checkpoints
from canter.trainers._runs.trust import TRUST, printable, refuse_code, single_values

if TYPE_CHECKING:
    from canter.trainers._loops.recipe import Recipe

Env = str | Callable[..., Any]

CONFIG_VERSION = 1
# What a resumed run may change.
CHANGEABLE = (
    *("micro_batch_size", "gradient_checkpointing"),  # GRPO's, for a run that ran out of memory
    *("total_frames", "eval_every", "checkpoint_every", "keep_checkpoints", "log_every"),
    *("loggers", "device", "num_threads", "ray", "lr", "schedule", "timeout"),
)
CUSTOM = ("trainer", "trainer_kwargs", "hooks")  # how Python changed the algorithm, if it did
_POLICY = "canter.policy"
# What is written into, where the other files are replaced by a rename, which follows no link.
_ENTERED = (".lock", "metrics.csv", "checkpoints", "tensorboard", "wandb", "policy", "best")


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


@contextlib.contextmanager
def fresh_folder(algorithm: str, env: str) -> Iterator[Path]:
    """A new folder under runs/, which no other process gets. If it stays empty, it is removed."""
    name = re.sub(r"[^\w.-]+", "_", env.rpartition(":")[2])[:60]
    stem = f"{algorithm}-{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    is_first = not Path("runs").exists()
    for n in itertools.count(1):
        folder = Path("runs", stem + (f"-{n}" if n > 1 else ""))
        folder.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    path = folder.absolute()
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            remove_if_empty(path)
            if is_first:
                path.parent.rmdir()


def remove_if_empty(folder: Path) -> None:
    if {file.name for file in folder.iterdir()} <= {".lock"}:
        (folder / ".lock").unlink(missing_ok=True)
        folder.rmdir()


def refuse_links(paths: Iterable[Path]) -> None:
    for path in filter(Path.is_symlink, paths):
        what = printable(f"{path} is a link, so the run would write to {os.readlink(path)}")
        raise UsageError(f"{what}; if you trust it, {TRUST}")


def resume_command(folder: Path) -> str:
    """The command that goes on with a run, or with a folder of seeds."""
    command = f"canter resume {shlex.quote(str(folder))}"
    try:
        for run in runs_in(folder):
            refuse_links(RunFolder(run).entered())
            open_config(run, trust_code=False, to_train=True)
    except UsageError:
        return f"{command} --trust-code"
    return command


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

    def entered(self) -> Iterator[Path]:
        """The paths that a run may write through. Weights & Biases makes links of its own."""
        for top in (self.name / name for name in _ENTERED):
            yield top
            if top.name == "wandb":
                inside = Path(os.path.realpath(top))
                yield from (
                    x for x in top.glob("*") if inside not in Path(os.path.realpath(x)).parents
                )
            else:
                for parent, folders, files in os.walk(top):
                    yield from (Path(parent, name) for name in folders + files)

    def is_blank(self) -> bool:
        """Whether the run has neither a row of metrics nor a checkpoint."""
        file = self.path / "metrics.csv"
        has_rows = file.exists() and file.read_bytes().count(b"\n") > 1
        return not has_rows and not any(self.checkpoints.frames())

    def discard(self) -> None:
        """Remove what a run writes before its first batch, so that another can start here."""
        for name in ("checkpoints", "tensorboard", "wandb"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        for name in ("metrics.csv", "config.yaml"):
            (self.path / name).unlink(missing_ok=True)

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


def read_policy(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise UsageError(f"{file.parent} has no {file.name}")
    return load_tree(file, _POLICY)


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
    to_train: bool = False,
    **objects: Any,
) -> tuple[type["Recipe"], Env, Any]:
    """A run's recipe, env and config. Nothing is imported, and untrusted code is refused.

    `env` and `objects` replace the code that the run names. The keys in `unused`, which the
    caller will not follow, get their defaults. A subclass of the recipe is needed only `to_train`,
    or if it has settings of its own.
    """
    folder = folder.expanduser()
    saved = read_config(folder)
    objects = {key: value for key, value in objects.items() if value is not None}
    recipe = _class_of(folder, saved.values, objects.pop("trainer", None), to_train, trust_code)
    unused = {*unused, "algorithm", *CUSTOM}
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
    if is_saved:
        saved.values = {key: value for key, value in saved.values.items() if key not in CUSTOM}
    named = saved.values.pop("algorithm", None)
    if recipe is None and named is None:
        raise UsageError(f"{file} names no algorithm, so give one, as in `canter train ppo`")
    recipe = recipe or _recipe(named)
    if named not in (None, recipe._algorithm):
        line = saved.lines["algorithm",]
        raise UsageError(f"{file}, line {line}: the algorithm is {named}, not {recipe._algorithm}")
    was_passed = is_saved and saved.values.get("env", "") is None
    if env is None and not isinstance(saved.values.get("env"), str) and not was_passed:
        raise UsageError(f"{file} names no env, so give one after the algorithm")
    seeds: tuple[int, ...] = ()
    if "seeds" in saved.values:
        seeds = saved.only("seeds").config(Seeds, {}).seeds
        del saved.values["seeds"]
    return recipe, *_applied(file, saved, recipe, env, settings, trust_code or not is_saved), seeds


def refuse_to_repeat(file: Path) -> None:
    """The command line cannot repeat a run whose algorithm Python had changed."""
    saved = read_settings(file := file.expanduser()).values
    if "version" in saved and (keys := [key for key in ("trainer", "hooks") if saved.get(key)]):
        raise UsageError(
            f"{file} names the {keys[0]} that its run had, which only Python can give: pass the "
            f'file to a trainer there, or delete "{keys[0]}" from a copy to train without'
        )


def _class_of(
    folder: Path, saved: Mapping[str, Any], given: Any, to_train: bool, trusted: bool
) -> type["Recipe"]:
    """The recipe that a run names, or the user's subclass of it."""
    named, algorithm = saved.get("trainer"), saved["algorithm"]
    if given is None and named is None:
        return _recipe(algorithm)
    if given is None and not to_train:
        with contextlib.suppress(UsageError):
            keys = {"algorithm", "env", *CUSTOM, *_recipe(algorithm)._config_class.model_fields}
            if saved.keys() <= keys:
                return _recipe(algorithm)
    if given is None:
        name = printable(str(named).rpartition(":")[2])
        again = f"in Python, pass that class again, as trainer={name}"
        if ":" not in str(named):
            raise UsageError(f"{folder} was trained by the subclass {name}: {again}")
        if not trusted:
            raise UsageError(
                f"{folder} was trained by the subclass {printable(named)}: {again}; or if you "
                f"trust that code, {TRUST}"
            )
    kind: Any = load(given or str(named))
    if not isinstance(kind, type) or getattr(kind, "_algorithm", None) != algorithm:
        raise UsageError(f"trainer must be the class of a {algorithm} trainer, not {kind!r:.60}")
    return kind


def _recipe(name: Any) -> type["Recipe"]:
    from canter.trainers._recipes.registry import recipe_named  # the recipes import this module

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
        for path, x in single_values(merged(saved.values, given))
        if isinstance(x, str) and x == UNNAMED
    ]
    if lost:
        raise UsageError(
            f"the {lost[0]} of {source} was passed from Python: pass it again, as {lost[0]}=..."
        )
    config = saved.config(recipe._config_class, given)
    if not trusted:
        own = {path for path, _ in single_values(given)}
        theirs = [(path, x) for path, x in single_values(config) if not _within(path, own)]
        refuse_code(source, named if env is None else "", theirs)
    return named if env is None else env, config


def _within(path: tuple[str, ...], paths: Collection[tuple[str, ...]]) -> bool:
    return any(path[:length] in paths for length in range(1, len(path) + 1))

"""A run's folder: its config and its policies, and its one writer."""

import contextlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import yaml

from canter import _ranks
from canter._config.text import Settings, read_settings, settings_in
from canter._config.writing import as_yaml
from canter._errors import UsageError
from canter._runs.checkpoints import Checkpoints
from canter._runs.migration import migrate_settings
from canter._runs.trust import TRUST, printable
from canter._storage.atomic import atomic_write
from canter._storage.tree import load_tree
from canter._trees import GivenOptions
from canter.algorithms.base import POLICY_FORMAT

CONFIG_VERSION = 2
STUDY = "study.yaml"
# What a resumed run may change.
CHANGEABLE = (
    *("micro_batch_size", "gradient_checkpointing"),  # GRPO's, for a run that ran out of memory
    *("total_frames", "eval_every", "checkpoint_every", "keep_checkpoints", "log_every"),
    *("loggers", "device", "num_threads", "ray", "lr", "schedule", "timeout"),
)
CUSTOM = ("trainer", "trainer_kwargs", "hooks")  # how Python changed the algorithm, if it did
# What is written into, where the other files are replaced by a rename, which follows no link.
_ENTERED = (".lock", "metrics.csv", "checkpoints", "tensorboard", "wandb", "policy", "best")


def refuse_if_taken(folder: Path) -> None:
    if not folder.exists():
        return
    # A run that was killed before it had a config has left nothing of value.
    if not folder.is_dir() or any(
        not re.fullmatch(r"\.lock|\.(config|study)\.yaml\.\w+\.tmp", file.name)
        for file in folder.iterdir()
    ):
        hint = (
            ", or go on with `canter resume`"
            if runs_in(folder) or (folder / STUDY).exists()
            else ""
        )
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


class RunFolder:
    def __init__(self, folder: Path) -> None:
        self.name, self.path = folder, folder.absolute()  # an env may change the working folder
        self.checkpoints = Checkpoints(self.path)

    @classmethod
    def create(cls, folder: Path, settings: GivenOptions) -> "RunFolder":
        data, run = config_text(settings), cls(folder)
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
        for name in ("metrics.csv", "failure.json", "config.yaml"):
            (self.path / name).unlink(missing_ok=True)

    def write_config(self, settings: GivenOptions) -> None:
        data = config_text(settings)
        with atomic_write(self.path / "config.yaml") as file:
            file.write(data)

    def go_back(self, frames: int) -> None:
        """Remove the checkpoints after `frames`, and the drafts that a kill left."""
        self.checkpoints.go_back(frames)
        for kind in ("yaml", "csv", "json", "safetensors"):
            for draft in self.path.glob(f".*.{kind}.*.tmp"):
                draft.unlink()


def read_policy(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise UsageError(f"{file.parent} has no {file.name}")
    return load_tree(file, POLICY_FORMAT)


def config_text(settings: GivenOptions) -> bytes:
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
    upgrade(saved)
    return saved


def upgrade(saved: Settings) -> None:
    """Take the format's version out, and bring the settings of an older one up to date."""
    if (version := saved.values.pop("version", CONFIG_VERSION)) == 1:
        migrate_settings(saved.values)
    elif version != CONFIG_VERSION:
        raise UsageError(f"{saved.name} has format version {version!r:.20}: upgrade canter")

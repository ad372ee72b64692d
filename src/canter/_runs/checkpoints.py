"""A run's checkpoints: a folder for each, named by its frames and published by one rename.

The empty folder for 0 frames stands for the start, which the config alone gives. Under torchrun,
rank 0 makes and removes them, and each other rank adds a folder with its own state.
"""

import contextlib
import hashlib
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import tensordict
import torch

import canter
from canter import _ranks
from canter._capture.tracing import processor
from canter._errors import UsageError
from canter._storage.archive import DamagedArchiveError
from canter._storage.atomic import sync_folder
from canter._storage.tree import load_tree, save_tree
from canter.algorithms._configs import RunConfig
from canter.data import ReplayBuffer

_KIND, _STATE = "canter.checkpoint", "state.safetensors"


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def frames(self) -> list[int]:
        """Of each checkpoint, oldest first."""
        return sorted(int(path.name) for path in self.folder.glob("[0-9]" * 14))

    def _path(self, frames: int) -> Path:
        return self.folder / f"{frames:014}"

    def go_back(self, frames: int) -> None:
        """Remove those after `frames`, and what a killed writer left."""
        for draft in self.folder.glob(".*.tmp"):
            shutil.rmtree(draft, ignore_errors=True)
        for later in self.frames():
            if later > frames:
                self._remove(later)
        if not frames:
            self._path(0).mkdir(parents=True, exist_ok=True)

    def save(
        self, frames: int, state: object, buffers: Mapping[str, ReplayBuffer], keep: int
    ) -> None:
        draft = self.folder / f".{frames}.tmp"
        try:
            with _ranks.together():
                (own := _own(draft)).mkdir(parents=True, exist_ok=True)
                for name, buffer in buffers.items():
                    buffer.dumps(own / name)
                save_tree(state, own / _STATE, _KIND)
            with _ranks.together():
                if not _ranks.rank():
                    self._publish(draft, frames, keep)
        finally:
            if not _ranks.rank():
                shutil.rmtree(draft, ignore_errors=True)

    def _publish(self, draft: Path, frames: int, keep: int) -> None:
        if _ranks.count() > 1:
            sync_folder(draft)
        os.rename(draft, self._path(frames))
        sync_folder(self.folder)
        for old in self.frames()[:-keep]:
            self._remove(old)

    def drop_start(self) -> None:
        """Keep `resume` from training over a run that has no other checkpoint."""
        if 0 in self.frames() and not _ranks.rank():
            self._remove(0)

    def _remove(self, frames: int) -> None:
        """Renamed first, so that a kill leaves none in part."""
        draft = self._path(frames).rename(self.folder / f".{frames}.tmp")
        shutil.rmtree(draft, ignore_errors=True)

    def states(self) -> Iterator[Any]:
        """Those that can be read, newest first, without their buffers."""
        for frames in filter(None, reversed(self.frames())):
            with contextlib.suppress(DamagedArchiveError, FileNotFoundError, NotADirectoryError):
                yield load_tree(self._path(frames) / _STATE, _KIND)

    def load(self, buffers: Mapping[str, ReplayBuffer], check: Callable[[Any], None]) -> Any:
        """The state in the newest one that is whole, with its buffers loaded. None at the start."""
        damage: list[str] = []
        self._check_ranks()
        run = self.folder.parent
        is_trained = any(run.glob("policy*"))  # it is written only after a checkpoint
        for frames in reversed(self.frames()):
            if not frames and is_trained and not damage:
                break
            path, state, found = _own(self._path(frames)), None, len(damage)
            try:
                if frames:
                    check(state := load_tree(path / _STATE, _KIND))
                    for name, buffer in buffers.items():
                        buffer.loads(path / name)
            except (DamagedArchiveError, FileNotFoundError, NotADirectoryError) as error:
                is_missing = isinstance(error, OSError)
                damage.append(f"{path} is damaged: a file is missing" if is_missing else str(error))
            if _ranks.any_of(len(damage) > found):
                damage += ["another rank's checkpoint is damaged"] * (len(damage) == found)
                for buffer in buffers.values() if _ranks.count() > 1 else ():
                    buffer.empty()
                continue
            if damage:
                warnings.warn(f"{damage[0]}; going back to frame {frames:,}", stacklevel=4)
            return state
        if damage or is_trained:
            raise UsageError(
                f"{run} has no whole checkpoint{f' ({damage[0]})' if damage else ''}; "
                f"`canter train --config {run / 'config.yaml'}` repeats the run from its start"
            )
        return None

    def _check_ranks(self) -> None:
        counts = [1 + len([*self._path(own).glob("rank-*")]) for own in self.frames() if own]
        if counts and (saved := max(counts)) != _ranks.count():
            how = "without torchrun" if saved == 1 else f"under torchrun with {saved} processes"
            raise UsageError(f"{self.folder.parent} was trained {how}, and can go on only so")


def _own(checkpoint: Path) -> Path:
    return checkpoint / f"rank-{rank}" if (rank := _ranks.rank()) else checkpoint


def machine(config: RunConfig) -> dict[str, Any]:
    """What must stay the same for a run to go on bit for bit."""
    modules = (canter, torch, tensordict, np, gymnasium)
    return {
        "CPU": hashlib.sha256(processor().encode()).hexdigest()[:8],
        "Python": platform.python_version(),
        **{module.__name__: str(module.__version__) for module in modules},
        "num_threads": config._torch_threads,
        "device": config.device,
    }


def warn_if_moved(before: Mapping[str, object], now: Mapping[str, object]) -> None:
    changes = [
        "the CPU is another" if key == "CPU" else f"{key} was {before.get(key)} and is {value}"
        for key, value in now.items()
        if before.get(key) != value
    ]
    if changes:
        warnings.warn(
            f"{', '.join(changes)}, so the run goes on, but perhaps not bit for bit",
            stacklevel=4,
        )

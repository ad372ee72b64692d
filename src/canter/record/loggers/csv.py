"""Logs as plain files."""

import itertools
import os
from pathlib import Path
from types import SimpleNamespace
from typing import SupportsFloat

from torch import Tensor

from canter._errors import UsageError
from canter._trees import GivenOptions
from canter.record._video import FORMATS, as_frames, write_video
from canter.record.loggers.common import Logger, number


class CSVLogger(Logger):
    """Writes under `log_dir/exp_name`: a file of `step,value` rows for each name, and videos.

    A slash in a name makes a folder. `experiment.log_dir` is the log's own.
    `video_format` is "mp4" or "gif".

    >>> import pathlib, tempfile
    >>> from canter.record import CSVLogger
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     CSVLogger("trial", folder).log_scalar("return", 21.5, step=100)
    ...     print(pathlib.Path(folder, "trial/scalars/return.csv").read_text())
    100,21.5
    """

    def __init__(
        self,
        exp_name: str,
        log_dir: str | os.PathLike[str] | None = None,
        video_format: str = "mp4",
        video_fps: float = 30,
    ) -> None:
        if f".{video_format}" not in FORMATS:
            raise UsageError(f'video_format is "mp4" or "gif", not {video_format!r}')
        log_dir = "csv_logs" if log_dir is None else log_dir
        super().__init__(exp_name, log_dir)
        self.video_format, self.video_fps = video_format, video_fps
        self._folder = Path(log_dir, exp_name).expanduser().absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._scalars: dict[str, Path] = {}
        self.experiment = SimpleNamespace(log_dir=str(self._folder))

    def log_scalar(self, name: str, value: SupportsFloat, step: int | None = None) -> None:
        value = number(name, value)
        if name not in self._scalars:
            self._scalars[name] = self._file("scalars", name, ".csv")
        with self._scalars[name].open("a") as file:  # closed at once, so that a kill loses no row
            file.write(f"{self._step_of(name, step)},{value}\n")

    def log_video(
        self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None
    ) -> None:
        frames = as_frames(video)
        file = self._file("videos", name, f"_{self._step_of(name, step)}.{self.video_format}")
        write_video(file, frames, fps or self.video_fps)

    def log_hparams(self, cfg: GivenOptions) -> None:
        files = (self._file("texts", "hparams", f"{n}.txt") for n in itertools.count())
        text = "\n".join(f"{key}: {value}" for key, value in sorted(cfg.items()))
        next(file for file in files if not file.exists()).write_text(text, encoding="utf-8")

    def _file(self, kind: str, name: str, ending: str) -> Path:
        if not name or Path(name).anchor or ".." in Path(name).parts:
            raise UsageError(f"{name!r} cannot name a file inside {self._folder / kind}")
        file = self._folder / kind / f"{name}{ending}"
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

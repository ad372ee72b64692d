"""Logs for Weights & Biases."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from canter._errors import require
from canter._trees import GivenOptions, State
from canter.record._video import as_frames, write_video
from canter.record.loggers.common import Logger, number


class WandbLogger(Logger):
    """Logs to a run called `exp_name`, which is `experiment`. Other keywords go to `wandb.init`.

    With `offline`, the run is only written under `save_dir`, for `wandb sync`. Each group of
    names, such as `"eval/..."`, is drawn against a step of its own, here `"eval/step"`.

    >>> from canter.record import WandbLogger
    >>> def report(folder):
    ...     with WandbLogger("trial", offline=True, save_dir=folder) as logger:
    ...         logger.log_scalar("eval/return", 21.5, step=100)
    """

    def __init__(
        self,
        exp_name: str,
        offline: bool = False,
        save_dir: str | os.PathLike[str] | None = None,
        id: str | None = None,
        project: str | None = None,
        *,
        video_fps: float = 32,
        log_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if save_dir is not None and log_dir is not None:
            raise ValueError("log_dir is another name for save_dir: pass only one")
        super().__init__(exp_name, save_dir or log_dir)
        self.offline, self.save_dir, self.video_fps = offline, self.log_dir, video_fps
        if offline or kwargs.get("mode", os.environ.get("WANDB_MODE")) == "offline":
            kwargs["mode"] = "offline"
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # which works offline too
        if self.save_dir is not None:
            kwargs["dir"] = Path(self.save_dir).expanduser()
            kwargs["dir"].mkdir(parents=True, exist_ok=True)
        self._wandb = require("wandb", "wandb")
        options = {"name": exp_name, "id": id, "project": project, "reinit": "create_new"}
        self.experiment = self._wandb.init(**(options | kwargs))

    def log_scalar(self, name: str, value: SupportsFloat, step: int | None = None) -> None:
        self._log_numbers({name: number(name, value)}, step)

    def _log_numbers(self, numbers: Mapping[str, object], step: int | None) -> None:
        """Steps are logged as values, because W&B drops a row whose own step goes back."""
        axes: dict[str, int] = {}
        for name in numbers:
            group, slash, _ = name.rpartition("/")
            axis = f"{group}{slash}step"
            if name not in self._counts:
                self.experiment.define_metric(name, step_metric=axis)
            axes[axis] = max(self._step_of(name, step), axes.get(axis, 0))
        self.experiment.log({**axes, **numbers})

    def log_video(
        self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None
    ) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write_video(file := Path(folder, "video.mp4"), as_frames(video), fps or self.video_fps)
            self._log_numbers({name: self._wandb.Video(str(file), format="mp4")}, step)

    def log_hparams(self, cfg: GivenOptions) -> None:
        self.experiment.config.update(dict(cfg), allow_val_change=True)

    def log_histogram(
        self, name: str, data: ArrayLike | Tensor, *, step: int | None = None, bins: int = 10
    ) -> None:
        values = torch.as_tensor(data).flatten().numpy(force=True)
        self._log_numbers({name: self._wandb.Histogram(values, num_bins=bins)}, step)

    def state_dict(self) -> State:
        return super().state_dict() | {"id": self.experiment.id}

    def close(self) -> None:
        self.experiment.finish()

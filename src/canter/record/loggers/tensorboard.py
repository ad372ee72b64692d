"""Logs for TensorBoard."""

import html
import io
import os
from pathlib import Path
from typing import SupportsFloat

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from canter._errors import require
from canter._trees import GivenOptions
from canter.record._video import as_frames, encode_gif
from canter.record.loggers.common import Logger, flat, number


class TensorboardLogger(Logger):
    """Writes event files under `log_dir/exp_name`. `experiment` is torch's `SummaryWriter`.

    Other keywords go to it, such as `purge_step`.

    >>> import tempfile
    >>> from canter.record import TensorboardLogger
    >>> with tempfile.TemporaryDirectory() as folder, TensorboardLogger("trial", folder) as logger:
    ...     logger.log_scalar("return", 21.5, step=100)
    """

    def __init__(
        self, exp_name: str, log_dir: str | os.PathLike[str] = "tb_logs", **kwargs: object
    ) -> None:
        super().__init__(exp_name, log_dir)
        require("tensorboard", "tensorboard")
        writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self.experiment = writer(
            str(Path(log_dir, exp_name).expanduser()), **{"flush_secs": 10} | kwargs
        )

    def log_scalar(self, name: str, value: SupportsFloat, step: int | None = None) -> None:
        self.experiment.add_scalar(name, number(name, value), self._step_of(name, step))

    def log_video(
        self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None
    ) -> None:
        # TensorBoard shows a video as an animated image. Torch's `add_video` would need moviepy.
        summary = require("tensorboard.compat.proto.summary_pb2", "tensorboard").Summary
        frames, gif = as_frames(video), io.BytesIO()
        encode_gif(gif, frames, fps or 30)
        _, height, width, channels = frames.shape
        image = summary.Image(
            height=height, width=width, colorspace=channels, encoded_image_string=gif.getvalue()
        )
        self.experiment._get_file_writer().add_summary(
            summary(value=[summary.Value(tag=name, image=image)]), self._step_of(name, step)
        )

    def log_hparams(self, cfg: GivenOptions) -> None:
        lines = "\n".join(f"{key}: {value}" for key, value in flat(cfg, ".").items())
        self.experiment.add_text("hparams", f"<pre>{html.escape(lines)}</pre>")  # it is Markdown

    def log_histogram(
        self, name: str, data: ArrayLike | Tensor, *, step: int | None = None, bins: int = 10
    ) -> None:
        if (values := torch.as_tensor(data).detach().flatten()).numel():
            self.experiment.add_histogram(name, values, self._step_of(name, step), bins=bins)

    def flush(self) -> None:
        self.experiment.flush()

    def close(self) -> None:
        self.experiment.close()

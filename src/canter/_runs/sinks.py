"""The loggers that a run's config names. Opening one makes it agree with metrics.csv."""

import contextlib
import os
import re
import struct
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from canter._errors import require
from canter._runs.metrics import MetricsFile
from canter._trees import GivenOptions
from canter.record import TensorboardLogger, WandbLogger
from canter.record.loggers import Logger

_HEAD = struct.Struct("<QI")  # of a record in an event file: its length and a checksum
_TAIL = 4  # bytes, of the content's checksum


@contextlib.contextmanager
def open_logger(
    kind: str, folder: Path, settings: GivenOptions, rows: MetricsFile, frames: int
) -> Iterator[Logger]:
    """For a run that goes on from `frames`."""
    logger: Logger
    if kind == "tensorboard":
        found = [_cut(file, frames) for file in folder.glob("tensorboard/events.out.tfevents.*")]
        logged = max((last for last, _ in found), default=0)
        # A TensorBoard that is running has read the rows that were cut, and is told to drop them.
        purge_step = frames + 1 if any(was_cut for _, was_cut in found) else None
        logger = TensorboardLogger("tensorboard", folder, purge_step=purge_step)
    else:
        logger = _Wandb(folder, frames)
        logged = logger.logged
    with logger:
        logger.log_hparams(settings)
        for step, row in rows.rows_after(logged):
            logger.log_metrics(row, step)
        yield logger


def _cut(file: Path, frames: int) -> tuple[int, bool]:
    """Cut off the events after `frames`. Returns the last step left, and whether any were cut.

    A file that the user's own writer made does not start with the settings, and is left alone.
    """
    event_class = require("tensorboard.compat.proto.event_pb2", "tensorboard").Event
    damaged = require("google.protobuf.message", "tensorboard").DecodeError
    data, at, last, is_ours = file.read_bytes(), 0, 0, False
    while at + _HEAD.size <= len(data):
        end = at + _HEAD.size + _HEAD.unpack_from(data, at)[0] + _TAIL
        if end > len(data):  # by a kill
            break
        try:
            event = event_class.FromString(data[at + _HEAD.size : end - _TAIL])
        except damaged:
            break
        if event.summary.value:
            if not (is_ours := is_ours or event.summary.value[0].tag.startswith("hparams/")):
                break
            if event.step > frames:
                break
            last = event.step
        at = end
    if was_cut := is_ours and at < len(data):
        os.truncate(file, at)
    return last, was_cut


class _Wandb(WandbLogger):
    """W&B cannot take a row back, so one that it got before a kill is not sent again.

    A file has the run's id in its name, and the frames of the last row in it.
    """

    def __init__(self, folder: Path, frames: int) -> None:
        files = (x for x in folder.glob("wandb/id-*") if re.fullmatch(r"id-\w+", x.name))
        self._mark = min(files, default=folder / "wandb" / f"id-{uuid.uuid4().hex[:12]}")
        if not self._mark.exists():
            self._mark.parent.mkdir(exist_ok=True)
            self._mark.write_text("0")
        text = self._mark.read_text(errors="replace")
        self.logged = int(text) if text.isdecimal() else frames
        title = "/".join(folder.parts[-2:] if folder.name.startswith("seed-") else [folder.name])
        super().__init__(title, save_dir=folder, id=self._mark.name[3:], resume="allow")

    def _log_numbers(self, numbers: Mapping[str, object], step: int | None) -> None:
        if step is not None and step > self.logged:
            super()._log_numbers(numbers, step)
            self.logged = step
            with self._mark.open("r+") as file:  # never empty, since the number only grows
                file.write(str(step))

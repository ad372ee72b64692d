"""Seeing what a run does: loggers, video and timing."""

from canter.record._recorder import VideoRecorder
from canter.record._timing import timeit
from canter.record.loggers import CSVLogger, TensorboardLogger, WandbLogger

__all__ = ["CSVLogger", "TensorboardLogger", "VideoRecorder", "WandbLogger", "timeit"]

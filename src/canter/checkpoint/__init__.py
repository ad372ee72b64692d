"""Saving and resuming a training loop of your own. A `Trainer` with a folder does so by itself."""

from canter.checkpoint._checkpoint import (
    Checkpoint,
    CheckpointFormat,  # noqa: F401 - TorchRL's scripts annotate with it
    GlobalRNGState,
    save_render_checkpoint,
)
from canter.checkpoint._rotation import (
    RunCheckpointer,
    StopOnSignal,
    resolve_checkpoint_path,
    resume_config,
)

__all__ = [
    "Checkpoint",
    "GlobalRNGState",
    "RunCheckpointer",
    "StopOnSignal",
    "resolve_checkpoint_path",
    "resume_config",
    "save_render_checkpoint",
]

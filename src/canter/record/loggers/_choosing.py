"""Loggers by name."""

import datetime
import uuid
from typing import Any

from canter._errors import UsageError, nearest
from canter._trees import Saved
from canter.record.loggers.common import Logger
from canter.record.loggers.csv import CSVLogger
from canter.record.loggers.tensorboard import TensorboardLogger
from canter.record.loggers.wandb import WandbLogger

_KINDS: dict[str, Any] = {"csv": CSVLogger, "tensorboard": TensorboardLogger, "wandb": WandbLogger}


def generate_exp_name(model_name: str, experiment_name: str) -> str:
    """A name that no other run has: the two given ones, a random part, and the time."""
    now = datetime.datetime.now().strftime("%y_%m_%d-%H_%M_%S")
    return f"{model_name}_{experiment_name}_{uuid.uuid4().hex[:8]}_{now}"


def get_logger(
    logger_type: str | None,
    logger_name: str,
    experiment_name: str,
    *,
    state_dict: Saved | None = None,
    wandb_kwargs: Saved | None = None,
) -> Logger | None:
    """A "csv", "tensorboard" or "wandb" logger in the folder `logger_name`, or None for no type.

    With the `state_dict` of an earlier logger, it goes on with that one's log.

    >>> import tempfile
    >>> from canter.record.loggers import get_logger
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     get_logger("csv", folder, "trial")
    CSVLogger(exp_name='trial')
    """
    if not logger_type:
        return None
    if logger_type not in _KINDS:
        raise UsageError(f'there is no logger "{logger_type}"{nearest(logger_type, _KINDS)}')
    saved = state_dict or {}
    options = dict(wandb_kwargs or {}) if logger_type == "wandb" else {}
    if logger_type == "wandb" and "id" in saved:
        options |= {"id": saved["id"], "resume": "allow"}
    logger = _KINDS[logger_type](
        saved.get("exp_name", experiment_name), log_dir=saved.get("log_dir", logger_name), **options
    )
    if saved:
        logger.load_state_dict(saved)
    return logger

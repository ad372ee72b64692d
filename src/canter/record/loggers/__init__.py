"""Loggers: one interface to CSV files, TensorBoard and Weights & Biases."""

from canter.record.loggers._choosing import generate_exp_name, get_logger
from canter.record.loggers.common import Logger
from canter.record.loggers.csv import CSVLogger
from canter.record.loggers.tensorboard import TensorboardLogger
from canter.record.loggers.wandb import WandbLogger

__all__ = [
    "CSVLogger",
    "Logger",
    "TensorboardLogger",
    "WandbLogger",
    "generate_exp_name",
    "get_logger",
]

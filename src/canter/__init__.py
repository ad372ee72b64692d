"""Reinforcement learning for PyTorch. The building blocks are in the subpackages."""

from canter._torchrl import paths as _paths

__version__ = "0.1.0"

_paths.install()

"""Reinforcement learning for PyTorch. The building blocks are in the subpackages."""

__version__ = "0.1.0"

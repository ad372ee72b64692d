"""Rollouts merged into trees."""

from canter.data.forest._forest import MCTSForest
from canter.data.forest._tree import Tree

__all__ = ["MCTSForest", "Tree"]

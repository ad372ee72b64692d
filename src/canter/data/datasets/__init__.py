"""Offline datasets."""

from canter.data.datasets._minari import MinariExperienceReplay
from canter.data.datasets._minari_writer import write_minari

__all__ = ["MinariExperienceReplay", "write_minari"]

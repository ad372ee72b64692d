"""Offline datasets."""

from canter.data.datasets._d4rl import D4RLExperienceReplay
from canter.data.datasets._minari import MinariExperienceReplay
from canter.data.datasets._minari_writer import write_minari

__all__ = ["D4RLExperienceReplay", "MinariExperienceReplay", "write_minari"]

"""How a replay buffer chooses rows."""

from canter.data.replay_buffers.samplers._prioritized import PrioritizedSampler
from canter.data.replay_buffers.samplers._slices import (
    PrioritizedSliceSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from canter.data.replay_buffers.samplers._uniform import RandomSampler, SamplerWithoutReplacement

__all__ = [
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "RandomSampler",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
]

"""How experience is described and kept."""

from canter.data.datasets import MinariExperienceReplay, write_minari
from canter.data.forest._forest import MCTSForest
from canter.data.forest._tree import Tree
from canter.data.replay_buffers import (
    CompressedListStorage,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    MultiStep,
    PrioritizedReplayBuffer,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from canter.data.specs import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    NonTensor,
    OneHot,
    TensorSpec,
    Unbounded,
)

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "CompressedListStorage",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "MCTSForest",
    "MinariExperienceReplay",
    "MultiCategorical",
    "MultiStep",
    "NonTensor",
    "OneHot",
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "RandomSampler",
    "ReplayBuffer",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorSpec",
    "Tree",
    "Unbounded",
    "write_minari",
]

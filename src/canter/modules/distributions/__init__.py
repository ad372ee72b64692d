"""Lean action distributions. Torch's own cost more than a small network does."""

# ruff: noqa: F401 (these are public only from canter.modules)
from tensordict.nn import NormalParamExtractor
from tensordict.nn.distributions import Delta

from canter.modules.distributions._continuous import (
    IndependentNormal,
    TanhDelta,
    TanhNormal,
    TruncatedNormal,
    gaussian_kl,
)
from canter.modules.distributions._discrete import (
    Categorical,
    MaskedCategorical,
    OneHotCategorical,
    masked,
)

"""Specs: the shape, dtype and range of each entry that an env reads or writes."""

# ruff: noqa: F401 (these are public only from canter.data)
from canter.data.specs.base import NonTensor, TensorSpec
from canter.data.specs.composite import Composite
from canter.data.specs.discrete import Binary, Categorical, CategoricalBox, MultiCategorical, OneHot
from canter.data.specs.numeric import Bounded, Unbounded, UnboundedContinuous, UnboundedDiscrete

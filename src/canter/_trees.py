"""The types of what is saved and read back. Only its reader knows the type of each entry."""

from collections.abc import Mapping
from typing import Any, TypeAlias

State: TypeAlias = dict[str, Any]  # tensors and plain values, as `state_dict` gives them
Saved: TypeAlias = Mapping[str, Any]  # the same, as `load_state_dict` takes them
Options: TypeAlias = dict[str, Any]  # settings or keyword arguments, by name
GivenOptions: TypeAlias = Mapping[str, Any]

"""The keywords that only tune TorchRL's speed or memory. None of them can change a result."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

TUNING = {
    "`SerialEnv`, `ParallelEnv`": (
        "consolidate daemon memmap metadata_from_workers mp_start_method non_blocking "
        "num_sub_threads num_threads pin_memory serial_for_single share_individual_td "
        "shared_memory shutdown_timeout use_buffers"
    ),
    "`EnvCreator`": "share_memory",
    "Collectors": (
        "auto_register_policy_transforms cudagraph_policy no_cuda_sync num_sub_threads "
        "num_threads return_same_td trust_policy use_buffers"
    ),
    "Storages": "auto_cleanup cleanup_memmap consolidated existsok shared_init",
    "Slice samplers": "compile use_gpu",
    "`MultiAgentMLP`": "use_td_params",
    "`LSTMModule`, `GRUModule`": "python_based recurrent_backend recurrent_recompute",
    "Losses": "deactivate_vmap functional",
    "Estimators": (
        "deactivate_vmap num_chunk num_chunks shifted shifted_budget value_chunk_dim "
        "value_chunk_size vectorized"
    ),
}


def ignores_tuning(kind: str) -> Callable[[_Function], _Function]:
    """Lets a constructor take those of `kind`, a part of a key of `TUNING`, and drops them."""
    (ignored,) = (frozenset(names.split()) for key, names in TUNING.items() if kind in key)

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def without(*arguments: object, **keywords: object) -> object:
            return function(*arguments, **{k: x for k, x in keywords.items() if k not in ignored})

        return without

    return decorate

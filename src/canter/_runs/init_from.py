"""Starting a run from the policy of another, also of another algorithm."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor, nn

from canter._errors import UsageError
from canter._runs.run_folder import read_config, read_policy
from canter._runs.trust import may_name_code
from canter._sources.normalizers import NORMALIZERS
from canter._sources.preprocessed import PREFIX
from canter.algorithms._configs import AlgorithmConfig
from canter.algorithms._data.acting import EnvData
from canter.algorithms._state import modules_in, stateful_parts
from canter.objectives._targets import delayed_children

# The keys that decide what function a policy's weights stand for.
_SHAPING = ("hidden", "activation", "normalize_observations", "image_layout", "transforms")
_SHAPING_TOO = ("recurrent", "recurrent_size", "dueling", "share_params", "network", "encoder")
_OF_THE_HEAD = ("architecture", "noisy", "distribution", "atoms", "value_range")
_OF_A_NORMALIZER = ("loc", "scale", "origin", "count", "mean", "var")

_SKIPPED = ContextVar("skipped", default=False)

Weights = dict[str, Tensor]


@contextlib.contextmanager
def skipped() -> Iterator[None]:
    """A block in which the other run is not read: one with a checkpoint needs it no more."""
    token = _SKIPPED.set(True)
    try:
        yield
    finally:
        _SKIPPED.reset(token)


def _file_of(place: str) -> Path:
    return Path(place) if place.endswith(".safetensors") else Path(place, "policy.safetensors")


def with_its_networks(config: AlgorithmConfig) -> AlgorithmConfig:
    """`config`, with the other run's value for each key that shapes a policy and was not given."""
    if config.init_from is None or _SKIPPED.get():
        return config
    try:
        saved = read_config(_file_of(config.init_from).parent).values
    except UsageError as error:
        raise UsageError(f"init_from names no run: {error}") from None
    keys = (*_SHAPING, *_SHAPING_TOO, *_OF_THE_HEAD)
    free = type(config).model_fields.keys() - config.model_fields_set
    taken = {key: saved[key] for key in keys if key in saved and key in free}
    if code := [key for key, value in taken.items() if may_name_code(value)]:
        raise UsageError(f"{config.init_from} had its own {code[0]}: give {code[0]}=... again")
    return config._with_defaults(taken)


@torch.no_grad()
def load_first_weights(data: EnvData) -> None:
    """Into a policy that has just been built, and into its target network if it has one."""
    if (place := data.config.init_from) is None or _SKIPPED.get():
        return
    saved = read_policy(_file_of(place))
    statistics = {k: saved.pop(k) for k in [*saved] if k.startswith((PREFIX, NORMALIZERS))}
    if any(name.startswith(NORMALIZERS) for name in statistics) and not data.source.normalizes:
        raise UsageError(f"{place} was trained behind a normaliser, which this env lacks")
    data.source.statistics = data.source.statistics | statistics
    own = data.policy.state_dict()
    try:
        data.policy.load_state_dict(own | _fitted(saved, own))
    except _Misfit as misfit:
        raise UsageError(f"the policy of {place} does not fit {data.name}'s: {misfit}") from None
    loaded = set(data.policy.parameters())
    for algorithm in data.algorithms:
        pairs = [
            (x.online, x.target) for own in modules_in(algorithm) for x in delayed_children(own)
        ]
        parts = stateful_parts(algorithm)
        pairs += [(x, parts.get(f"target_{name}")) for name, x in parts.items()]  # type: ignore[misc]
        for online, target in pairs:
            if isinstance(target, nn.Module) and loaded & set(online.parameters()):
                target.load_state_dict(online.state_dict())


class _Misfit(Exception):
    pass


def _fitted(saved: Weights, own: Weights) -> Weights:
    """`saved` under the names of `own`. Algorithms name their layers apart, but in one order."""
    if {k: x.shape for k, x in saved.items()} == {k: x.shape for k, x in own.items()}:
        return saved
    (their_norms, theirs, their_scale), (our_norms, ours, our_scale) = _sorted(saved), _sorted(own)
    found = _paired(their_norms, our_norms, "normalize_observations")
    if len(theirs) == len(ours) >= 2:
        weight, bias = list(theirs)[-2:]
        size, wanted = len(theirs[bias]), len(list(ours.values())[-1])
        if wanted == 2 * size and not our_scale:  # its last layer also gives the log deviation
            log_scale = torch.cat(
                [x.flatten() for x in their_scale.values()] or [-torch.ones(size)]
            )
            theirs[weight] = torch.cat([theirs[weight], torch.zeros_like(theirs[weight])])
            theirs[bias] = torch.cat([theirs[bias], log_scale])
        elif size == 2 * wanted and not their_scale:
            theirs[weight], theirs[bias] = theirs[weight][:wanted], theirs[bias][:wanted]
    if their_scale and our_scale:
        found |= _paired(their_scale, our_scale, "the actions", reshape=True)
    return found | _paired(theirs, ours, "hidden")


def _sorted(weights: Weights) -> tuple[Weights, Weights, Weights]:
    """Those of normalisers, of layers, and of a Gaussian's deviation."""
    norms = {k: x for k, x in weights.items() if k.rpartition(".")[2] in _OF_A_NORMALIZER}
    scales = {k: x for k, x in weights.items() if k.endswith("log_scale")}
    return norms, {k: x for k, x in weights.items() if k not in norms | scales}, scales


def _paired(
    theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor], key: str, reshape: bool = False
) -> Weights:
    pairs = list(zip(theirs.items(), ours.items(), strict=False))
    faults = [
        f"{old} is {list(x.shape)}, where {new} is {list(y.shape)}"
        for (old, x), (new, y) in pairs
        if (x.numel() != y.numel() if reshape else x.shape != y.shape)
    ]
    faults += [
        f"{name} has no counterpart" for name in [*theirs][len(ours) :] + [*ours][len(theirs) :]
    ]
    if faults:
        more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise _Misfit(f"{'; '.join(faults[:4])}{more}. Compare their envs, and {key}")
    return {new: x.reshape(y.shape) for (_, x), (new, y) in pairs}

"""Between an env and the off-policy networks, which see one index or one vector in [-1, 1]."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from canter._keys import Leaves, Path, as_key, as_path, build, leaves
from canter.algorithms._specs import EnvSpecs, is_number
from canter.algorithms.networks._features import Normalized
from canter.data import Bounded, Categorical, OneHot
from canter.data.specs.base import TensorSpec

ACTION: Path = ("action",)


def is_one_choice(specs: EnvSpecs) -> bool:
    """Whether each agent's action is one choice."""
    first, *others = specs.actions.values()
    if others or not isinstance(first, OneHot | Categorical):
        return False
    size = first.shape[specs.agent_dims :].numel()
    return size == (first.n if isinstance(first, OneHot) else 1)


def action_kind(specs: EnvSpecs) -> str | None:
    """Whether an agent's actions are "discrete" or "continuous". None if they are neither."""
    if is_one_choice(specs):
        return "discrete"
    return "continuous" if all(map(_is_finite_box, specs.actions.values())) else None


def _is_finite_box(spec: TensorSpec) -> bool:
    if not isinstance(spec, Bounded) or not spec.dtype.is_floating_point:
        return False
    return bool(((spec.high - spec.low).isfinite() & (spec.low < spec.high)).all())


class SpaceAdapter(nn.Module):
    """Standardises observations, and turns the env's actions into the networks' and back."""

    low: Tensor
    high: Tensor

    def __init__(self, specs: EnvSpecs, normalize: bool) -> None:
        super().__init__()
        self.specs, self.discrete = specs, action_kind(specs) == "discrete"
        self.scaled = [
            p
            for p, s in specs.observations.items()
            if normalize and is_number(s) and p not in specs.images
        ]
        self.scalers = nn.ModuleList(
            Normalized(specs.observations[p].shape, specs.observations[p].dtype)
            for p in self.scaled
        )
        self.mask_paths = [mask.paths[0] for mask in specs.action_masks.values()]
        self.reads = [*specs.observations, *self.mask_paths]
        actions = list(specs.actions.values())
        self.forms = [(path, s.shape, s.dtype) for path, s in specs.actions.items()]
        self.one_hot = isinstance(actions[0], OneHot)
        self.size = specs.action_size if self.discrete else sum(s.shape.numel() for s in actions)
        if not self.discrete:
            for name in ("low", "high"):
                bounds = torch.cat([getattr(spec, name).flatten() for spec in actions])
                bounds = bounds.to(torch.promote_types(bounds.dtype, torch.float32))
                self.register_buffer(name, bounds, persistent=False)

    def adapted_specs(self) -> EnvSpecs:
        """What the algorithm sees."""
        action = Categorical(self.size) if self.discrete else Bounded(-1, 1, (self.size,))
        masks = dict(zip([ACTION], self.specs.action_masks.values(), strict=False))
        specs = EnvSpecs(self.specs.observations, {ACTION: action}, masks, is_adapted=True)
        specs.image_layout = self.specs.image_layout
        return specs

    def observe(self, entries: Leaves) -> None:
        for path, scaler in zip(self.scaled, self.scalers, strict=True):
            assert isinstance(scaler, Normalized)
            scaler.observe(entries[path], None)

    def standardized(self, entries: Leaves, *prefix: str) -> Leaves:
        """The observations under `prefix` that it changes."""
        found = ((prefix + path, entries[prefix + path]) for path in self.scaled)
        return {
            path: scaler(x).reshape(x.shape)
            for (path, x), scaler in zip(found, self.scalers, strict=True)
        }

    def masks(self, entries: Leaves, rows: torch.Size, *prefix: str) -> Leaves:
        """The mask under `prefix`, if there is one, with one entry for each choice."""
        paths = (prefix + path for path in self.mask_paths)
        return {path: entries[path].reshape(*rows, self.size) for path in paths}

    def from_env(self, entries: Leaves, rows: torch.Size) -> Tensor:
        parts = [entries[path].reshape(*rows, -1) for path, _, _ in self.forms]
        if self.discrete:
            return parts[0].long().argmax(-1) if self.one_hot else parts[0].long().squeeze(-1)
        return (2 * (torch.cat(parts, -1) - self.low) / (self.high - self.low) - 1).float()

    def to_env(self, action: Tensor) -> Leaves:
        if self.discrete:
            action = action.unsqueeze(-1)
            if self.one_hot:
                action = action == torch.arange(self.size, device=action.device)
            parts: Sequence[Tensor] = [action]
        else:
            action = self.low + (action + 1) / 2 * (self.high - self.low)
            sizes = [shape.numel() for _, shape, _ in self.forms]
            parts = action.clamp(self.low, self.high).split(sizes, -1)
        return {
            path: part.reshape(part.shape[:-1] + shape).to(dtype)
            for (path, shape, dtype), part in zip(self.forms, parts, strict=True)
        }


class AdaptedPolicy(TensorDictModuleBase):
    """`actor` behind an adapter. It writes only the env's actions, and any recurrent state."""

    def __init__(self, adapter: SpaceAdapter, actor: TensorDictModuleBase) -> None:
        super().__init__()
        self.border, self.actor = adapter, actor  # the names in a policy's file
        self.carried = [key for key in actor.out_keys if as_path(key)[0] == "next"]
        self.in_keys = list(actor.in_keys)
        self.out_keys = [*map(as_key, adapter.specs.actions), *self.carried]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        entries = leaves(tensordict)
        if missing := [as_key(p) for p in self.border.reads if p not in entries]:
            raise KeyError(f"the policy needs the observation {missing[0]!r}")
        entries |= self.border.standardized(entries) | self.border.masks(entries, tensordict.shape)
        out = self.actor(build(entries, tensordict.shape))
        for path, action in self.border.to_env(out.get("action")).items():
            tensordict.set(path, action)
        for key in self.carried:
            tensordict.set(key, out.get(key))
        return tensordict

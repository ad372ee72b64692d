"""Between an env and the off-policy networks, which see one index or one vector in [-1, 1]."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from canter._errors import UsageError
from canter._keys import Leaves, as_key, as_path, build, leaves
from canter.data import Bounded, Categorical, OneHot
from canter.envs import EnvBase
from canter.trainers._networks.features import Normalized, is_number
from canter.trainers._networks.heads import Heads
from canter.trainers._networks.images import ImageLayout
from canter.trainers._networks.teams import Team, teams_of

ACTION = ("action",)
ABLE = {
    "discrete": ("dqn", "sac", "iql"),
    "continuous": ("sac", "td3", "ddpg", "redq", "iql", "cql"),
}


def kind_of(team: Team) -> str | None:
    specs = list(team.actions.values())
    first = specs[0]
    if team.agents is not None:
        return None
    if len(specs) == 1 and isinstance(first, OneHot | Categorical):
        return (
            "discrete"
            if first.shape.numel() == (first.n if isinstance(first, OneHot) else 1)
            else None
        )
    boxes = all(isinstance(spec, Bounded) and spec.dtype.is_floating_point for spec in specs)
    if boxes and all(((s.high - s.low).isfinite() & (s.low < s.high)).all() for s in specs):
        return "continuous"
    return None


def lone_team(env: EnvBase, algorithm: str, image_layout: ImageLayout = "auto") -> Team:
    """The env's one agent, if `algorithm` can choose its actions."""
    teams = teams_of(env, image_layout)
    kind = kind_of(teams[0]) if len(teams) == 1 else None
    if kind and algorithm in ABLE[kind]:
        return teams[0]
    for team in teams:
        Heads(team.actions, team.lead, {})  # raises if no recipe can
    needs = {"discrete": "one Discrete action", "continuous": "Box actions with finite bounds"}
    has = "several agents" if len(teams) > 1 or teams[0].agents else None
    has = has or " and ".join(
        f"a {type(spec).__name__} action" for spec in teams[0].actions.values()
    )
    has = f"{kind} actions" if kind else has
    raise UsageError(
        f"{algorithm} needs {' or '.join(needs[k] for k in ABLE if algorithm in ABLE[k])}, but the "
        f"env has {has}; these can handle it: "
        f"{', '.join((*ABLE.get(kind or '', ()), 'ppo', 'a2c', 'reinforce'))}"
    )


class Border(nn.Module):
    """Standardises observations, and turns the env's actions into the networks' and back."""

    low: Tensor
    high: Tensor

    def __init__(self, team: Team, normalize: bool) -> None:
        super().__init__()
        self.team, self.discrete = team, kind_of(team) == "discrete"
        self.scaled = [
            p
            for p, s in team.observations.items()
            if normalize and is_number(s) and p not in team.images
        ]
        self.scalers: Any = nn.ModuleList(
            Normalized(team.observations[p].shape, team.observations[p].dtype) for p in self.scaled
        )
        self.mask = next(map(as_key, team.masks.values()), None)
        self.reads = [*team.observations, *team.masks.values()]
        specs = list(team.actions.values())
        self.forms = [(path, s.shape, s.dtype) for path, s in team.actions.items()]
        self.one_hot = isinstance(specs[0], OneHot)
        self.size: int = specs[0].n if self.discrete else sum(s.shape.numel() for s in specs)
        if not self.discrete:
            for name in ("low", "high"):
                bounds = torch.cat([getattr(spec, name).flatten() for spec in specs])
                bounds = bounds.to(torch.promote_types(bounds.dtype, torch.float32))
                self.register_buffer(name, bounds, persistent=False)

    @property
    def spec(self) -> Any:
        """The spec of the networks' action."""
        return Categorical(self.size) if self.discrete else Bounded(-1, 1, (self.size,))

    def observe(self, entries: Leaves) -> None:
        for path, scaler in zip(self.scaled, self.scalers, strict=True):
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
        paths = (prefix + path for path in self.team.masks.values())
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
            parts: Any = [action]
        else:
            action = self.low + (action + 1) / 2 * (self.high - self.low)
            sizes = [shape.numel() for _, shape, _ in self.forms]
            parts = action.clamp(self.low, self.high).split(sizes, -1)
        return {
            path: part.reshape(part.shape[:-1] + shape).to(dtype)
            for (path, shape, dtype), part in zip(self.forms, parts, strict=True)
        }


class Policy(TensorDictModuleBase):
    """`actor` behind a border. It writes the env's actions and any recurrent state, and no more."""

    def __init__(self, border: Border, actor: Any) -> None:
        super().__init__()
        self.border, self.actor = border, actor
        self.carried = [key for key in actor.out_keys if as_path(key)[0] == "next"]
        self.in_keys = list(actor.in_keys)
        self.out_keys = [*map(as_key, border.team.actions), *self.carried]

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

"""Who acts in an env, on which observations and for which reward."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from canter._errors import UsageError
from canter._keys import Key, Path, as_key, show
from canter.data import NonTensor
from canter.envs import EnvBase
from canter.envs._layout import LOST
from canter.trainers._networks.features import is_image


@dataclass
class Team:
    """The specs, without batch dimensions, of one agent or of one group of alike agents."""

    group: Path  # () for a lone agent
    agents: int | None
    observations: dict[Path, Any]
    actions: dict[Path, Any]
    masks: dict[Path, Path]
    reward: Path
    flags: Path  # the group that holds its done flags

    def key(self, name: str) -> Key:
        return as_key((*self.group, name))

    @property
    def lead(self) -> int:
        return int(self.agents is not None)

    @property
    def observation_keys(self) -> list[Key]:
        return [as_key(path) for path in self.observations]

    @property
    def sees_images(self) -> bool:
        return any(is_image(spec, spec.shape[self.lead :]) for spec in self.observations.values())


def refuse_names(team: Team, taken: Collection[str]) -> None:
    """An observation with the name of something that a recipe writes would be overwritten."""
    for name in (*taken, "state_value", "td_error"):
        if (*team.group, name) in team.observations:
            raise UsageError(
                f'the observation "{name}" has a name that this recipe uses itself: rename it in '
                "the env, or with a RenameTransform"
            )


def teams_of(env: EnvBase) -> list[Team]:
    layout, first = env._step_layout, (0,) * len(env.batch_size)
    if not layout.actions:
        raise UsageError("the env has no action_spec")

    def group_of(path: Path) -> Path:
        return next((path[:n] for n in range(len(path)) if path[:n] in layout.groups), ())

    teams = []
    for group in dict.fromkeys(map(group_of, layout.actions)):
        if len(layout.groups.get(group, ())) > 1:
            raise UsageError(f"the group {show(group)} must have one dimension of agents, not more")
        hidden = {*env._action_masks.values(), LOST, *([(*group, "mask")] if group else [])}
        observations, actions = (
            {
                path: spec[first].to("cpu")
                for path, spec in specs.items()
                if not group or group_of(path) == group
            }
            for specs in (layout.observations, layout.actions)
        )
        seen = {
            p: s
            for p, s in observations.items()
            if p not in hidden and not isinstance(s, NonTensor)
        }
        if not seen:
            raise UsageError("the env has no observation that a network can read")
        rewards = [path for path in layout.rewards if group_of(path) == group]
        rewards = rewards or [path for path in layout.rewards if not group_of(path)]
        agents = layout.groups[group][0] if group else None
        sizes = [layout.rewards[path][first].shape.numel() for path in rewards]
        if sizes not in ([1], [agents]):
            raise UsageError(
                f"a recipe needs one reward for each agent, but the env has {env.full_reward_spec}"
            )
        flags = group if group in layout.flag_groups else layout.ends[0][:-1]
        masks = {path: mask for path, mask in env._action_masks.items() if path in actions}
        teams.append(
            Team(
                group,
                agents,
                seen,
                actions if group else {p: s for p, s in actions.items() if not group_of(p)},
                masks,
                rewards[0],
                flags,
            )
        )
    return teams

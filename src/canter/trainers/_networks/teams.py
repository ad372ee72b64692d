"""Who acts in an env, on which observations and for which reward."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from canter._errors import UsageError
from canter._keys import Key, Path, as_key, show
from canter._storage.generators import forked
from canter.data import Bounded, NonTensor
from canter.data.specs.numeric import FAR
from canter.envs import EnvBase
from canter.envs._layout import LOST
from canter.envs._masks import Mask, mask_paths
from canter.trainers._deploy.ports import innermost
from canter.trainers._networks.features import is_number
from canter.trainers._networks.images import ImageLayout, check_layout, image_layouts


@dataclass
class Team:
    """The specs, without batch dimensions, of one agent or of one group of alike agents."""

    group: Path  # () for a lone agent
    agents: int | None
    observations: dict[Path, Any]
    actions: dict[Path, Any]
    action_masks: dict[Path, Mask]
    reward: Path
    flags: Path  # the group that holds its done flags
    image_layout: ImageLayout = "auto"

    def key(self, name: str) -> Key:
        return as_key((*self.group, name))

    @property
    def lead(self) -> int:
        return int(self.agents is not None)

    @property
    def observation_keys(self) -> list[Key]:
        return [as_key(path) for path in self.observations]

    @property
    def masks(self) -> dict[Path, Path]:
        """For each Discrete action with a mask of its own, that observation."""
        return {path: mask.paths[0] for path, mask in self.action_masks.items()}

    @cached_property
    def images(self) -> dict[Path, str | None]:
        """The layout of each observation that is an image, or None where it is ambiguous."""
        return image_layouts(self.observations, self.lead, self.image_layout)

    @property
    def sees_images(self) -> bool:
        return bool(self.images)


def is_far_from_zero(env: EnvBase, team: Team) -> bool:
    """Whether float32 would blur an observation that is not standardised, as it does a clock's.

    Where the bounds do not tell, it resets `env` to look.
    """
    numbers = {p: s for p, s in team.observations.items() if is_number(s) and p not in team.images}
    unknown = []
    for path, spec in numbers.items():
        if isinstance(spec, Bounded):
            low, high = spec.low.double(), spec.high.double()
            if (torch.maximum(low, -high) > FAR).any():
                return True
            if (torch.maximum(-low, high) <= FAR).all():
                continue
        if spec.dtype in (torch.float64, torch.int64, torch.int32):
            unknown.append(path)
    if not unknown:
        return False
    with forked(0):
        env.set_seed(0)
        first = env.reset()
    return any((first.get(path).double().abs() > FAR).any() for path in unknown)


def refuse_names(team: Team, taken: Collection[str]) -> None:
    """An observation with the name of something that a recipe writes would be overwritten."""
    for name in (*taken, "state_value", "td_error"):
        if (*team.group, name) in team.observations:
            raise UsageError(
                f'the observation "{name}" has a name that this recipe uses itself: rename it in '
                "the env, or with a RenameTransform"
            )


def teams_of(env: EnvBase, image_layout: ImageLayout = "auto") -> list[Team]:
    layout, first = env._step_layout, (0,) * len(env.batch_size)
    if not layout.actions:
        raise UsageError("the env has no action_spec")

    def group_of(path: Path) -> Path:
        return next((path[:n] for n in range(len(path)) if path[:n] in layout.groups), ())

    teams = []
    for group in dict.fromkeys(map(group_of, layout.actions)):
        if len(layout.groups.get(group, ())) > 1:
            raise UsageError(f"the group {show(group)} must have one dimension of agents, not more")
        hidden = {*_unseen_masks(env, image_layout), LOST, *([(*group, "mask")] if group else [])}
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
                image_layout,
            )
        )
    check_layout(image_layout, [(team.observations, team.lead) for team in teams])
    return teams


def _unseen_masks(env: EnvBase, image_layout: ImageLayout) -> list[Path]:
    """The masks, which networks do not read. Those of a "v1" run read the ones it did not obey."""
    layout, masks = env._step_layout, env._action_masks
    if image_layout != "v1":
        return mask_paths(masks)
    in_info = getattr(getattr(innermost(env), "_driver", None), "info_paths", ())

    def was_obeyed(action: Path, mask: Mask) -> bool:
        *group, name = mask.paths[0]
        if mask.dims or any(part.endswith("_mask") for part in group):
            return False
        is_beside = tuple(group) == action[:-1]
        is_for_it = is_beside and (action[-1] == "action" or len(layout.actions) == 1)
        return name != "action_mask" or is_for_it

    obeyed = [mask.paths[0] for action, mask in masks.items() if was_obeyed(action, mask)]
    return [path for path in mask_paths(masks) if path in obeyed or path in in_info]

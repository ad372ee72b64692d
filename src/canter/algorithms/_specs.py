"""Who acts in an env, on which observations and for which reward."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import MASK, Key, Leaves, Path, align, as_key, leaves, show
from canter._sources.preprocessed import innermost
from canter._storage.generators import forked
from canter.algorithms._images import ImageLayout, check_layout, image_layouts
from canter.data import Bounded, NonTensor, Unbounded
from canter.data.specs import TensorSpec
from canter.data.specs.discrete import Choice
from canter.data.specs.numeric import FAR
from canter.envs import EnvBase
from canter.envs._layout import LOST, Layout
from canter.envs._masks import Mask, mask_paths
from canter.search._models import PLAYER

GOALS = ("achieved_goal",), ("desired_goal",)
_PROBED_STEPS = 16


@dataclass
class EnvSpecs:
    """What one agent, or one group of alike agents, observes and does. Specs have no batch size.

    With `Replay` and `Dataset`, an algorithm sees one action, `"action"`: an index, or a vector
    from -1 to 1. The trainer turns it into the env's, and standardises the observations.

    >>> from canter.trainers import SACTrainer
    >>> specs = SACTrainer("Pendulum-v1").algorithm.specs
    >>> specs.observation_keys, specs.observation_size, specs.action_size, specs.reward_key
    (['observation'], 3, 1, ('next', 'reward'))
    """

    observations: dict[Path, TensorSpec]
    actions: dict[Path, TensorSpec]
    action_masks: dict[Path, Mask] = field(default_factory=dict)
    group: Path = ()  # where a group of agents has its entries
    num_agents: int | None = None  # None for a lone agent
    reward: Path = ("reward",)
    flags: Path = ()  # the group that holds its done flags
    image_layout: ImageLayout = "auto"
    state: dict[Path, TensorSpec] = field(default_factory=dict)  # what a central critic reads
    is_adapted: bool = False  # whether these are the specs behind a `SpaceAdapter`
    _layout: Layout | None = None

    @property
    def observation_keys(self) -> list[Key]:
        return [as_key(path) for path in self.observations]

    @property
    def state_keys(self) -> list[Key]:
        """The env's `"state"` if it has one, and otherwise the observations of all its agents."""
        return [as_key(path) for path in self.state]

    @property
    def observation_size(self) -> int:
        """The numbers that one agent observes."""
        return sum(spec.shape[self.agent_dims :].numel() for spec in self.observations.values())

    @property
    def action_spec(self) -> TensorSpec:
        if len(self.actions) > 1:
            raise UsageError(f"there are several actions: {', '.join(map(show, self.actions))}")
        return next(iter(self.actions.values()))

    @property
    def action_key(self) -> Key:
        return as_key(next(iter(self.actions)))

    @property
    def is_discrete(self) -> bool:
        """Whether the action is one choice among several."""
        return len(self.actions) == 1 and isinstance(self.action_spec, Choice)

    @property
    def action_size(self) -> int:
        """The choices of a discrete action, and otherwise the numbers in one agent's action."""
        spec = self.action_spec
        return spec.n if isinstance(spec, Choice) else spec.shape[self.agent_dims :].numel()

    @property
    def mask_key(self) -> Key | None:
        """The observation that says which choices of a discrete action are legal."""
        return next((as_key(mask.paths[0]) for mask in self.action_masks.values()), None)

    @property
    def reward_key(self) -> Path:
        """Where a batch has the rewards."""
        return ("next", *self.reward)

    def key(self, name: str) -> Key:
        """The key of that name in this group of agents."""
        return as_key((*self.group, name))

    @property
    def value_keys(self) -> dict[str, Key]:
        """The arguments of `set_keys` for an on-policy loss or an estimator."""
        names = {"advantage": "advantage", "value_target": "value_target", "value": "state_value"}
        return {role: self.key(name) for role, name in names.items()}

    @property
    def agent_dims(self) -> int:
        """1 if each spec starts with a dimension of agents, and otherwise 0."""
        return int(self.num_agents is not None)

    @cached_property
    def images(self) -> dict[Path, str | None]:
        """The layout of each observation that is an image, or None where it is ambiguous."""
        return image_layouts(self.observations, self.agent_dims, self.image_layout)

    def _episode_ends(self, entries: Leaves) -> Tensor:
        """[envs, time]: the steps after which the env was reset."""
        assert self._layout is not None
        return self._layout.finished(entries, 2, ("next",))

    def _acting_rows(self, entries: Leaves) -> Tensor | None:
        """Without padding, and without agents that took no part. None if that is all rows."""
        real = entries.get(MASK)
        present = entries.get((*self.group, "mask")) if self.num_agents else None
        if present is None or real is None:
            return real if present is None else present
        return present & align(real, present)


@dataclass(kw_only=True)
class GameSpecs(EnvSpecs):
    """What `SelfPlay` gives an algorithm: also `game`, the stateless env for its search to step.

    >>> from canter.trainers import AlphaZeroTrainer
    >>> AlphaZeroTrainer("native/TicTacToe").algorithm.specs.action_size
    9
    """

    game: EnvBase

    @staticmethod
    def side(step: TensorDictBase) -> Tensor:
        """[..., 1]: 1 where player 0 is to move, and -1 where the other is."""
        player = leaves(step).get(PLAYER, torch.zeros(step.shape, device=step.get("done").device))
        return 1 - 2 * player.reshape(*step.shape, 1).float()


def is_number(spec: object) -> bool:
    return isinstance(spec, Bounded | Unbounded)


def has_goals(env: EnvBase) -> bool:
    """Whether it is a goal env, as those of Gymnasium-Robotics are."""
    observed = env._step_layout.observations.keys() >= set(GOALS)
    return observed and hasattr(innermost(env), "compute_reward")


def has_sparse_goals(env: EnvBase) -> bool:
    """Whether a goal env's reward only tells if the goal is met. It steps `env` to look."""
    with forked(0):
        env.set_seed(0)
        steps = leaves(env.rollout(_PROBED_STEPS, break_when_any_done=False))
    rewards = (steps["next", *path].flatten().tolist() for path in env._step_layout.rewards)
    return set().union(*rewards) <= {-1, 0, 1}


def is_far_from_zero(env: EnvBase, specs: EnvSpecs) -> bool:
    """Whether float32 would blur an observation that is not standardised, as it does a clock's.

    Where the bounds do not tell, it resets `env` to look.
    """
    numbers = {
        p: s for p, s in specs.observations.items() if is_number(s) and p not in specs.images
    }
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


def refuse_names(specs: EnvSpecs, taken: Collection[str]) -> None:
    """An observation with the name of something that an algorithm writes would be overwritten."""
    for name in (*taken, "state_value", "td_error"):
        if (*specs.group, name) in specs.observations:
            raise UsageError(
                f'the observation "{name}" has a name that this algorithm uses itself: rename it '
                "in the env, or with a RenameTransform"
            )


def agent_groups(env: EnvBase, image_layout: ImageLayout = "auto") -> list[EnvSpecs]:
    layout, first = env._step_layout, (0,) * len(env.batch_size)
    if not layout.actions:
        raise UsageError("the env has no action_spec")

    def group_of(path: Path) -> Path:
        return next((path[:n] for n in range(len(path)) if path[:n] in layout.groups), ())

    found = []
    for group in dict.fromkeys(map(group_of, layout.actions)):
        if len(layout.groups.get(group, ())) > 1:
            raise UsageError(f"the group {show(group)} must have one dimension of agents, not more")
        hidden = {*_unseen_masks(env, image_layout), LOST, *([(*group, "mask")] if group else [])}
        observations, actions = (
            {
                path: spec[first].to("cpu")
                for path, spec in role.items()
                if not group or group_of(path) == group
            }
            for role in (layout.observations, layout.actions)
        )
        visible = {
            p: s
            for p, s in observations.items()
            if p not in hidden and not isinstance(s, NonTensor)
        }
        if not visible:
            raise UsageError("the env has no observation that a network can read")
        rewards = [path for path in layout.rewards if group_of(path) == group]
        rewards = rewards or [path for path in layout.rewards if not group_of(path)]
        agents = layout.groups[group][0] if group else None
        sizes = [layout.rewards[path][first].shape.numel() for path in rewards]
        if sizes not in ([1], [agents]):
            raise UsageError(f"each agent needs one reward, but the env has {env.full_reward_spec}")
        flags = group if group in layout.flag_groups else layout.ends[0][:-1]
        masks = {path: mask for path, mask in env._action_masks.items() if path in actions}
        own = actions if group else {p: s for p, s in actions.items() if not group_of(p)}
        specs = EnvSpecs(visible, own, masks, group, agents, rewards[0], flags, image_layout)
        specs._layout = layout
        found.append(specs)
    state = {path: spec for specs in found for path, spec in specs.observations.items()}
    if ("state",) in layout.observations and any(specs.group for specs in found):
        state = {("state",): layout.observations["state",][first].to("cpu")}
    for specs in found:
        specs.state = state
    check_layout(image_layout, [(specs.observations, specs.agent_dims) for specs in found])
    return found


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

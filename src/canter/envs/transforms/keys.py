"""Transforms that name, drop or link entries without changing their values."""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Key, Path, as_key, as_path, leaves, show
from canter.data.specs import TensorSpec
from canter.envs._layout import FLAGS, LOST
from canter.envs._masks import Mask, mask_paths, match_masks, named_masks
from canter.envs.base import EnvBase
from canter.envs.transforms._rewrite import Rewrite
from canter.envs.transforms.base import Keys
from canter.envs.transforms.env import TransformedEnv


class RenameTransform(Rewrite):
    """Renames `in_keys` to `out_keys`. The env's `in_keys_inv` are given as `out_keys_inv`.

    >>> from canter.envs import GymEnv, RenameTransform
    >>> env = GymEnv("CartPole-v1").append_transform(RenameTransform(["observation"], ["state"]))
    >>> env.observation_keys
    ['state']
    """

    def __init__(
        self,
        in_keys: Keys,
        out_keys: Keys,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
        create_copy: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.create_copy = create_copy
        self._removed = [] if create_copy else [source for source, _ in self._pairs]

    def _attach(self) -> None:
        for source, target in self._pairs:
            read_back = source in self.parent._step_layout.states and not self.create_copy
            if read_back and as_key(source) not in self.in_keys_inv:
                self.in_keys_inv.append(as_key(source))
                self.out_keys_inv.append(as_key(target))
        super()._attach()

    def _apply_transform(self, obs: Tensor) -> Tensor:
        return obs

    _inv_apply_transform = _apply_transform  # type: ignore[assignment]

    def _spec_of(self, spec: TensorSpec) -> TensorSpec:
        return spec.clone()

    def _masks(self, masks: dict[Path, Mask]) -> dict[Path, Mask]:
        actions, observations = dict(self._pairs_inv), dict(self._pairs)
        return {actions.get(a, a): mask.renamed(observations) for a, mask in masks.items()}


class ExcludeTransform(Rewrite):
    """Drops entries, or whole groups of them.

    >>> from canter.envs import ExcludeTransform, GymEnv
    >>> env = GymEnv("Blackjack-v1").append_transform(ExcludeTransform(("observation", "2")))
    >>> env.observation_keys
    [('observation', '0'), ('observation', '1')]
    """

    def __init__(self, *excluded_keys: Key) -> None:
        super().__init__()
        self.excluded_keys = [as_key(key) for key in excluded_keys]
        self._removed = [as_path(key) for key in excluded_keys]

    def _attach(self) -> None:
        layout = self.parent._step_layout
        known = layout.carried | layout.rewards
        self._removed = []
        for key in self.excluded_keys:
            inside = [path for path in known if path[: len(as_path(key))] == as_path(key)]
            self._require([] if inside else [key], known, "an observation or reward")
            self._removed += inside
        super()._attach()


class SelectTransform(Rewrite):
    """Drops all but these entries or groups, the flags, and what the env reads back.

    The rewards stay with `keep_rewards`. In stored steps, it also keeps these under `"next"`.

    >>> from canter.envs import GymEnv, SelectTransform
    >>> env = GymEnv("Blackjack-v1").append_transform(SelectTransform(("observation", "2")))
    >>> env.observation_keys
    [('observation', '2')]
    """

    def __init__(self, *selected_keys: Key, keep_rewards: bool = True) -> None:
        super().__init__()
        self.selected_keys, self.keep_rewards = [as_key(key) for key in selected_keys], keep_rewards

    def _is_selected(self, path: Path) -> bool:
        return any(path[: len(own)] == own for own in map(as_path, self.selected_keys))

    def _attach(self) -> None:
        layout = self.parent._step_layout
        known = layout.carried | layout.rewards | layout.actions
        for key in self.selected_keys:
            is_known = any(path[: len(as_path(key))] == as_path(key) for path in known)
            self._require([] if is_known else [key], known, "an entry")
        optional = layout.observations | ({} if self.keep_rewards else layout.rewards)
        kept = {LOST, *layout.states}
        self._removed = [p for p in optional if not self._is_selected(p) and p not in kept]
        super()._attach()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        always = {*FLAGS, *["reward"] * self.keep_rewards}
        paths = [
            path
            for path in leaves(tensordict)
            if self._is_selected(path)
            or path[-1] in always
            or (path[0] == "next" and self._is_selected(path[1:]))
        ]
        return tensordict.select(*paths)


class ActionMask(Rewrite):
    """Makes random actions, and `action_spec.rand()`, obey the observation `mask_key`.

    Either key may be that of a group. With no action called "action", the mask is for all actions.
    A learned policy obeys it through `MaskedCategorical`.

    >>> from canter.envs import ActionMask, GymEnv
    >>> env = GymEnv("CartPole-v1").append_transform(ActionMask())
    Traceback (most recent call last):
    canter._errors.UsageError: ActionMask needs "action_mask", which is not an observation ...
    """

    def __init__(self, action_key: Key = "action", mask_key: Key = "action_mask") -> None:
        super().__init__()
        self.action_key, self.mask_key = as_key(action_key), as_key(mask_key)

    def _attach(self) -> None:
        layout = self.parent._step_layout
        place, key = as_path(self.action_key), as_path(self.mask_key)
        if place[-1] == "action" and not any(p[: len(place)] == place for p in layout.actions):
            place = place[:-1]
        for path, known, what in (
            (place, layout.actions, "an action"),
            (key, layout.observations, "an observation"),
        ):
            if not any(own[: len(path)] == path for own in known):
                self._require([path or self.action_key], known, what)
        self._found = match_masks(layout, place, key)

    def _masks(self, masks: dict[Path, Mask]) -> dict[Path, Mask]:
        return masks | self._found

    def _bind(self, now: object, next: object) -> Any:
        return self.parent._bind(now, next)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict


def with_masks(env: EnvBase) -> EnvBase:
    """`env` with an `ActionMask` for each observation that is a mask by its name."""
    layout = env._step_layout
    used = mask_paths(env._action_masks)
    unused = [path for path in layout.observations if path not in used]
    for key, place in named_masks(unused, layout.actions).items():
        found = match_masks(layout, place, key)
        if twice := found.keys() & env._action_masks.keys():
            other = env._action_masks[min(twice)].paths[0]
            if other in used:  # the env's own choice stands
                continue
            raise UsageError(
                f"{show(min(twice))} has two masks, {show(other)} and {show(key)}: rename one"
            )
        env = TransformedEnv(env, ActionMask(place or "action", key))
    return env

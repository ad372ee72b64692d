"""Transforms that name, drop or link entries without changing their values."""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Key, Path, as_key, as_path, show
from canter.data.specs import TensorSpec
from canter.data.specs.discrete import Choice
from canter.envs.transforms._rewrite import Rewrite
from canter.envs.transforms.base import Keys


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

    def _spec_of(self, spec: Any) -> TensorSpec:
        return spec.clone()

    def _masks(self, masks: dict[Path, Path]) -> dict[Path, Path]:
        actions, observations = dict(self._pairs_inv), dict(self._pairs)
        return {actions.get(a, a): observations.get(mask, mask) for a, mask in masks.items()}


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


class ActionMask(Rewrite):
    """Makes random actions, and `action_spec.rand()`, obey the observation `mask_key`.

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
        self._require([self.action_key], layout.actions, "an action")
        self._require([self.mask_key], layout.observations, "an observation")
        spec = layout.actions[as_path(self.action_key)]
        if not isinstance(spec, Choice):
            raise UsageError(
                f"{show(self.action_key)} must be Categorical or OneHot to be masked, not {spec}"
            )
        spec._fit(layout.observations[as_path(self.mask_key)].zero())

    def _masks(self, masks: dict[Path, Path]) -> dict[Path, Path]:
        return masks | {as_path(self.action_key): as_path(self.mask_key)}

    def _bind(self, now: Any, next: Any) -> Any:
        return self.parent._bind(now, next)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict

"""Policies that take the action of the highest value."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor

from canter._capture import require
from canter._errors import NonFiniteError, UsageError
from canter._keys import Key, as_key, as_keys, sibling
from canter.data import Categorical, OneHot
from canter.data.specs.base import TensorSpec
from canter.modules._sampling import required
from canter.modules.actors import Chain, _as_composite, action_spec_of
from canter.modules.distributions import masked


def action_space_of(space: Any, key: Key = "action") -> str:
    """Either "categorical" or "one_hot", from a name or a spec."""
    space = action_spec_of(space, key)
    if isinstance(space, OneHot | Categorical):
        return "one_hot" if isinstance(space, OneHot) else "categorical"
    if isinstance(space, str) and space in ("categorical", "one_hot", "one-hot"):
        return space.replace("-", "_")
    raise UsageError(
        'action_space must be "categorical" or "one_hot", or a Categorical or OneHot spec, '
        f"not {space!r}"
    )


class QValueModule(TensorDictModuleBase):
    """Reads `"action_value"`, and writes the best `"action"` and its `"chosen_action_value"`.

    `action_space` is `"categorical"` or `"one_hot"`, or follows from `spec`. With
    `action_mask_key`, only actions where that entry is true are chosen, and the others get the
    lowest finite value.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.modules import QValueModule
    >>> greedy = QValueModule("categorical", action_mask_key="legal")
    >>> values, legal = torch.tensor([1.0, 100, 3]), torch.tensor([True, False, True])
    >>> greedy(TensorDict(action_value=values, legal=legal))["action"]
    tensor(2)
    """

    def __init__(
        self,
        action_space: Any = None,
        action_value_key: Key | None = None,
        action_mask_key: Key | None = None,
        out_keys: Sequence[Key] | None = None,
        *,
        spec: TensorSpec | None = None,
        safe: bool = False,
    ) -> None:
        super().__init__()
        self.action_value_key = as_key(action_value_key or "action_value")
        self.action_mask_key = action_mask_key and as_key(action_mask_key)
        self.in_keys = [self.action_value_key, *as_keys(action_mask_key)]
        self.out_keys = as_keys(out_keys or ["action", self.in_keys[0], "chosen_action_value"])
        if len(self.out_keys) != 3:
            raise ValueError("out_keys must name the action, all values, and the chosen value")
        self.action_key, _, self._chosen_key = self.out_keys
        given = [x for x in (action_space, spec) if x is not None]
        if len(spaces := {action_space_of(x, self.action_key) for x in given}) != 1:
            raise UsageError("give an action_space or a spec; if both, they must agree")
        self.action_space = spaces.pop()
        self.spec, self.safe = _as_composite(spec, self.action_key, safe), safe
        own = action_spec_of(given[-1], self.action_key)
        self._options = getattr(own, "n", None)
        self._shape = own.shape if isinstance(own, Categorical) else None

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._choose(tensordict, required(tensordict, self.action_value_key))

    def _choose(self, tensordict: TensorDictBase, values: Tensor) -> TensorDictBase:
        legal = values
        if self._options not in (None, values.shape[-1]):
            raise ValueError(f"there are {self._options} actions, but {values.shape[-1]} values")
        if self.action_mask_key is not None:
            legal = masked(values, required(tensordict, self.action_mask_key))
        best, index = legal.max(-1, keepdim=True)
        error = NonFiniteError("the action values are NaN: check the inputs and the weights")
        require(~best.isnan(), error)
        if self.action_space == "one_hot":
            action = (index == torch.arange(values.shape[-1], device=index.device)).long()
        else:
            action = index if _ends_in_one(self._shape, index.shape[:-1]) else index.squeeze(-1)
        if self.action_mask_key is not None:
            values = legal.clamp(min=torch.finfo(legal.dtype).min)
        tensordict.set(self.out_keys[1], values)
        return tensordict.set(self.action_key, action).set(self._chosen_key, best)


def _ends_in_one(spec: torch.Size | None, batch: torch.Size) -> bool:
    """Whether the spec has a last dimension of 1 that is not the batch's own."""
    return spec is not None and spec[-1:] == (1,) and batch[-len(spec) :] != spec


class QValueActor(Chain):
    """A network that gives each action a value, followed by a `QValueModule`.

    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import QValueActor
    >>> env = GymEnv("CartPole-v1")
    >>> actor = QValueActor(nn.Linear(4, 2), spec=env.action_spec)
    >>> env.rollout(5, actor)["action_value"].shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        module: Callable[..., object],
        *,
        in_keys: Key | Sequence[Key] | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
        action_space: str | TensorSpec | None = None,
        action_value_key: Key | None = None,
        action_key: Key | None = None,
        chosen_action_value_key: Key | None = None,
        action_mask_key: Key | None = None,
    ) -> None:
        values = action_value_key or "action_value"
        writes = [action_key or "action", values, chosen_action_value_key or "chosen_action_value"]
        head = QValueModule(action_space, values, action_mask_key, writes, spec=spec, safe=safe)
        self._join(module, in_keys, head)

    def _join(self, module: Any, in_keys: Key | Sequence[Key] | None, head: QValueModule) -> None:
        if not isinstance(module, TensorDictModuleBase):
            module = TensorDictModule(
                module, as_keys(in_keys or "observation"), [head.action_value_key]
            )
        elif head.action_value_key not in module.out_keys:
            raise KeyError(f"the module writes {module.out_keys}, not {head.action_value_key!r}")
        super().__init__(module, head)
        self.action_space, self.spec, self.safe = head.action_space, head.spec, head.safe


class DistributionalQValueModule(QValueModule):
    """A `QValueModule` for logits [..., atoms, actions] over the returns in `support`.

    It picks the action of the highest mean, and leaves log-probabilities as `"action_value"`.
    `support` rises in equal steps.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.modules import DistributionalQValueModule
    >>> greedy = DistributionalQValueModule("categorical", torch.tensor([0.0, 10.0]))
    >>> greedy(TensorDict(action_value=torch.tensor([[0.0, 9], [0, 0]])))["chosen_action_value"]
    tensor([5.])
    """

    support: Tensor

    def __init__(
        self,
        action_space: str | TensorSpec | None,
        support: Tensor,
        action_value_key: Key | None = None,
        action_mask_key: Key | None = None,
        out_keys: Sequence[Key] | None = None,
        *,
        spec: TensorSpec | None = None,
        safe: bool = False,
    ) -> None:
        if out_keys is not None and len(out_keys) == 2:
            out_keys = [*out_keys, sibling(out_keys[0], "chosen_action_value")]
        super().__init__(
            action_space, action_value_key, action_mask_key, out_keys, spec=spec, safe=safe
        )
        steps = support.diff() if support.ndim == 1 else support.new_empty(0)
        if not len(steps) or steps[0] <= 0 or not torch.allclose(steps, steps[0], rtol=1e-3):
            raise UsageError("support must be two or more returns that rise in equal steps")
        self.register_buffer("support", support.to(torch.get_default_dtype(), copy=True))

    def log_probs(self, logits: Tensor) -> Tensor:
        if logits.shape[-2:-1] != self.support.shape:
            raise ValueError(
                f"expected [..., {len(self.support)} atoms, actions], got {list(logits.shape)}"
            )
        return logits.log_softmax(-2)

    def means(self, log_probs: Tensor) -> Tensor:
        return (log_probs.exp() * self.support[:, None]).sum(-2)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        log_probs = self.log_probs(required(tensordict, self.action_value_key))
        return self._choose(tensordict, self.means(log_probs)).set(self.out_keys[1], log_probs)


class DistributionalQValueActor(QValueActor):
    """A network of logits [..., atoms, actions], followed by a `DistributionalQValueModule`.

    >>> import torch
    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, DistributionalQValueActor
    >>> env, support = GymEnv("CartPole-v1"), torch.linspace(0, 100, 51)
    >>> actor = DistributionalQValueActor(MLP(4, (51, 2)), support, spec=env.action_spec)
    >>> env.rollout(5, actor)["action_value"].shape
    torch.Size([5, 51, 2])
    """

    def __init__(
        self,
        module: Callable[..., object],
        support: Tensor,
        in_keys: Key | Sequence[Key] | None = None,
        spec: TensorSpec | None = None,
        safe: bool = False,
        *,
        action_space: str | TensorSpec | None = None,
        action_value_key: Key = "action_value",
        action_mask_key: Key | None = None,
    ) -> None:
        head = DistributionalQValueModule(
            action_space, support, action_value_key, action_mask_key, spec=spec, safe=safe
        )
        self._join(module, in_keys, head)

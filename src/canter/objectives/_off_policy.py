"""What the losses share that learn action values from replayed steps."""

import dataclasses
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Key, as_path, show
from canter.modules._sampling import required
from canter.objectives._base import shaped
from canter.objectives._ensemble import Ensemble
from canter.objectives._networks import checked, duplicate, read, shared_names
from canter.objectives.common import DISTANCES, LossModule, ValueEstimators, distance, one_of


class OffPolicyLoss(LossModule):
    """Values keep a last dimension of 1, as rewards do. Those of an ensemble have one in front."""

    @dataclasses.dataclass
    class _AcceptedKeys:
        action: Key = "action"
        value: Key = "state_value"
        state_action_value: Key = "state_action_value"
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"
        priority: Key = "td_error"
        priority_weight: Key = "priority_weight"

    actor_network: Any
    qvalue_network: Any

    def __init__(self, loss_function: str, reduction: str | None, weights: bool | str) -> None:
        super().__init__(reduction=reduction)
        self.loss_function = one_of("loss_function", loss_function, DISTANCES)
        if weights not in (True, False, "auto"):
            raise UsageError(f'use_prioritized_weights is True, False or "auto", not {weights!r}')
        self.use_prioritized_weights = weights
        self._actors_only: tuple[str, ...] = ()  # parameters of a critic that it does not train

    def _set_networks(self, actor: Any, critics: Any, count: int, separate_losses: bool) -> None:
        self.actor_network = checked(actor, "actor_network")
        self.qvalue_network, self.num_qvalue_nets = Ensemble.of(critics, count, actor), count
        if separate_losses:
            self._actors_only = shared_names(self.qvalue_network[0], actor)

    def _make_targets(self, **delayed: bool) -> None:
        """Add `target_<name>` for each delayed network. What they share, their copies share."""
        memo: dict[int, Any] = {}
        for name in [name for name, wanted in delayed.items() if wanted]:
            target = duplicate(getattr(self, name), memo).requires_grad_(False)
            self.add_module(f"target_{name}", target)

    def _target(self, name: str) -> Any:
        """The target of a network, which is the network itself if it is not delayed."""
        return self._modules[f"target_{name}" if f"target_{name}" in self._modules else name]

    def make_value_estimator(
        self, value_type: ValueEstimators | None = None, **hyperparams: Any
    ) -> Self:
        if value_type and ValueEstimators(value_type).value in ("GAE", "VTrace"):
            raise UsageError(f"{type(self).__name__} takes TD0, TD1 or TDLambda, not {value_type}")
        return super().make_value_estimator(value_type, **hyperparams)

    def _act(self, actor: Any, batch: TensorDictBase) -> Tensor:
        with set_interaction_type(InteractionType.DETERMINISTIC):
            return read(actor, batch, self.tensor_keys.action)

    def _q(
        self, critic: Any, batch: TensorDictBase, action: Tensor, held: Any = False, **options: Any
    ) -> Tensor:
        """Q(s, action) from one critic, or from each member of an ensemble."""
        keys = self.tensor_keys
        if keys.action not in critic.in_keys:
            raise KeyError(
                f"the critic reads {critic.in_keys}, but not the action {show(keys.action)}: "
                "add it to its in_keys, or use set_keys(action=...)"
            )
        arguments = (batch, keys.state_action_value, {keys.action: action}, held)
        if isinstance(critic, Ensemble):
            return column(critic.read(*arguments, **options), batch.ndim + 1)
        return column(read(critic, *arguments), batch.ndim)

    def _stored_q(self, critic: Any, batch: TensorDictBase) -> Tensor:
        """Q(s, a) of the action that was taken, to train the critic on."""
        action = required(batch, self.tensor_keys.action).detach()
        return self._q(critic, batch, action, self._actors_only)

    def _returns(self, batch: TensorDictBase, next_value: Tensor) -> Tensor:
        """r + gamma V(s'), or what the estimator makes of them."""
        key = ("next", *as_path(self.tensor_keys.reward))
        next_value = shaped(next_value, required(batch, key).shape, "the value of the next step")
        target = self.value_estimator.value_estimate(batch, next_value=next_value)
        return column(target.detach(), batch.ndim)

    def _bellman(
        self, q: Tensor, target: Tensor, batch: TensorDictBase, out: TensorDictBase, power: int
    ) -> Tensor:
        """The term of critics `q`, [members, ...], summed over them.

        The largest of their errors, to the given power, is written into `out` as the priority.
        """
        error = q - shaped(target, q.shape[1:], "the critic's target")
        worst = error.detach().abs().amax(0)
        out.set(
            self.tensor_keys.priority, self._per_row(worst if power == 1 else worst**power, batch)
        )
        return self._term(distance(error, self.loss_function).sum(0), batch)


def column(values: Tensor, batch_dims: int) -> Tensor:
    """`values` with a last dimension of 1."""
    is_column = values.ndim > batch_dims and values.shape[-1] == 1
    return values if is_column else values.unsqueeze(-1)


def chosen(values: Tensor, action: Tensor, space: str, key: Key) -> Tensor:
    """Of `values`, [members, ..., actions], those of the action taken: [members, ..., 1]."""
    if space == "one_hot":
        if action.shape != values.shape[1:]:
            raise ValueError(
                f"{show(key)} has shape {list(action.shape)}, where a one-hot action has "
                f'{list(values.shape[1:])}; indices need action_space="categorical"'
            )
        index = action.to(torch.float32).argmax(-1, keepdim=True)
    else:
        index = shaped(action, torch.Size((*values.shape[1:-1], 1)), key).long()
    return values.gather(-1, index.expand(len(values), *index.shape))

"""What the losses share that learn action values from replayed steps."""

import dataclasses
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Key, align, as_path, show
from canter.modules._sampling import required
from canter.objectives._base import shaped
from canter.objectives._ensemble import Ensemble
from canter.objectives._equations import (
    distance,
)
from canter.objectives._networks import (
    Critics,
    Frozen,
    Network,
    checked,
    duplicate,
    eval_mode,
    freeze,
    read,
)
from canter.objectives.common import DISTANCES, LossModule, ValueEstimators, one_of
from canter.objectives.value import TD0Estimator

Term = tuple[Tensor, dict[str, Tensor]]  # with its diagnostics


class Errors:
    """Takes each critic's error, [critics, *batch], where the batch would take the largest."""

    each: Tensor

    def largest(self) -> dict[str, Tensor]:
        return {"td_error": self.each.amax(0)}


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

    _td_error_power = 2
    actor_network: Network
    qvalue_network: Network

    def __init__(self, loss_function: str, reduction: str | None, weights: bool | str) -> None:
        super().__init__(reduction=reduction)
        self.loss_function = one_of("loss_function", loss_function, DISTANCES)
        if weights not in (True, False, "auto"):
            raise UsageError(f'use_prioritized_weights is True, False or "auto", not {weights!r}')
        self.use_prioritized_weights = weights
        self.separate_losses = False

    def _set_networks(
        self, actor: Network, critics: Critics, count: int, separate_losses: bool
    ) -> None:
        self.actor_network = checked(actor, "actor_network")
        self.qvalue_network, self.num_qvalue_nets = Ensemble.of(critics, count, actor), count
        self.separate_losses = separate_losses

    def _make_targets(self, **delayed: bool) -> None:
        """Add `target_<name>` for each delayed network. What they share, their copies share."""
        memo: dict[int, object] = {}
        for name in [name for name, wanted in delayed.items() if wanted]:
            target = freeze(duplicate(getattr(self, name), memo))
            self.add_module(f"target_{name}", target)

    def _target(self, name: str) -> Any:
        """The target of a network, which is the network itself if it is not delayed."""
        return self._modules[f"target_{name}" if f"target_{name}" in self._modules else name]

    def _as_targets(self, *names: str) -> eval_mode:
        """A block in which those networks that are their own targets are in eval mode too."""
        own = self._modules
        return eval_mode(*[own[name] for name in names if f"target_{name}" not in own])

    def make_value_estimator(
        self, value_type: ValueEstimators | None = None, **hyperparams: object
    ) -> Self:
        if value_type and ValueEstimators(value_type).value in ("GAE", "VTrace"):
            raise UsageError(f"{type(self).__name__} takes TD0, TD1 or TDLambda, not {value_type}")
        return super().make_value_estimator(value_type, **hyperparams)

    def _follow_action_key(self, critic: Network) -> None:
        """Take the key of the action that the actor writes for the critic, which may be nested."""
        written = [key for key in self.actor_network.out_keys if as_path(key)[-1] == "action"]
        if len(read := [key for key in written if key in critic.in_keys]) == 1:
            self.set_keys(action=read[0])

    def _act(self, actor: Network, batch: TensorDictBase) -> Tensor:
        with set_interaction_type(InteractionType.DETERMINISTIC):
            return read(actor, batch, self.tensor_keys.action)

    def _q(
        self,
        critic: Network,
        batch: TensorDictBase,
        action: Tensor,
        stop_gradient: Frozen = None,
        **options: Any,
    ) -> Tensor:
        """Q(s, action) from one critic, or from each member of an ensemble."""
        keys = self.tensor_keys
        if keys.action not in critic.in_keys:
            raise KeyError(
                f"the critic reads {critic.in_keys}, but not the action {show(keys.action)}: "
                "add it to its in_keys, or use set_keys(action=...)"
            )
        arguments = (batch, keys.state_action_value, {keys.action: action}, stop_gradient)
        if isinstance(critic, Ensemble):
            return column(critic.read(*arguments, **options), batch.ndim + 1)
        return column(read(critic, *arguments), batch.ndim)

    def _stored_q(self, critic: Network, batch: TensorDictBase) -> Tensor:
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
        self, q: Tensor, target: Tensor, batch: TensorDictBase, out: TensorDictBase | Errors
    ) -> Tensor:
        """The term of a critic, or the sum of those of an ensemble.

        Their largest error, to `_td_error_power`, is written into `out` as the priority.
        """
        several = "qvalue_network" in self._modules
        error = q - shaped(target, q.shape[several:], "the critic's target")
        loss, kind = distance(error, self.loss_function), f"l{self._td_error_power}"
        size = loss.detach() if kind == self.loss_function else distance(error.detach(), kind)
        self._write_errors(size if several else size[None], batch, out)
        return self._term(loss.sum(0) if several else loss, batch)

    def _write_errors(
        self, errors: Tensor, batch: TensorDictBase, out: TensorDictBase | Errors
    ) -> None:
        if isinstance(out, Errors):
            out.each = torch.stack([self._per_row(own, batch) for own in errors])
        else:
            largest = errors.amax(0) if len(errors) > 1 else errors[0]
            out.set(self.tensor_keys.priority, self._per_row(largest, batch))

    def _atoms_returned(self, batch: TensorDictBase, atoms: Tensor) -> Tensor:
        """r + gamma z, for each of the next step's `atoms` along their last dimension."""
        if not isinstance(self.value_estimator, TD0Estimator):
            raise UsageError(f"{type(self).__name__} takes only TD0; for more steps, use MultiStep")
        gamma, reward, _, terminated = self.value_estimator._outcome(batch)
        reward = shaped(reward, atoms[..., :1].shape, self.tensor_keys.reward)
        return reward + (align(gamma, atoms) * atoms).where(~align(terminated, atoms), 0)


def column(values: Tensor, batch_dims: int) -> Tensor:
    """`values` with a last dimension of 1."""
    is_column = values.ndim > batch_dims and values.shape[-1] == 1
    return values if is_column else values.unsqueeze(-1)


def chosen(values: Tensor, action: Tensor, space: str, key: Key, members: int = 0) -> Tensor:
    """The `values` of the action taken. Their first `members` dimensions are an ensemble's."""
    shape = values.shape[members:]
    if space == "one_hot":
        if action.shape != shape:
            raise ValueError(
                f"{show(key)} has shape {list(action.shape)}, where a one-hot action has "
                f'{list(shape)}; indices need action_space="categorical"'
            )
        index = action.to(torch.float32).argmax(-1, keepdim=True)
    elif action.is_floating_point():
        raise ValueError(f"{show(key)} holds floats, but a categorical action is an index")
    else:
        index = shaped(action, torch.Size((*shape[:-1], 1)), key).long()
    return values.gather(-1, index.expand(*values.shape[:-1], 1) if members else index)

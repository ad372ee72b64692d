"""The class that every loss derives from, with the one reducer."""

import enum
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from canter._errors import nearest
from canter._keys import Key, align, show
from canter.objectives._base import Keyed, fill_padding, real_rows
from canter.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator


class ValueEstimators(enum.Enum):
    """The kinds of estimator that `LossModule.make_value_estimator` makes."""

    TD0 = "TD0"
    TD1 = "TD1"
    TDLambda = "TDLambda"
    GAE = "GAE"


_ESTIMATORS: dict[ValueEstimators, tuple[Any, dict[str, float]]] = {
    ValueEstimators.TD0: (TD0Estimator, {"gamma": 0.99}),
    ValueEstimators.TD1: (TD1Estimator, {"gamma": 0.99}),
    ValueEstimators.TDLambda: (TDLambdaEstimator, {"gamma": 0.99, "lmbda": 0.95}),
    ValueEstimators.GAE: (GAE, {"gamma": 0.99, "lmbda": 0.95}),
}
DISTANCES = ("l1", "l2", "smooth_l1")


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(
            f"{name} must be one of {choices}, not {value!r}{nearest(str(value), choices)}"
        )
    return value


def distance(error: Tensor, kind: str) -> Tensor:
    """The penalty for each error. "l2" is its square, not halved."""
    if kind == "smooth_l1":
        return smooth_l1_loss(error, torch.zeros_like(error), reduction="none")
    return error.square() if kind == "l2" else error.abs()


def shaped(value: Tensor, shape: torch.Size, key: Key) -> Tensor:
    """`value` in `shape`, which it may differ from only by a last dimension of 1."""
    if value.shape == shape:
        return value
    if value.shape == (*shape, 1) or (*value.shape, 1) == shape:
        return value.reshape(shape)
    raise ValueError(f"{show(key)} has shape {list(value.shape)}, where {list(shape)} is needed")


class LossModule(Keyed):
    """A loss: `forward` takes a batch, and returns a TensorDict.

    Entries whose names start with "loss" are the terms to add up and minimise. The others are
    diagnostics. `<name>_params` gives the parameters of the submodule `<name>`.

    >>> from tensordict import TensorDict
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.objectives import LossModule
    >>> class Imitation(LossModule):
    ...     def __init__(self, network):
    ...         super().__init__()
    ...         self.network = network
    ...     def forward(self, batch):
    ...         batch = self.fill_padding(batch)
    ...         error = self.network(batch["observation"]) - batch["action"]
    ...         return TensorDict(loss=self.reduce(error.square(), batch))
    >>> Imitation(nn.Linear(3, 1))(GymEnv("Pendulum-v1").rollout(5))["loss"].shape
    torch.Size([])
    """

    default_value_estimator: ClassVar[ValueEstimators] = ValueEstimators.TD0

    def __init__(self, *, reduction: str | None = None) -> None:
        super().__init__()
        self.reduction = one_of("reduction", reduction or "mean", ("mean", "sum", "none"))
        self._estimator: list[Any] = []  # in a list, so that its critic is no second submodule

    def reduce(self, loss: Tensor, batch: TensorDictBase, present: Tensor | None = None) -> Tensor:
        """Turn one loss for each element into a term, as `reduction` says.

        Dimensions after the batch's are averaged, over the elements where `present` is true.
        Each row is weighted by `"priority_weight"`, and padding counts for nothing.
        """
        return _reduce(loss, batch, present, self.reduction, batch.get("priority_weight", None))

    def _average(self, value: Tensor, batch: TensorDictBase, present: Tensor | None) -> Tensor:
        """A diagnostic: the plain mean over the real rows."""
        return _reduce(value.detach(), batch, present, "mean", None)

    fill_padding = staticmethod(fill_padding)

    def _in_order(self, batch: TensorDictBase) -> TensorDictBase:
        """Add what must be worked out while the steps are still in order."""
        return batch

    @property
    def value_estimator(self) -> Any:
        if not self._estimator:
            self.make_value_estimator()
        return self._estimator[0]

    def make_value_estimator(
        self, value_type: ValueEstimators | None = None, **hyperparams: Any
    ) -> Self:
        """Choose how this loss estimates returns, and with which `gamma` and `lmbda`."""
        kind, defaults = _ESTIMATORS[ValueEstimators(value_type or self.default_value_estimator)]
        critic = getattr(self, "critic_network", None)
        self._estimator = [kind(**(defaults | {"value_network": critic} | hyperparams))]
        return self.set_keys()

    def set_keys(self, **keys: Key | None) -> Self:
        super().set_keys(**keys)
        for estimator in self._estimator:
            own = vars(self.tensor_keys)
            estimator.set_keys(
                **{name: own[name] for name in vars(estimator.tensor_keys) if name in own}
            )
        return self

    def __getattr__(self, name: str) -> Any:
        module = self.__dict__.get("_modules", {}).get(name.removesuffix("_params"))
        if name.endswith("_params") and isinstance(module, nn.Module):
            return TensorDict.from_module(module, as_module=True)
        return super().__getattr__(name)


def _reduce(
    loss: Tensor, batch: TensorDictBase, present: Tensor | None, how: str, weight: Tensor | None
) -> Tensor:
    size = batch.batch_size
    if loss.shape[: len(size)] != size:
        raise ValueError(f"a loss of shape {list(loss.shape)} does not fit a batch of {list(size)}")
    real = real_rows(batch)
    if real is None and weight is None and present is None and how == "mean":
        return loss.mean()
    if present is not None:
        present = align(present, loss).expand_as(loss)
        count = present.reshape(*size, -1).sum(-1)
        loss = loss.where(present, 0).reshape(*size, -1).sum(-1) / count.clamp(min=1)
        real = count > 0 if real is None else real & (count > 0)
    elif loss.shape != size:
        loss = loss.reshape(*size, -1).mean(-1)
    if weight is not None:
        loss = loss * shaped(weight, size, "priority_weight")
    if real is not None:
        loss = loss.where(real, 0)
    if how == "mean":
        return loss.mean() if real is None else loss.sum() / real.sum().clamp(min=1)
    return loss.sum() if how == "sum" else loss

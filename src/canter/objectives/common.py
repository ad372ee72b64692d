"""The class that every loss derives from, with the one reducer."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter._errors import nearest
from canter._keys import MASK, Key, align, show, sibling, unchecked
from canter.data.specs.base import Device
from canter.objectives._base import Keyed, fill_padding, real_rows, shaped
from canter.objectives._broadcasts import call_checked, check_term
from canter.objectives._calls import Calls
from canter.objectives._functional import delayed_weights, stacked_weights, weights_of
from canter.objectives._networks import duplicate, freeze
from canter.objectives._targets import set_targets_to_eval
from canter.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace


class ValueEstimators(enum.Enum):
    """The kinds of estimator that `LossModule.make_value_estimator` makes."""

    TD0 = "TD0"
    TD1 = "TD1"
    TDLambda = "TDLambda"
    GAE = "GAE"
    VTrace = "VTrace"


_ESTIMATORS: dict[ValueEstimators, tuple[Any, dict[str, float]]] = {
    ValueEstimators.TD0: (TD0Estimator, {"gamma": 0.99}),
    ValueEstimators.TD1: (TD1Estimator, {"gamma": 0.99}),
    ValueEstimators.TDLambda: (TDLambdaEstimator, {"gamma": 0.99, "lmbda": 0.95}),
    ValueEstimators.GAE: (GAE, {"gamma": 0.99, "lmbda": 0.95}),
    ValueEstimators.VTrace: (VTrace, {"gamma": 0.99}),
}
DISTANCES = ("l1", "l2", "smooth_l1")
_CAPTURED = ("forward", "actor_loss", "value_loss", "qvalue_loss", "qvalue_v2_loss", "q_loss")
# Of converted networks. `to_module` replaces a network's tensors, and these must outlast that.
_WEIGHTS: WeakKeyDictionary[nn.Module, dict[str, TensorDictBase]] = WeakKeyDictionary()


def default_value_kwargs(value_type: ValueEstimators) -> dict[str, float]:
    """The `gamma`, and any `lmbda`, that a loss gives an estimator of that kind by default."""
    return dict(_ESTIMATORS[ValueEstimators(value_type)][1])


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(
            f"{name} must be one of {choices}, not {value!r}{nearest(str(value), choices)}"
        )
    return value


def _capturing(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(loss: "LossModule", tensordict: TensorDictBase) -> object:
        if torch.compiler.is_compiling() or not loss.captures:
            return method(loss, tensordict)
        is_ours = type(loss).__module__.startswith(__package__)
        return loss._calls(loss, method, tensordict) if is_ours else method(loss, tensordict)

    return call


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

    captures = True  # whether a built-in loss that a loop keeps training on gets compiled
    _unguarded = ("_calls",)
    _tuning = "Losses"
    default_value_estimator: ClassVar[ValueEstimators] = ValueEstimators.TD0

    _td_error_power: ClassVar[int] = 1  # what it writes as "td_error" is the error to this power
    _overridden: ClassVar[tuple[str, ...]] = ()  # the terms' methods that are not this package's

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        methods = {name: getattr(cls, name) for name in dir(cls) if name.startswith("loss")}
        for name in _CAPTURED if cls.__module__.startswith(__package__) else ():
            if name in vars(cls):
                setattr(cls, name, _capturing(vars(cls)[name]))
        cls._overridden = tuple(
            name
            for name, method in methods.items()
            if callable(method) and not getattr(method, "__module__", "").startswith(__package__)
        )

    def __init__(self, *, reduction: str | None = None) -> None:
        super().__init__()
        self.reduction = one_of("reduction", reduction or "mean", ("mean", "sum", "none"))
        self.use_prioritized_weights: bool | str = "auto"
        self._estimator: list[Any] = []  # in a list, so that its critic is no second submodule
        self._calls = Calls()
        self._converted: dict[str, list[Tensor]] = {}  # each network's weights that are constants
        self._templates: list[nn.Module] = []  # networks that only run on stacked weights

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if torch.compiler.is_compiling() or not (args and isinstance(args[0], TensorDictBase)):
            return super().__call__(*args, **kwargs)
        return call_checked(self, "forward", args[0], partial(super().__call__, *args, **kwargs))

    def train(self, mode: bool = True) -> Self:
        """Target networks stay in eval mode."""
        super().train(mode)
        for template in self._templates:
            template.train(mode)
        set_targets_to_eval(self)
        return self

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        set_targets_to_eval(self)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("_value_estimator", "value_estimator"):
            name, value = "_estimator", [] if value is None else [value]
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            _WEIGHTS.get(self, {}).pop(name, None)
            set_targets_to_eval(self)

    def convert_to_functional(
        self,
        module: nn.Module,
        module_name: str,
        expand_dim: int | None = None,
        create_target_params: bool = False,
        compare_against: Sequence[Tensor] | None = None,
    ) -> None:
        """Keep a network, with its weights as `<name>_params`, for use with `to_module`.

        `target_<name>_params` are a delayed copy with `create_target_params`, and otherwise the
        same weights, detached. So are those that are also in `compare_against`. With `expand_dim`,
        the weights are those of so many networks, stacked.
        """
        constant = list(compare_against or ())
        if expand_dim is None:
            self._converted[module_name] = constant
            self.add_module(module_name, module)
            if create_target_params:
                self._converted[f"target_{module_name}"] = []
                self.add_module(f"target_{module_name}", freeze(duplicate(module, {})))
            return
        weights = stacked_weights(module, expand_dim, constant)
        self._templates.append(vars(self).setdefault(module_name, module))
        if create_target_params:  # first, since the name otherwise leads to the trained weights
            self.add_module(f"target_{module_name}_params", delayed_weights(weights))
        self.add_module(f"{module_name}_params", weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        _WEIGHTS.pop(self, None)  # moving a module replaces its buffers
        return super()._apply(fn, recurse)

    def reduce(self, loss: Tensor, batch: TensorDictBase, present: Tensor | None = None) -> Tensor:
        """Turn one loss for each element into a term, as `reduction` says.

        Dimensions after the batch's are averaged, over the elements where `present` is true.
        Each row is weighted by `"priority_weight"`, and padding counts for nothing. A shape that
        comes of an accidental broadcast, such as that of [rows, 1] less [rows], is refused.
        """
        self._check_order(batch)
        check_term(self, loss, batch)
        key = getattr(self.tensor_keys, "priority_weight", "priority_weight")
        weight = batch.get(key, None) if self.use_prioritized_weights else None
        if weight is None and self.use_prioritized_weights is True:
            raise KeyError(f"use_prioritized_weights is True, but the batch has no {show(key)}")
        return _reduce(loss, batch, present, self.reduction, weight)

    def _output(self, out: dict[str, Tensor], tensordict: TensorDictBase) -> TensorDict:
        """The end of `forward`, which shares work, and so calls only the methods of a subclass."""
        own = {name: getattr(self, name)(tensordict) for name in self._overridden if name in out}
        return unchecked(out | own, torch.Size())

    def _term(self, loss: Tensor, batch: TensorDictBase) -> Tensor:
        """`reduce`, over the agents that took part."""
        return self.reduce(loss, batch, self._present(batch, loss))

    def _average(self, value: Tensor, batch: TensorDictBase) -> Tensor:
        """A diagnostic: the plain mean over the real rows."""
        return _reduce(value.detach(), batch, self._present(batch, value), "mean", None)

    def _averages(self, values: dict[str, Tensor], batch: TensorDictBase) -> dict[str, Tensor]:
        return {name: self._average(value, batch) for name, value in values.items()}

    def _largest(self, values: Tensor, batch: TensorDictBase) -> Tensor:
        """A diagnostic: the maximum over the real rows."""
        for real in (real_rows(batch), self._present(batch, values)):
            values = values if real is None else values.where(align(real, values), -math.inf)
        return values.detach().max()

    def _per_row(self, values: Tensor, batch: TensorDictBase) -> Tensor:
        """The mean of each row, and 0 on padding."""
        return _reduce(values, batch, self._present(batch, values), "none", None)

    @property
    def _actors_only(self) -> nn.Module | None:
        """The network whose parameters the critics' terms leave alone, even if they share them."""
        return self.actor_network if self.separate_losses else None

    @property
    def _action(self) -> Key:
        return getattr(self.tensor_keys, "action", None) or "action"

    def _agents(self, batch: TensorDictBase) -> torch.Size:
        """The dimensions that the action's group has beyond the batch's."""
        path = () if isinstance(action := self._action, str) else action[:-1]
        group = batch.get(path, None) if path else None
        return torch.Size() if group is None else group.batch_size[batch.ndim :]

    def _present(self, batch: TensorDictBase, values: Tensor) -> Tensor | None:
        """The agents that took part, if the batch marks them and `values` has one for each."""
        if not (agents := self._agents(batch)):
            return None
        shape, mask = batch.shape + agents, batch.get(sibling(self._action, "mask"), None)
        # With more dimensions it is a mask of actions.
        fits = mask is not None and mask.shape == shape == values.shape[: len(shape)]
        return mask if fits else None

    def _finish(self, device: Device) -> None:
        """The end of a constructor. A captured update could not make the estimator later."""
        self.to(device or next((p.device for p in self.parameters()), None))
        self.make_value_estimator()

    def fill_padding(self, batch: TensorDictBase) -> TensorDictBase:
        """A shallow copy of the batch, in which rows of padding are copies of a real row.

        Start `forward` with it: a NaN in a row that `reduce` leaves out would reach the gradients.
        """
        self._check_order(batch)
        return fill_padding(batch)

    def _filled(self, batch: TensorDictBase) -> TensorDictBase:
        """`fill_padding` for code that writes nothing into the result, and so needs no copy."""
        self._check_order(batch)
        return batch if batch.get(MASK, None) is None else fill_padding(batch)

    def _in_order(self, batch: TensorDictBase) -> TensorDictBase:
        """Add what must be worked out while the steps are still in order."""
        return batch

    @property
    def value_estimator(self) -> Any:
        if not self._estimator:
            is_ours = self.make_value_estimator.__module__.startswith(__package__)
            self.make_value_estimator(None if is_ours else self.default_value_estimator)
        return self._estimator[0]

    @property
    def _value_estimator(self) -> Any:
        return self._estimator[0] if self._estimator else None

    def make_value_estimator(
        self, value_type: ValueEstimators | None = None, **hyperparams: Any
    ) -> Self:
        """Choose how this loss estimates returns, and with which `gamma` and `lmbda`."""
        kind, defaults = _ESTIMATORS[ValueEstimators(value_type or self.default_value_estimator)]
        networks = {"value_network": getattr(self, "critic_network", None)}
        if kind is VTrace:
            networks["actor_network"] = getattr(self, "actor_network", None)
        device = next((p.device for p in self.parameters()), None)
        self._estimator = [kind(**(defaults | networks | {"device": device} | hyperparams))]
        if "gamma" not in hyperparams:  # so n-step data may bring its own
            self._estimator[0]._default_gamma = defaults["gamma"]
        return self.set_keys()

    def _default_to_gamma(self, gamma: float) -> None:
        """Give the estimator a run's discount, unless it was made with one of its own."""
        if self.value_estimator._default_gamma is not None:
            self.value_estimator.gamma = gamma

    def named_parameters(self, prefix: str = "", *args: Any, **kwargs: Any) -> Iterator[Any]:
        """The parameters to train. Those of target networks are left out."""
        start = f"{prefix}." if prefix else ""
        targets = tuple(f"{start}target_{name}." for name in self._modules)
        found = super().named_parameters(prefix, *args, **kwargs)
        return ((name, x) for name, x in found if x.requires_grad or not name.startswith(targets))

    def set_keys(self, **keys: Key | None) -> Self:
        super().set_keys(**keys)
        for estimator in self._estimator:
            own = vars(self.tensor_keys)
            estimator.set_keys(
                **{name: own[name] for name in vars(estimator.tensor_keys) if name in own}
            )
        return self

    def __getattr__(self, name: str) -> Any:
        modules, own = self.__dict__.get("_modules", {}), name.removesuffix("_params")
        if own == name or name in modules:
            return super().__getattr__(name)
        if own in self.__dict__.get("_converted", ()):
            known = _WEIGHTS.setdefault(self, {})
            if own not in known:
                known[own] = weights_of(modules[own], self._converted[own])
            return known[own]
        if isinstance(modules.get(own), nn.Module):
            return weights_of(modules[own])
        online = own.removeprefix("target_")
        if online != own and any(modules.get(x) is not None for x in (online, f"{online}_params")):
            return getattr(self, f"{online}_params").detach()  # it is its own target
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
    elif loss.shape == (*size, 1):
        loss = loss.squeeze(-1)
    elif loss.shape != size:
        loss = loss.reshape(*size, -1).mean(-1)
    if weight is not None:
        loss = loss * shaped(weight, size, "priority_weight")
    if real is not None:
        loss = loss.where(real, 0)
    if how == "mean":
        return loss.mean() if real is None else loss.sum() / real.sum().clamp(min=1)
    return loss.sum() if how == "sum" else loss

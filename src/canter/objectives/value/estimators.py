"""Return estimators as modules: they run a critic on a batch, and write advantages into it."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter._capture import require
from canter._errors import UsageError
from canter._keys import TRAJ_IDS, Key, align, as_path
from canter.data._order import order_of
from canter.data.specs.base import Device
from canter.modules._sampling import required
from canter.objectives._base import Keyed, fill_padding, real_rows, standardize
from canter.objectives.value._scan import Factor, checked, scan
from canter.objectives.value.functional import td0_return_estimate

_SHUFFLED = (
    "most rows are not the step after the row before, so rewards cannot be summed along them: "
    "estimate advantages before shuffling, storing or adding noise to observations, keep each "
    'env\'s steps along the dimension named "time", or sample with a SliceSampler'
)
_TWO_DISCOUNTS = (
    "MultiStep summed these rewards with another gamma than the one that this loss or estimator "
    "was given: give both the same one, or give a loss none, and it takes the data's"
)


def cuts(batch: TensorDictBase, done: Tensor, time: int) -> Tensor:
    """Where a trace ends in a collector's own batch: with its trajectory, and before padding."""
    if (ids := batch.get(TRAJ_IDS, None)) is not None:
        ids = ids.reshape(batch.batch_size)
        done = done | align(ids != ids.roll(-1, time), done)
    if (real := real_rows(batch)) is not None:
        done = done | align(~real.roll(-1, time), done)
    return done


def _flag(flag: Tensor, reward: Tensor) -> Tensor:
    flag = flag if flag.dtype is torch.bool else flag.bool()
    return flag if flag.ndim == reward.ndim else align(flag, reward)


class ValueEstimator(Keyed):
    """Writes `"advantage"` and `"value_target"`, and the critic's values around each step.

    With `value_network=None` it reads those values from the batch. Time is the dimension
    `time_dim`, or the one named "time", or the last. Padding gets zeros.
    """

    @dataclasses.dataclass
    class _AcceptedKeys:
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        value: Key = "state_value"
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"
        steps_to_next_obs: Key = "steps_to_next_obs"

    _tuning = "Estimators"
    gamma: Tensor
    lmbda: Tensor | None
    _default_gamma: float | None = None  # set while `gamma` is only a loss's default
    _trusts_order = False  # set by a trainer, whose batches come straight from its collector

    def __init__(
        self,
        *,
        gamma: Factor,
        value_network: TensorDictModuleBase | None,
        differentiable: bool = False,
        time_dim: int | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.value_network = value_network
        self.differentiable, self.time_dim = differentiable, time_dim
        self._setting("gamma", gamma, 0, 1)
        self.register_buffer("lmbda", None)
        self.to(device)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "gamma":
            self._default_gamma = None

    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        """The critic runs with `params`, if given, and at the next step with `target_params`."""
        keys = self.tensor_keys
        self._check_order(tensordict)
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            batch = fill_padding(tensordict)
            with self._using(params):
                value = self._value(batch)
            with self._using(params if target_params is None else target_params):
                next_value = self._value(self._following(batch))
            next_value = next_value if self.value_network is None else next_value.detach()
            advantage, target = self._estimate(batch, value, next_value, time_dim)
            if (real := real_rows(batch)) is not None:
                advantage, target = (x.where(align(real, x), 0) for x in (advantage, target))
        if self.value_network is not None:
            tensordict.set(keys.value, value).set(("next", *as_path(keys.value)), next_value)
        return tensordict.set(keys.advantage, advantage).set(keys.value_target, target)

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        *,
        next_value: Tensor | None = None,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> Tensor:
        """The value target alone. `next_value`, if given, stands in for the critic's."""
        self._check_order(tensordict)
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            if next_value is None:
                with self._using(params if target_params is None else target_params):
                    next_value = self._value(self._following(tensordict)).detach()
            with self._using(params):
                return self._target(tensordict, next_value, time_dim)

    def _using(self, weights: TensorDictBase | None) -> AbstractContextManager[object]:
        if weights is not None and self.value_network is None:
            raise UsageError("params are the weights of a value_network, and there is none")
        return nullcontext() if weights is None else weights.to_module(self.value_network)

    def _value(self, tensordict: TensorDictBase) -> Tensor:
        if self.value_network is not None:
            try:
                tensordict = self.value_network(tensordict.copy())
            except TypeError as error:
                if not hasattr(self.value_network, "in_keys"):
                    error.add_note("value_network gets a TensorDict: wrap it in a ValueOperator")
                raise
        return required(tensordict, self.tensor_keys.value)

    def _estimate(
        self, batch: TensorDictBase, value: Tensor, next_value: Tensor, time_dim: int | None
    ) -> tuple[Tensor, Tensor]:
        """The advantage and the value target."""
        target = self._target(batch, next_value, time_dim)
        checked(target, {"state_value": value}, {}, {})
        return target - value, target

    def _target(self, batch: TensorDictBase, next_value: Tensor, time_dim: int | None) -> Tensor:
        return self._scan(batch, None, next_value, time_dim)

    def _outcome(self, batch: TensorDictBase) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The discount, the reward, and the two flags."""
        keys = self.tensor_keys
        reward, done = (required(batch, ("next", *as_path(k))) for k in (keys.reward, keys.done))
        terminated = done
        if keys.terminated != "terminated" or batch.get(("next", "terminated"), None) is not None:
            terminated = required(batch, ("next", *as_path(keys.terminated)))
        return self._discount(batch, reward), reward, _flag(done, reward), _flag(terminated, reward)

    def _discount(self, batch: TensorDictBase, reward: Tensor) -> Tensor:
        """That of the next value. `MultiStep` writes the one that goes with its sum of rewards."""
        gamma = self.gamma.to(reward.device)
        if (steps := batch.get(self.tensor_keys.steps_to_next_obs, None)) is None:
            return gamma
        ours, theirs = gamma ** align(steps, reward), batch.get("gamma", None)
        if theirs is None or theirs.shape != steps.shape or not theirs.is_floating_point():
            return ours
        rounding = max(1e-6, torch.finfo(theirs.dtype).eps, torch.finfo(gamma.dtype).eps)
        theirs = align(theirs, reward)
        differs = (ours - theirs).abs() > rounding * align(steps, reward)
        if (real := real_rows(batch)) is not None:
            differs = differs & align(real, differs)
        if self._default_gamma is None:
            require(~differs, UsageError(_TWO_DISCOUNTS))
            return ours
        untouched = gamma == self._default_gamma  # it may have been changed in place
        require(untouched | ~differs, UsageError(_TWO_DISCOUNTS))
        return theirs.to(ours.dtype).where(differs, ours)

    def _cuts(
        self, batch: TensorDictBase, done: Tensor, time: int, needs_proof: bool = False
    ) -> Tensor:
        """Where a trace ends: with its episode, or because the next row is not the next step."""
        if self._trusts_order:
            return cuts(batch, done, time)
        states = [key for module in self._recurrent for key in module.in_keys[1:]]
        order = order_of(
            batch,
            time,
            reads=[as_path(key) for key in getattr(self.value_network, "in_keys", ())],
            ignored=[as_path(key) for key in (self.tensor_keys.value, *states)],
            settled=done.flatten(batch.ndim).all(-1) if done.ndim > batch.ndim else done,
            needs_proof=needs_proof,
        )
        if order is None:
            return done
        require(~order.shuffled, UsageError(_SHUFFLED))
        return done | align(order.breaks, done)

    def _require_order(self, batch: TensorDictBase) -> None:
        """Refuse rows whose observations do not show them to be consecutive steps."""
        self._cuts(batch, self._outcome(batch)[2], self._time(batch, None), needs_proof=True)

    def _time(self, batch: TensorDictBase, time_dim: int | None) -> int:
        """The dimension to sum along."""
        time = self.time_dim if time_dim is None else time_dim
        if time is None:
            time = batch.names.index("time") if "time" in batch.names else -1
        if not -batch.ndim <= time < batch.ndim:
            raise ValueError(f"a batch of shape {list(batch.shape)} has no time dimension {time}")
        steps = batch.get(self.tensor_keys.steps_to_next_obs, None)
        if steps is not None:
            advice = "these rewards are already summed over several steps: use TD0Estimator"
            require(steps <= 1, ValueError(advice))
        return time % batch.ndim

    def _scan(
        self, batch: TensorDictBase, value: Tensor | None, next_value: Tensor, time_dim: int | None
    ) -> Tensor:
        time = self._time(batch, time_dim)
        gamma, reward, done, terminated = self._outcome(batch)
        lmbda = self.lmbda.to(reward.device) if self.lmbda is not None else 1.0
        done = self._cuts(batch, done, time)
        return scan(gamma, lmbda, value, next_value, reward, done, terminated, time)


class TD0Estimator(ValueEstimator):
    """One-step returns. The rows of a batch need not be in order.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.objectives.value import TD0Estimator
    >>> one = torch.ones(1)
    >>> after = {"state_value": 10 * one, "reward": one, "done": one < 0}
    >>> step = TensorDict(state_value=one, next=after)
    >>> TD0Estimator(gamma=0.9, value_network=None)(step)["value_target"]
    tensor([10.])
    """

    def __init__(
        self,
        *,
        gamma: Factor,
        value_network: TensorDictModuleBase | None,
        differentiable: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__(
            gamma=gamma, value_network=value_network, differentiable=differentiable, device=device
        )

    def _target(self, batch: TensorDictBase, next_value: Tensor, time_dim: int | None) -> Tensor:
        gamma, reward, _, terminated = self._outcome(batch)
        return td0_return_estimate(gamma, next_value, reward, terminated)


class TD1Estimator(ValueEstimator):
    """Discounted sums of rewards, bootstrapped only where the data is cut.

    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import ValueOperator
    >>> from canter.objectives.value import TD1Estimator
    >>> estimator = TD1Estimator(gamma=0.99, value_network=ValueOperator(nn.Linear(3, 1)))
    >>> estimator(GymEnv("Pendulum-v1").rollout(5))["advantage"].shape
    torch.Size([5, 1])
    """


class TDLambdaEstimator(ValueEstimator):
    """Lambda-returns: `lmbda` moves from one-step returns, at 0, to whole ones, at 1.

    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import ValueOperator
    >>> from canter.objectives.value import TDLambdaEstimator
    >>> critic = ValueOperator(nn.Linear(3, 1))
    >>> estimator = TDLambdaEstimator(gamma=0.99, lmbda=0.9, value_network=critic)
    >>> estimator(GymEnv("Pendulum-v1").rollout(5))["value_target"].shape
    torch.Size([5, 1])
    """

    def __init__(
        self,
        *,
        gamma: Factor,
        lmbda: Factor,
        value_network: TensorDictModuleBase | None,
        differentiable: bool = False,
        time_dim: int | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            gamma=gamma,
            value_network=value_network,
            differentiable=differentiable,
            time_dim=time_dim,
        )
        self._setting("lmbda", lmbda, 0, 1)
        self.to(device)


class GAE(ValueEstimator):
    """Generalised advantage estimation (Schulman et al. 2016). `average_gae` standardises it.

    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import ValueOperator
    >>> from canter.objectives.value import GAE
    >>> gae = GAE(gamma=0.99, lmbda=0.95, value_network=ValueOperator(nn.Linear(3, 1)))
    >>> gae(GymEnv("Pendulum-v1").rollout(5))["advantage"].shape
    torch.Size([5, 1])
    """

    def __init__(
        self,
        *,
        gamma: Factor,
        lmbda: Factor,
        value_network: TensorDictModuleBase | None,
        average_gae: bool = False,
        differentiable: bool = False,
        time_dim: int | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            gamma=gamma,
            value_network=value_network,
            differentiable=differentiable,
            time_dim=time_dim,
        )
        self.average_gae = average_gae
        self._setting("lmbda", lmbda, 0, 1)
        self.to(device)

    def _estimate(
        self, batch: TensorDictBase, value: Tensor, next_value: Tensor, time_dim: int | None
    ) -> tuple[Tensor, Tensor]:
        advantage = self._scan(batch, value, next_value, time_dim)
        scaled = standardize(advantage, real_rows(batch)) if self.average_gae else advantage
        return scaled, advantage + value

    def _target(self, batch: TensorDictBase, next_value: Tensor, time_dim: int | None) -> Tensor:
        return self._estimate(batch, self._value(batch), next_value, time_dim)[1]

"""One whole update: forward, backward, clipping and the optimiser's step."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from canter import _ranks
from canter._capture import Capture, Program
from canter._capture.adam import TracedAdam
from canter._capture.tracing import MODES
from canter._errors import UsageError
from canter._keys import STACK, unchecked
from canter._learner import averaging
from canter._learner.phase import Phase
from canter._learner.results import metrics_of
from canter._learner.updates import Minibatch, updating
from canter._trees import Saved, State
from canter.modules import set_recurrent_mode
from canter.objectives import LossModule
from canter.objectives._targets import StaleTargetGuard, delayed_networks, set_targets_to_eval

_RUN: ContextVar[tuple[bool | None, bool]] = ContextVar("run", default=(None, True))


@contextlib.contextmanager
def learner_defaults(compile: bool | None, distributed: bool) -> Iterator[None]:
    """A block in which new learners follow a run's settings."""
    token = _RUN.set((compile, distributed))
    try:
        yield
    finally:
        _RUN.reset(token)


class Learner:
    """Updates the networks of any loss module, eagerly or as one compiled graph.

    `loss` maps a batch to a TensorDict or dict, whose entries that start with "loss" are added
    up. `optimizer` is a torch optimiser, or a list of `Phase`s that run in order. Its learning
    rate may change at any time. A loss or a gradient that is not finite raises, and its
    optimiser does not step.

    On the CPU, updates are captured unless `compile=False`, and elsewhere if `compile=True`. In
    an `Algorithm`, the run's `compile` decides. An update that cannot be captured says why, once,
    and runs eagerly.

    Target networks that nothing moves are refused: give a `Phase` an updater's `step` as `after`,
    or call it between updates. `manual_target_updates=True` leaves them to you.

    Under `torchrun`, or in any other `torch.distributed` group, every rank starts with rank 0's
    weights and steps with the mean of all ranks' gradients, unless `distributed=False`.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from torch import nn
    >>> from canter.trainers import Learner
    >>> class Regression(nn.Linear):
    ...     def forward(self, batch):
    ...         return {"loss": (super().forward(batch["x"]) - 1).square().mean()}
    >>> loss = Regression(2, 1)
    >>> learner = Learner(loss, torch.optim.Adam(loss.parameters(), lr=0.1), max_grad_norm=1.0)
    >>> batch = TensorDict(x=torch.randn(64, 2), batch_size=[64])
    >>> _ = learner.fit(batch, epochs=50, minibatch_size=16)
    >>> bool(learner.update(batch)["loss"] < 0.01)
    True
    """

    def __init__(
        self,
        loss: nn.Module,
        optimizer: Optimizer | Sequence[Phase],
        *,
        max_grad_norm: float | None = None,
        compile: bool | None = None,
        distributed: bool = True,
        manual_target_updates: bool = False,
    ) -> None:
        if isinstance(optimizer, Optimizer):
            optimizer = [Phase(optimizer, max_grad_norm=max_grad_norm)]
        elif not isinstance(optimizer, Sequence):
            raise TypeError(
                f"give an optimiser such as Adam(loss.parameters()), or a list of Phases, "
                f"not {optimizer!r:.60}"
            )
        elif max_grad_norm is not None or not all(isinstance(p, Phase) for p in optimizer):
            raise TypeError("give one optimiser, or Phases that each have their own max_grad_norm")
        self.loss = loss
        self.phases: Sequence[Phase] = tuple(optimizer)
        self.updates = 0  # finished so far
        self._lazy = True  # whether some layer may still lack its sizes
        optimizers = list({id(p.optimizer): p.optimizer for p in self.phases}.values())
        owned = [id(p) for o in optimizers for group in o.param_groups for p in group["params"]]
        if len(set(owned)) != len(owned):
            raise UsageError("a parameter may belong to only one optimiser, once")
        self._adams: Mapping[int, TracedAdam] = {id(o): TracedAdam(o) for o in optimizers}
        hooks = [phase.after for phase in self.phases]
        pairs = [x for x in delayed_networks(loss) if x.target is not x.online]
        self._plain_targets = [x for x in pairs if not isinstance(x.owner, LossModule)]
        self._guard = StaleTargetGuard([] if manual_target_updates else pairs, any(hooks))
        run_compiles, run_is_shared = _RUN.get()
        if (compile := run_compiles if compile is None else compile) is None:
            compile = all(p.is_cpu for phase in self.phases for p in phase._parameters())
            compile = compile and all(getattr(x, "_traceable", True) for x in loss.modules())
        self._capture = Capture("the update", loss, *hooks) if compile else None
        self._written_buffers: WeakKeyDictionary[Program, list[Tensor]] = WeakKeyDictionary()
        self._averages = distributed and run_is_shared and _ranks.join() > 1
        if self._averages:
            averaging.start_alike(loss, [p for phase in self.phases for p in phase._parameters()])

    @property
    def captured(self) -> bool:
        """False if updates run eagerly, by choice or as a fallback."""
        return self._capture is not None and self._capture.reason is None

    def update(self, batch: TensorDictBase) -> TensorDict:
        """One update on the whole batch. Returns the loss's entries and `"grad_norm"`, detached.

        What the loss adds to the batch, such as `"td_error"`, is added to `batch`.
        """
        if batch.ndim > 1 and batch.names[0] == STACK:
            raise UsageError(
                "this is a stack of minibatches, [updates, rows], for which update would make only "
                "one step: call update_each, or take @stacked off your method"
            )
        self._check_targets(1)
        with updating(self, batch) as job:
            phases = job.run(None)
        results = {key: value for own in phases.values() for key, value in own.items()}
        for kind, *path in results:
            if kind == "batch":
                batch.set(tuple(path), results[kind, *path])
        return unchecked(metrics_of(results), torch.Size())

    def fit(
        self,
        batch: TensorDictBase,
        *,
        epochs: int,
        minibatch_size: int,
        sequence_length: int | None = None,
    ) -> TensorDict:
        """`epochs` passes over the batch, each in shuffled minibatches.

        With `sequence_length`, for recurrent networks, time is cut into pieces of that many steps,
        and the loss sees minibatches [pieces, time] in recurrent mode.

        Returns the mean, weighted by rows, of each scalar that `update` gives. This is quicker
        than calling `update` in a loop, because all its updates are one native call.
        """
        if epochs < 1 or minibatch_size < 1:
            raise ValueError("epochs and minibatch_size must be at least 1")
        steps = sequence_length
        if steps is None and MODES.recurrent:
            raise UsageError(
                "in recurrent mode, fit needs a sequence_length to keep steps in order"
            )
        if steps is not None and (steps < 1 or minibatch_size % steps or batch.shape[-1] % steps):
            raise UsageError(
                f"sequence_length={steps} must divide minibatch_size={minibatch_size} and the "
                f"batch's {batch.shape[-1]} steps of time"
            )
        with set_recurrent_mode(True if steps else MODES.recurrent):
            batch = self.loss._in_order(batch) if isinstance(self.loss, LossModule) else batch
            rows, size = batch.batch_size.numel() // (steps or 1), minibatch_size // (steps or 1)
            self._check_targets(epochs * -(-rows // size))
            with updating(self, batch, (rows, steps) if steps else (rows,)) as job:
                if self._averages:
                    averaging.check_updates(epochs * -(-rows // size))
                for _ in range(epochs):
                    order = torch.randperm(rows, device="cpu").to(job.device)
                    for start in range(0, rows, size):
                        job.add(Minibatch(start, min(size, rows - start), order))
        means = job.history.means()
        values = torch.tensor([*means.values()], dtype=torch.float32, device=job.device).unbind()
        return unchecked(dict(zip(means, values, strict=True)), torch.Size())

    def update_each(self, minibatches: TensorDictBase) -> dict[str, float]:
        """`update` on each of a stack of minibatches, [updates, rows, ...], in one native call.

        Returns the mean of each scalar. What the loss adds to them is added to `minibatches`.
        """
        if minibatches.ndim < 2:
            raise UsageError(
                "update_each takes a stack, [updates, rows], which an algorithm gets in an update "
                "that is marked @stacked; for one batch, use update"
            )
        count, size, *steps = minibatches.shape
        self._check_targets(count)
        with updating(self, minibatches, torch.Size([count * size, *steps])) as job:
            for index in range(count):
                job.add(Minibatch(index * size, size))
        for path, value in job.history.entries(count).items():
            minibatches.set(path, value.unflatten(0, (count, size)))
        return job.history.means()

    def _check_targets(self, updates: int) -> None:
        self._guard.check(updates)
        for pair in self._plain_targets:  # only a LossModule's `train` leaves them out
            if pair.target.training:
                set_targets_to_eval(pair.owner)

    def state_dict(self) -> State:
        """The loss with its networks, the optimisers, and the count of updates."""
        optimizers = [adam.optimizer.state_dict() for adam in self._adams.values()]
        return {"loss": self.loss.state_dict(), "optimizers": optimizers, "updates": self.updates}

    def load_state_dict(self, state: Saved) -> None:
        self.loss.load_state_dict(state["loss"])
        for adam, saved in zip(self._adams.values(), state["optimizers"], strict=True):
            adam.optimizer.load_state_dict(copy.deepcopy(saved))
        self.updates = state["updates"]

"""One whole update: forward, backward, clipping and the optimiser's step."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from canter import _ranks
from canter._capture import Capture, Program, Queue, is_tracing
from canter._capture.adam import TracedAdam
from canter._capture.tracing import MODES
from canter._errors import NonFiniteError, UsageError
from canter._keys import MASK, Leaves, build, groups, leaves, show, unchecked
from canter.modules import set_recurrent_mode
from canter.objectives._networks import layers
from canter.trainers import _averaging
from canter.trainers._results import OK, TOTAL, History, Results, metrics_of, packed

_MOST_QUEUED, _MOST_QUEUED_BYTES = 1024, 2**26  # calls, and their noise and outputs


@dataclasses.dataclass(frozen=True)
class Phase:
    """A part of an update: one optimiser, and the loss terms that it minimises.

    Args:
        terms: names of terms. By default, every entry of the loss that starts with "loss". If
            the loss has a method for each of them, only those methods are called.
        max_grad_norm: scale the gradients down to this norm.
        every: run only in every so many updates, starting with the first.
        after: called after the optimiser's step, and captured with it: a target update, say.
            In a graph it runs even if the step was refused.

    >>> import torch
    >>> from torch import nn
    >>> from canter.trainers import Phase
    >>> critic = nn.Linear(3, 1)
    >>> Phase(torch.optim.Adam(critic.parameters()), ["loss_critic"], every=2).every
    2
    """

    optimizer: Optimizer
    terms: Sequence[str] | None = None
    max_grad_norm: float | None = None
    every: int = 1
    after: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"expected a torch optimiser, got a {type(self.optimizer).__name__}")
        if isinstance(self.terms, str) or (self.terms is not None and not self.terms):
            raise TypeError(f"terms must be a list of one or more names, not {self.terms!r}")
        if not (self.after is None or callable(self.after)):
            raise TypeError(
                f"after must be a function, such as an updater's step, not {self.after!r}"
            )
        if self.every < 1 or not (self.max_grad_norm is None or self.max_grad_norm > 0):
            raise ValueError("every must be at least 1, and max_grad_norm above 0 or None")

    def _parameters(self) -> list[Tensor]:
        return [
            p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad
        ]


class Learner:
    """Updates the networks of any loss module, eagerly or as one compiled graph.

    `loss` maps a batch to a TensorDict or dict, whose entries that start with "loss" are added
    up. `optimizer` is a torch optimiser, or a list of `Phase`s that run in order. Its learning
    rate may change at any time. A loss or a gradient that is not finite raises, and its
    optimiser does not step.

    On the CPU, updates are captured unless `compile=False`, and elsewhere if `compile=True`. An
    update that cannot be captured says why, once, and runs eagerly.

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
        self.loss, self.phases = loss, tuple(optimizer)
        self.updates = 0  # finished so far
        self._lazy = True  # whether some layer may still lack its sizes
        optimizers = list({id(p.optimizer): p.optimizer for p in self.phases}.values())
        owned = [id(p) for o in optimizers for group in o.param_groups for p in group["params"]]
        if len(set(owned)) != len(owned):
            raise UsageError("a parameter may belong to only one optimiser, once")
        self._adams = {id(o): TracedAdam(o) for o in optimizers}
        hooks = [phase.after for phase in self.phases]
        if compile is None:
            compile = all(p.is_cpu for phase in self.phases for p in phase._parameters())
        self._capture = Capture("the update", loss, *hooks) if compile else None
        self._averages = distributed and _ranks.join() > 1
        if self._averages:
            _averaging.start_alike(loss, [p for phase in self.phases for p in phase._parameters()])

    @property
    def captured(self) -> bool:
        """False if updates run eagerly, by choice or as a fallback."""
        return self._capture is not None and self._capture.reason is None

    def update(self, batch: TensorDictBase) -> TensorDict:
        """One update on the whole batch. Returns the loss's entries and `"grad_norm"`, detached.

        What the loss adds to the batch, such as `"td_error"`, is added to `batch`.
        """
        with self._keeping_buffers():
            phases = _Job(self, batch).run(None)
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
        with self._keeping_buffers(), set_recurrent_mode(True if steps else MODES.recurrent):
            batch = getattr(self.loss, "_in_order", lambda x: x)(batch)
            batch = batch.reshape(-1, steps) if steps else batch.reshape(-1)
            job, size = _Job(self, batch), minibatch_size // (steps or 1)
            if self._averages:
                _averaging.check_updates(epochs * -(-len(batch) // size))
            for _ in range(epochs):
                for rows in torch.randperm(len(batch), device="cpu").to(job.device).split(size):
                    job.add(rows)
            job.flush()
        return unchecked(job.history.means(), torch.Size())

    def _update_each(self, batch: TensorDictBase, count: int) -> dict[str, Tensor]:
        """`update` on each of `count` equal parts of the batch in turn, and the mean metrics."""
        size = len(batch) // count
        parts = {path: value.split(size) for path, value in leaves(batch).items()}
        first = {path: values[0] for path, values in parts.items()}
        job = _Job(self, build(first, (size, *batch.shape[1:]), groups(batch), batch.device))
        with self._keeping_buffers():
            for index in range(count):
                job.take({path: values[index] for path, values in parts.items()})
                job.add(None)
            job.flush()
        for path, value in job.history.entries(count).items():
            batch.set(path, value)
        return job.history.means()

    def state_dict(self) -> dict[str, Any]:
        """The loss with its networks, the optimisers, and the count of updates."""
        optimizers = [adam.optimizer.state_dict() for adam in self._adams.values()]
        return {"loss": self.loss.state_dict(), "optimizers": optimizers, "updates": self.updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loss.load_state_dict(state["loss"])
        for adam, saved in zip(self._adams.values(), state["optimizers"], strict=True):
            adam.optimizer.load_state_dict(copy.deepcopy(saved))
        self.updates = state["updates"]

    @contextmanager
    def _keeping_buffers(self) -> Iterator[None]:
        """A forward pass on NaN spoils running statistics before any check can stop it."""
        found = (buffer for layer in layers(self.loss) for buffer in layer._buffers.values())
        saved = [(x, x.clone()) for x in found if x is not None and not is_lazy(x)]
        try:
            yield
        except NonFiniteError:
            for buffer, before in saved:
                if not buffer.isfinite().all():
                    buffer.copy_(before)
            raise
        if self._averages:
            _averaging.average_changed(saved)


class _Queued(NamedTuple):
    update: int  # among those that wait
    phase: int
    program: Program
    tensors: list[Tensor]
    rows: Tensor | None


class _Job:
    """Updates on one batch, with no code of the caller's in between."""

    def __init__(self, learner: Learner, batch: TensorDictBase) -> None:
        self.learner, self.loss, self.entries = learner, learner.loss, leaves(batch)
        if not batch.batch_size.numel() or not self.entries:
            raise UsageError("the batch is empty")
        self.size, self.groups, self.names = batch.batch_size, groups(batch), tuple(batch.names)
        self.paths = sorted(p for p, value in self.entries.items() if isinstance(value, Tensor))
        self.tensors = [self.entries[path] for path in self.paths]
        self.device = self.tensors[0].device if self.tensors else None
        self.batch_device = batch.device
        self.programs: dict[tuple[int, int | None], Program | None] = {}
        self.history, self.queue, self.waiting = History(), Queue(), 0
        self.queued: list[_Queued] = []
        self.adam_states = {}
        # Lazy layers get their sizes from a first eager update.
        learner._lazy = learner._lazy and any(map(is_lazy, self.loss.parameters()))
        self.captured = learner.captured and not learner._lazy
        if self.captured:
            self.tensors = [x.contiguous() for x in self.tensors]
            # Ranks exchange their gradients outside the graph, so it ends with those.
            self.adam_states = {
                key: None if learner._averages else adam.prepare()
                for key, adam in learner._adams.items()
            }

    def take(self, entries: Leaves) -> None:
        """Go on with other entries of the same keys and shapes."""
        self.entries, self.tensors = entries, [entries[path].contiguous() for path in self.paths]

    def run(self, rows: Tensor | None) -> dict[int, Results]:
        """One update, and the results of each phase in it."""
        results = {index: self._phase(index, phase, rows) for index, phase in self._due()}
        self.learner.updates += 1
        return results

    def add(self, rows: Tensor | None) -> None:
        """One update, whose results go into `history`. It may wait in the queue until `flush`."""
        arguments = self.tensors if rows is None else [*self.tensors, rows]
        count = None if rows is None else rows.shape[0]
        due = [(i, self._program(i, phase, arguments, count)) for i, phase in self._due()]
        if all(self._is_whole(index, program) for index, program in due):
            for index, program in due:
                assert program is not None
                self.queue.add(program, arguments)
                self.queued.append(_Queued(self.waiting, index, program, self.tensors, rows))
            self.waiting += 1
            if len(self.queued) >= _MOST_QUEUED or self.queue.nbytes >= _MOST_QUEUED_BYTES:
                self.flush()
            return
        self.flush()
        for index, results in self.run(rows).items():
            self.history.add(index, {key: x[None] for key, x in results.items()}, [count or 1])

    def flush(self) -> None:
        """Make the updates that wait, in one native call."""
        queue, queued, waiting = self.queue, self.queued, self.waiting
        self.queue, self.queued, self.waiting = Queue(), [], 0
        try:
            columns = queue.run(OK) if queued else {}
        finally:  # also after Ctrl-C
            passed = queue.passed
            self.learner.updates += waiting if passed == len(queued) else queued[passed].update
        if passed < len(queued):
            _, index, program, self.tensors, rows = queued[passed]
            row = sum(call.program is program for call in queued[:passed])
            results = {key: column[row] for key, column in columns[program].items()}
            raise NonFiniteError(self._blame(results, rows, index))
        for program, own in columns.items():
            calls = [call for call in queued if call.program is program]
            sizes = [1 if call.rows is None else call.rows.shape[0] for call in calls]
            self.history.add(calls[0].phase, own, sizes)

    def _due(self) -> list[tuple[int, Phase]]:
        update = self.learner.updates + self.waiting
        return [(i, p) for i, p in enumerate(self.learner.phases) if update % p.every == 0]

    def _is_whole(self, index: int, program: Program | None) -> bool:
        """Whether machine code does all of this phase, the optimiser's step included."""
        if program is None or program.executable is None:
            return False
        return self.adam_states[id(self.learner.phases[index].optimizer)] is not None

    def _phase(self, index: int, phase: Phase, rows: Tensor | None) -> Results:
        arguments = self.tensors if rows is None else [*self.tensors, rows]
        program = self._program(index, phase, arguments, None if rows is None else len(rows))
        if program is not None:
            results = program(arguments)
        else:
            with torch.enable_grad():
                results = self._gradients(phase, self.entries, rows)
        if self.learner._averages:
            results = _averaging.averaged(results, phase._parameters(), self._real_rows(rows))
            results = self._clipped(phase, results)
        if not results.pop(OK):
            raise NonFiniteError(self._blame(results, rows, index))
        if program is None or self.adam_states[id(phase.optimizer)] is None:
            parameters = phase._parameters()
            for i, parameter in enumerate(parameters):
                parameter.grad = results.pop(("gradient", i), None)
            phase.optimizer.step()
            for parameter in parameters:
                parameter.grad = None
            if phase.after is not None:
                with torch.no_grad():
                    phase.after()
        return results

    def _real_rows(self, rows: Tensor | None) -> Tensor:
        real = self.entries.get(MASK, torch.ones((), device=self.device).expand(self.size))
        return (real if rows is None else real[rows]).sum()

    def _program(
        self, index: int, phase: Phase, arguments: list[Tensor], count: int | None
    ) -> Program | None:
        capture = self.learner._capture
        if capture is None or not self.captured:
            return None
        if len(self.paths) < len(self.entries):
            arguments = list(self.entries.values())  # for `capture` to refuse
        if (index, count) not in self.programs:
            state = self.adam_states[id(phase.optimizer)]
            layout = (tuple(self.paths), self.size, tuple(self.groups.items()), self.names)
            key = (index, state, tuple(map(id, phase._parameters())), layout)
            function = partial(self._traced, phase, state is not None)
            self.programs[index, count] = capture.program(function, arguments, key)
        return self.programs[index, count]

    def _traced(self, phase: Phase, with_step: bool, *arguments: Tensor) -> Results:
        rows = arguments[-1] if len(arguments) > len(self.paths) else None
        with torch.enable_grad():
            results = self._gradients(phase, dict(zip(self.paths, arguments, strict=False)), rows)
        if with_step:
            found = (
                (p, results.pop(("gradient", i), None)) for i, p in enumerate(phase._parameters())
            )
            gradients = {p: gradient for p, gradient in found if gradient is not None}
            with torch.no_grad():
                self.learner._adams[id(phase.optimizer)].step(gradients, results[OK])
                if phase.after is not None:
                    phase.after()
        return packed(results) if with_step else results

    def _gradients(self, phase: Phase, entries: Leaves, rows: Tensor | None) -> Results:
        """Forward, backward and, in a lone process, clipping. Eager and captured updates run it."""
        if rows is not None:
            entries = {path: _take(value, rows) for path, value in entries.items()}
        size = self.size if rows is None else rows.shape + self.size[1:]
        batch = build(entries, size, self.groups, self.batch_device)
        if rows is None and any(self.names):
            batch.names = list(self.names)
        out, terms = self._terms(phase, batch)
        total = sum(terms[1:], terms[0])
        parameters = phase._parameters()
        found = (
            torch.autograd.grad(total, parameters, allow_unused=True) if total.requires_grad else ()
        )
        gradients = {("gradient", i): g for i, g in enumerate(found) if g is not None}
        if not gradients:
            raise UsageError("the loss does not depend on any parameter that its optimiser holds")
        results: Results = {("metric", name): value.detach() for name, value in out.items()}
        if rows is None:
            added = ((p, v) for p, v in leaves(batch).items() if v is not entries.get(p))
            results.update((("batch", *path), value.detach()) for path, value in added)
        results |= gradients | {TOTAL: total.detach()}
        return results if self.learner._averages else self._clipped(phase, results)

    def _clipped(self, phase: Phase, results: Results) -> Results:
        gradients = {key: g for key, g in results.items() if key[0] == "gradient"}
        parts = [_dense(g).reshape(-1) for g in gradients.values()]
        if is_tracing():  # where a call costs nothing, and a copy of all gradients does
            norm = sum((g.square().sum() for g in parts[1:]), parts[0].square().sum()).sqrt()
        else:
            norm = torch.linalg.vector_norm(torch.cat(parts))
        if phase.max_grad_norm is not None:
            scale = (phase.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            gradients = {key: g * scale for key, g in gradients.items()}
        suffix = f"_{self.learner.phases.index(phase)}" if len(self.learner.phases) > 1 else ""
        ok = (results.pop(TOTAL) + norm).abs() < math.inf
        return results | gradients | {("metric", f"grad_norm{suffix}"): norm, OK: ok}

    def _terms(self, phase: Phase, batch: TensorDictBase) -> tuple[dict[str, Tensor], list[Tensor]]:
        if phase.terms and all(callable(getattr(self.loss, name, None)) for name in phase.terms):
            out = {name: getattr(self.loss, name)(batch) for name in phase.terms}
        else:
            value = self.loss(batch)
            out = {"loss": value} if isinstance(value, Tensor) else dict(value.items())
        out = {name: value for name, value in out.items() if isinstance(value, Tensor)}
        spare = getattr(self.loss, "_spare_terms", ())  # such as one that can stand in for another
        names = phase.terms or [x for x in out if x.startswith("loss") and x not in spare]
        if not names or any(name not in out for name in names):
            wanted = list(names) or 'one that starts with "loss"'
            raise UsageError(f"the loss returned the entries {list(out)}, but not {wanted}")
        if unreduced := [name for name in names if out[name].ndim]:
            raise UsageError(f'"{unreduced[0]}" is no scalar: use reduction="mean" or "sum"')
        return out, [out[name] for name in names]

    def _blame(self, results: Results, rows: Tensor | None, phase: int) -> str:
        terms = [(name, x) for name, x in metrics_of(results).items() if name.startswith("loss")]
        what = next(
            (f'"{name}" is {x.item()}' for name, x in terms if not x.isfinite().all()),
            "the gradient is not finite",
        )
        inputs = (x if rows is None else x[rows] for x in self.tensors)
        bad = [path for path, x in zip(self.paths, inputs, strict=True) if x.isnan().any()]
        cause = f"the batch has NaN in {show(bad[0])}" if bad else "try a lower learning rate"
        where = f"phase {phase} of " if len(self.learner.phases) > 1 else ""
        return f"{what} in {where}update {self.learner.updates + 1}, which was not applied; {cause}"


def _dense(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _take(value: Any, rows: Tensor) -> Any:
    return value.index_select(0, rows) if isinstance(value, Tensor) else value[rows]

"""The updates on one batch: eager, captured one by one, or many in one native call."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from canter._capture import Capture, Program, Queue, is_tracing
from canter._capture.adam import TracedAdam
from canter._errors import NonFiniteError, UsageError
from canter._keys import MASK, Leaves, Path, build, groups, leaves, show
from canter._learner import averaging
from canter._learner.phase import Phase
from canter._learner.results import OK, TOTAL, History, Results, metrics_of, packed
from canter.objectives._broadcasts import call_checked
from canter.objectives._calls import eagerly

_MOST_QUEUED, _MOST_QUEUED_BYTES = 1024, 2**26  # calls, and their noise and outputs


class Learning(Protocol):
    """What a `Learner` holds."""

    loss: nn.Module
    phases: Sequence[Phase]
    updates: int
    _adams: Mapping[int, TracedAdam]  # by the id of the optimiser
    _capture: Capture | None
    _written_buffers: WeakKeyDictionary[Program, list[Tensor]]
    _averages: bool
    _lazy: bool


class Minibatch(NamedTuple):
    """`size` rows from `start` on: of the batch in its own order, or in `order`."""

    start: int
    size: int
    order: Tensor | None = None


class _Queued(NamedTuple):
    update: int  # among those that wait
    phase: int
    program: Program
    minibatch: Minibatch


@contextmanager
def updating(
    learner: Learning, batch: TensorDictBase, shape: Sequence[int] | None = None
) -> Iterator["Job"]:
    """With `shape`, the batch is first reshaped. All the updates are made when the block ends."""
    job = Job(learner, batch, shape)
    try:
        yield job
        job.flush()
    except NonFiniteError:
        # A forward pass on NaN spoils running statistics before any check can stop it.
        for buffer, before in job.kept.values():
            if not buffer.isfinite().all():
                buffer.copy_(before)
        raise
    if learner._averages:
        averaging.average_changed(list(job.kept.values()))


class Job:
    """Updates on one batch, with no code of the caller's in between."""

    def __init__(
        self, learner: Learning, batch: TensorDictBase, shape: Sequence[int] | None
    ) -> None:
        self.learner, self.loss, self.entries = learner, learner.loss, leaves(batch)
        if not batch.batch_size.numel() or not self.entries:
            raise UsageError("the batch is empty")
        self.size, self.groups, self.names = batch.batch_size, groups(batch), tuple(batch.names)
        if shape is not None:
            self.names = ()
        if shape is not None and shape != self.size:
            self.size, ndim = torch.Size(shape), batch.ndim
            self.entries = {p: x.reshape(*shape, *x.shape[ndim:]) for p, x in self.entries.items()}
        self.paths = sorted(p for p, value in self.entries.items() if isinstance(value, Tensor))
        self.device = self.entries[self.paths[0]].device if self.paths else None
        self.batch_device = batch.device
        self.history, self.queue, self.waiting = History(), Queue(), 0
        self.queued: list[_Queued] = []
        self.programs: dict[tuple[int, int | None], Program | None] = {}  # by phase and rows
        self.kept: dict[int, tuple[Tensor, Tensor]] = {}  # the loss's buffers, and as they were
        self.keeps_all = False
        self.adam_states: dict[int, Hashable] = dict.fromkeys(learner._adams)
        # Lazy layers get their sizes from a first eager update.
        learner._lazy = learner._lazy and any(map(is_lazy, self.loss.parameters()))
        self.capture = None if learner._lazy else learner._capture
        if learner._averages:  # ranks exchange their gradients outside the graph
            self._keep_buffers(None)
        if self.capture is not None and self.capture.reason is None:
            self.entries |= {path: self.entries[path].contiguous() for path in self.paths}
            if not learner._averages:
                self.adam_states = {key: adam.prepare() for key, adam in learner._adams.items()}
        self._rows: list[tuple[int, int]] = []  # each tensor's address, and the bytes of a row

    def run(self, minibatch: Minibatch | None) -> dict[int, Results]:
        """One update, by default on the whole batch, and the results of each phase in it."""
        results = {index: self._phase(index, minibatch) for index in self._due()}
        self.learner.updates += 1
        return results

    def add(self, minibatch: Minibatch) -> None:
        """One update, whose results go into `history`. It may wait in the queue until `flush`."""
        due = [(index, self._whole_program(index, minibatch)) for index in self._due()]
        if any(program is None for _, program in due):
            self.flush()
            for index, results in self.run(minibatch).items():
                self.history.add(index, {k: x[None] for k, x in results.items()}, [minibatch.size])
            return
        addresses = self._addresses(minibatch)
        for index, program in due:
            assert program is not None
            self.queue.add(program, addresses)
            self.queued.append(_Queued(self.waiting, index, program, minibatch))
        self.waiting += 1
        if len(self.queued) >= _MOST_QUEUED or self.queue.nbytes >= _MOST_QUEUED_BYTES:
            self.flush()

    def flush(self) -> None:
        """Make the updates that wait, in one native call."""
        if not self.waiting:
            return
        queue, queued, waiting = self.queue, self.queued, self.waiting
        self.queue, self.queued, self.waiting = Queue(), [], 0
        try:
            columns = queue.run(OK) if queued else {}
        finally:  # also after Ctrl-C
            passed = queue.passed
            self.learner.updates += waiting if passed == len(queued) else queued[passed].update
        if passed < len(queued):
            _, index, program, minibatch = queued[passed]
            row = sum(call.program is program for call in queued[:passed])
            results = {key: column[row] for key, column in columns[program].items()}
            raise NonFiniteError(self._blame(results, minibatch, index))
        for program, own in columns.items():
            calls = [call for call in queued if call.program is program]
            self.history.add(calls[0].phase, own, [call.minibatch.size for call in calls])

    def _due(self) -> list[int]:
        update = self.learner.updates + self.waiting
        return [i for i, phase in enumerate(self.learner.phases) if update % phase.every == 0]

    def _inputs(self, minibatch: Minibatch | None) -> tuple[Leaves, Tensor | None]:
        """The entries, and the rows that are still to be picked from them."""
        if minibatch is None:
            return self.entries, None
        rows = slice(minibatch.start, minibatch.start + minibatch.size)
        if minibatch.order is not None:
            return self.entries, minibatch.order[rows]
        return {path: value[rows] for path, value in self.entries.items()}, None

    def _arguments(self, minibatch: Minibatch | None) -> list[Tensor]:
        entries, rows = self._inputs(minibatch)
        # What is no tensor comes last, for `capture` to refuse.
        others = [value for value in entries.values() if not isinstance(value, Tensor)]
        return [*(entries[path] for path in self.paths), *([] if rows is None else [rows]), *others]

    def _addresses(self, minibatch: Minibatch) -> list[int]:
        """Those of `_arguments`, which take longer to make than a small update takes."""
        if not self._rows:
            tensors = (self.entries[path] for path in self.paths)
            self._rows = [(x.data_ptr(), x.nbytes // self.size[0]) for x in tensors]
        start, _, order = minibatch
        if order is None:
            return [address + start * row for address, row in self._rows]
        return [*(address for address, _ in self._rows), order.data_ptr() + start * order.itemsize]

    def _phase(self, index: int, minibatch: Minibatch | None) -> Results:
        phase, program = self.learner.phases[index], self._program(index, minibatch)
        if program is not None:
            results = program(self._arguments(minibatch))
        else:
            self._keep_buffers(None)
            with torch.enable_grad(), eagerly():
                results = self._gradients(phase, *self._inputs(minibatch))
        if self.learner._averages:
            results = averaging.averaged(results, phase._parameters(), self._real_rows(minibatch))
            results = self._clipped(phase, results)
        if not results.pop(OK):
            raise NonFiniteError(self._blame(results, minibatch, index))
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

    def _real_rows(self, minibatch: Minibatch | None) -> Tensor:
        entries, rows = self._inputs(minibatch)
        size = self._size_of(entries, rows)
        if MASK not in entries:
            return torch.tensor(float(size.numel()), device=self.device)
        return (entries[MASK] if rows is None else entries[MASK][rows]).sum()

    def _size_of(self, entries: Leaves, rows: Tensor | None) -> torch.Size:
        first = next(iter(entries.values())) if rows is None else rows
        return first.shape[: min(len(self.size), 1)] + self.size[1:]

    def _keep_buffers(self, program: Program | None) -> None:
        """Copy those that the program writes, or else all of them."""
        if self.keeps_all:
            return
        known = self.learner._written_buffers
        if program is None or program not in known:
            found = (x for layer in self.loss.modules() for x in layer._buffers.values())
            buffers = [x for x in found if x is not None and not is_lazy(x)]
        if program is None:
            self.keeps_all = True
        elif program in known:
            buffers = known[program]
        else:
            known[program] = buffers = [x for x in buffers if program.writes(x)]
        self.kept = {id(x): (x, x.clone()) for x in buffers} | self.kept

    def _whole_program(self, index: int, minibatch: Minibatch) -> Program | None:
        """One in which machine code does all of the phase, the optimiser's step included."""
        program = self._program(index, minibatch)
        steps = self.adam_states[id(self.learner.phases[index].optimizer)] is not None
        return program if steps and program is not None and program.executable else None

    def _program(self, index: int, minibatch: Minibatch | None) -> Program | None:
        if self.capture is None:
            return None
        place = index, minibatch and minibatch.size
        if place not in self.programs:
            phase = self.learner.phases[index]
            state = self.adam_states[id(phase.optimizer)]
            layout = (tuple(self.paths), len(self.size), tuple(self.groups.items()), self.names)
            key = (index, state, tuple(map(id, phase._parameters())), layout)
            function = partial(self._traced, phase, state is not None)
            program = self.capture.program(function, self._arguments(minibatch), key)
            if program is not None:
                self._keep_buffers(program)
            self.programs[place] = program
        return self.programs[place]

    def _traced(self, phase: Phase, with_step: bool, *arguments: Tensor) -> Results:
        rows = arguments[-1] if len(arguments) > len(self.paths) else None
        with torch.enable_grad():
            results = self._gradients(phase, dict(zip(self.paths, arguments, strict=False)), rows)
        if not with_step:
            return results
        found = ((p, results.pop(("gradient", i), None)) for i, p in enumerate(phase._parameters()))
        gradients = {p: gradient for p, gradient in found if gradient is not None}
        with torch.no_grad():
            self.learner._adams[id(phase.optimizer)].step(gradients, results[OK])
            if phase.after is not None:
                phase.after()
        return packed(results)

    def _gradients(self, phase: Phase, entries: Leaves, rows: Tensor | None) -> Results:
        """Forward, backward and, in a lone process, clipping. Eager and captured updates run it."""
        size = self._size_of(entries, rows)
        if rows is not None:
            entries = {path: _take(value, rows) for path, value in entries.items()}
        batch = build(entries, size, self.groups, self.batch_device)
        if any(self.names):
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
            out = {
                name: call_checked(self.loss, name, batch, partial(getattr(self.loss, name), batch))
                for name in phase.terms
            }
        else:
            value = call_checked(self.loss, "forward", batch, partial(self.loss, batch))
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

    def _blame(self, results: Results, minibatch: Minibatch | None, phase: int) -> str:
        terms = [(name, x) for name, x in metrics_of(results).items() if name.startswith("loss")]
        what = next(
            (f'"{name}" is {x.item()}' for name, x in terms if not x.isfinite().all()),
            "the gradient is not finite",
        )
        entries, rows = self._inputs(minibatch)
        inputs: dict[Path, Tensor] = {path: entries[path] for path in self.paths}
        bad = [path for path, x in inputs.items() if (x if rows is None else x[rows]).isnan().any()]
        cause = f"the batch has NaN in {show(bad[0])}" if bad else "try a lower learning rate"
        where = f"phase {phase} of " if len(self.learner.phases) > 1 else ""
        return f"{what} in {where}update {self.learner.updates + 1}, which was not applied; {cause}"


def _dense(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _take(value: Any, rows: Tensor) -> object:
    return value.index_select(0, rows) if isinstance(value, Tensor) else value[rows]

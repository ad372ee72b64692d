"""One whole update: forward, backward, clipping and the optimiser's step."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from canter import _ranks
from canter._capture import Capture, is_tracing
from canter._capture.adam import TracedAdam
from canter._capture.tracing import MODES
from canter._errors import NonFiniteError, UsageError
from canter._keys import MASK, Leaves, build, groups, leaves, show, unchecked
from canter.modules import set_recurrent_mode
from canter.objectives._networks import layers
from canter.trainers import _averaging

Results = dict[tuple[Any, ...], Tensor]  # ("metric", name), ("batch", *key), ("gradient", i), OK
OK, TOTAL = ("ok",), ("total",)
PACKED = "metrics"  # (PACKED, *names) is a vector of scalar metrics: one output in place of many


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

    With `compile=True` an update that cannot be captured says why, once, and runs eagerly.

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
        compile: bool = False,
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
            results = _Job(self, batch).run(None)
        for kind, *path in results:
            if kind == "batch":
                batch.set(tuple(path), results[kind, *path])
        return unchecked(_metrics(results), torch.Size())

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
        than calling `update` in a loop, because the minibatches are cut inside the graph.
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
        seen = []
        with self._keeping_buffers(), set_recurrent_mode(True if steps else MODES.recurrent):
            batch = getattr(self.loss, "_in_order", lambda x: x)(batch)
            batch = batch.reshape(-1, steps) if steps else batch.reshape(-1)
            job, size = _Job(self, batch), minibatch_size // (steps or 1)
            if self._averages:
                _averaging.check_updates(epochs * -(-len(batch) // size))
            for _ in range(epochs):
                order = torch.randperm(len(batch)).to(job.device)
                seen += [(job.run(rows), len(rows)) for rows in order.split(size)]
        return unchecked(_means(seen), torch.Size())

    def _update_each(self, batch: TensorDictBase, count: int) -> dict[str, Tensor]:
        """`update` on each of `count` equal parts of the batch in turn, and the mean metrics."""
        size = len(batch) // count
        parts = {path: value.split(size) for path, value in leaves(batch).items()}
        first = {path: values[0] for path, values in parts.items()}
        job = _Job(self, build(first, (size, *batch.shape[1:]), groups(batch), batch.device))
        seen = []
        with self._keeping_buffers():
            for index in range(count):
                job.take({path: values[index] for path, values in parts.items()})
                seen.append(job.run(None))
        for key in seen[0]:
            if key[0] == "batch" and all(key in out for out in seen):
                batch.set(key[1:], torch.cat([out[key] for out in seen]))
        return _means([(out, 1) for out in seen])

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


def _metrics(results: Results) -> dict[str, Tensor]:
    return {key[1]: value for key, value in _unpacked(results).items() if key[0] == "metric"}


def _packed(results: Results) -> Results:
    usual = ("metric", 0, torch.float32, results[OK].device)
    scalars = {key: x for key, x in results.items() if (key[0], x.ndim, x.dtype, x.device) == usual}
    if not scalars:
        return results
    rest = {key: x for key, x in results.items() if key not in scalars}
    return {(PACKED, *(name for _, name in scalars)): torch.stack([*scalars.values()])} | rest


def _unpacked(results: Results) -> Results:
    out: Results = {}
    for key, value in results.items():
        if key[0] == PACKED:
            out.update(
                (("metric", name), x) for name, x in zip(key[1:], value.unbind(), strict=True)
            )
        else:
            out[key] = value
    return out


def _means(seen: list[tuple[Results, int]]) -> dict[str, Tensor]:
    """The mean of each scalar metric over the updates that gave it, weighted by their rows."""
    if any(out.keys() != seen[0][0].keys() for out, _ in seen):
        seen = [(_unpacked(out), rows) for out, rows in seen]
    means = {}
    for key in {key for out, _ in seen for key, x in out.items() if key[0] == PACKED or not x.ndim}:
        values, counts = zip(*((out[key], n) for out, n in seen if key in out), strict=True)
        stacked = torch.stack(values).float()
        if min(counts) == max(counts):
            means[key] = stacked.mean(0)
        else:
            means[key] = stacked.new_tensor(counts) @ stacked / sum(counts)
    return dict(sorted(_metrics(means).items()))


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
        self.programs: dict[Any, Any] = {}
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
        self.entries, self.tensors = entries, [entries[path] for path in self.paths]

    def run(self, rows: Tensor | None) -> Results:
        learner = self.learner
        results: Results = {}
        for index, phase in enumerate(learner.phases):
            if learner.updates % phase.every == 0:
                results |= self._phase(index, phase, rows)
        learner.updates += 1
        return results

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

    def _program(self, index: int, phase: Phase, arguments: list[Tensor], count: int | None) -> Any:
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
        return _packed(results) if with_step and len(self.learner.phases) == 1 else results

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
        terms = [(name, x) for name, x in _metrics(results).items() if name.startswith("loss")]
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

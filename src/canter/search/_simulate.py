"""The loop of simulations: select in numba, call the model once, back up in numba."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from canter._capture import Capture, Program, is_tracing
from canter._errors import NonFiniteError, SpecError, UsageError
from canter._keys import Leaves, build
from canter.search._models import DONE, TERMINATED, TRUNCATED, EnvModel, Model, Outcome
from canter.search._trees import BAD_LOGITS, BAD_VALUE, NO_ACTION, PARTS, REWARD, VALUE, Trees

# Logits [rows, actions] and values [rows] for states, and the step that led to them if any.
Predict = Callable[[Leaves, Outcome | None], tuple[Tensor, Tensor]]


class Rule(NamedTuple):
    kind: int
    c1: float
    c2: float


class Simulation:
    """One search. Once made it has its roots, and `run` grows the trees."""

    def __init__(
        self,
        model: Model,
        predict: Predict,
        root: Leaves,
        rows: np.ndarray,
        simulations: int,
        rule: Rule,
        gamma: float,
    ) -> None:
        from canter.search import _kernels

        self._kernels, self.rows = _kernels, rows  # each root's place in the caller's batch
        count, state = len(rows), model.start(root)
        logits, value = predict(state, None)
        logits = _tensor(logits, "logits")
        self.actions = model.actions if isinstance(model, EnvModel) else logits.shape[-1]
        size = sum(x.nbytes for x in state.values()) // count
        self.trees = trees = Trees(count, simulations, self.actions, size)
        self.states = {path: x.new_empty(simulations + 1, *x.shape) for path, x in state.items()}
        for path, x in state.items():
            self.states[path][0] = x
        self._chosen = np.zeros((2, count), np.int64)
        self._search = trees.edges, trees.nodes, trees.roots, trees.scores, self._chosen, *rule
        self._gamma = gamma
        self._zeros = torch.zeros(count, dtype=torch.float32, device=logits.device)
        self._ones = self._zeros.new_ones(count * self.actions)
        before = Outcome(state, self._zeros, None, None, None)
        self._advance(0, self._report(before, logits, value, root.get(model.legal)))

    def run(self, model: Model, predict: Predict, capture: Capture | None) -> None:
        paths, chosen = list(self.states), torch.from_numpy(self._chosen)
        flat = [x.flatten(0, 1) for x in self.states.values()]
        slots = [(path, x.unbind(0)) for path, x in self.states.items()]
        there = chosen.to(flat[0].device)
        arguments = [*there, *flat]

        def call_model(at: Tensor, action: Tensor, *states: Tensor) -> dict[Any, Tensor]:
            parents = {path: x.index_select(0, at) for path, x in zip(paths, states, strict=True)}
            step = model.step(parents, action)
            logits, value = predict(step.state, step)
            report = self._report(step, logits, value, step.state.get(model.legal))
            return {"report": report, **step.state}

        def simulate(new: int, program: Program | None) -> None:
            if there is not chosen:
                there.copy_(chosen)
            out = call_model(*arguments) if program is None else program(arguments)
            for path, own in slots:
                own[new].copy_(out[path])
            self._advance(new, out["report"])

        self._kernels.select(*self._search)
        simulate(1, None)  # lazy layers make their weights neither in a graph nor in inference mode
        program = None if capture is None else capture.program(call_model, arguments, ())
        with torch.inference_mode(program is None), torch.no_grad():
            for new in range(2, self.trees.nodes.shape[1]):
                simulate(new, program)

    def _report(self, step: Outcome, logits: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """All that the kernels need, as one tensor, because each costs a conversion."""
        zeros, ones, flat = self._zeros, self._ones, self._flat
        if is_tracing():  # the graph outlives this search
            zeros, ones = (torch.full(x.shape, n).to(x) for x, n in ((zeros, 0.0), (ones, 1.0)))
        return torch.cat(
            [
                flat(value, "values"),
                flat(step.reward, "rewards"),
                zeros if step.passes is None else flat(step.passes, "players"),
                zeros if step.done is None else flat(step.done, "done flags"),
                zeros if step.terminated is None else flat(step.terminated, "done flags"),
                flat(logits, "logits", self.actions),
                ones if mask is None else flat(mask, "action mask", self.actions),
            ]
        )

    def _flat(self, x: Any, name: str, width: int | None = None) -> Tensor:
        """[roots] or [roots, width] as a part of a report."""
        shape = (len(self.rows),) if width is None else (len(self.rows), width)
        found = _tensor(x, name).shape
        if found != shape and (width is not None or found != (*shape, 1)):
            raise SpecError(
                f"the search needs {name} of shape {list(shape)}, but got {list(found)}"
            )
        if x.dtype is not torch.float32 or x.device != self._zeros.device:
            x = x.to(self._zeros)
        return x.ravel() if len(found) > 1 else x

    def _advance(self, new: int, report: Tensor) -> None:
        numbers = report.numpy() if report.is_cpu else report.cpu().numpy()
        fault, tree = self._kernels.advance(*self._search, self._gamma, new, numbers)
        if not fault:
            return
        count, where = len(self.rows), f"root {self.rows[tree]}"
        parts = numbers[: PARTS * count].reshape(PARTS, count)[:, tree]
        logits, legal = numbers[PARTS * count :].reshape(2, count, -1)[:, tree]
        if new:
            where = f"the state that the actions {self._path(tree, new)} reach from {where}"
        if fault == NO_ACTION:
            cause = "every legal logit is -inf" if legal.any() else "its mask is all false"
            raise UsageError(f"{where} has no legal action, though it is not done: {cause}")
        name, bad = {BAD_LOGITS: ("logits", logits), BAD_VALUE: ("value", parts[VALUE])}.get(
            fault, ("reward", parts[REWARD])
        )
        kind = "NaN" if np.isnan(bad).any() else "infinity"
        raise NonFiniteError(
            f"the model returned {kind} in the {name} of {where}; "
            "look for a learning rate that is too high, or inputs that are too large"
        )

    def steps(self, model: Model, tree: int) -> tuple[Any, ...]:
        """A tree's steps; the one that each follows; and visits and values, the root's first."""
        nodes, edges = self.trees.nodes[tree], self.trees.edges[tree]
        ids = nodes["visits"].nonzero()[0]
        own = nodes[ids[1:]]
        # Siblings in the order of their actions. Parents were made, and so come, before them.
        order = np.lexsort((own["action"], own["parent"]))
        ids, own = np.append(0, ids[1:][order]), own[order]
        done, terminated = own["final"] > 0, own["terminated"] > 0
        flags: Leaves = {DONE: done, TERMINATED: terminated, TRUNCATED: done & ~terminated}
        entries: Leaves = {
            model.action: model.encode(torch.tensor(own["action"], dtype=torch.int64))
        }
        entries["next", *model.reward] = torch.tensor(own["reward"][:, None], dtype=torch.float32)
        for path, flag in flags.items():
            entries["next", *path] = torch.tensor(flag[:, None])
            entries[path] = torch.zeros(len(own), 1, dtype=torch.bool)
        for path, x in self.states.items():
            entries[path] = x[own["parent"].tolist(), tree]
            entries["next", *path] = x[ids[1:].tolist(), tree]
        place = np.zeros(len(nodes), np.int64)
        place[ids] = np.arange(-1, len(own))
        mean = nodes[0]["total"] / nodes[0]["visits"]
        values = np.append(mean, edges["value"][own["parent"], own["action"]])
        return build(entries, (len(own),)), place[own["parent"]], nodes["visits"][ids], values

    def _path(self, tree: int, node: int) -> list[int]:
        actions = []
        while node:
            node, action = self.trees.nodes[tree, node][["parent", "action"]].item()
            actions.append(action)
        return actions[::-1]


def _tensor(x: object, name: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise SpecError(f"the {name} must be a tensor, not a {type(x).__name__}")
    return x

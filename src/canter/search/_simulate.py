"""The loop of simulations: select in numba, call the model once, back up in numba."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from canter._capture import Capture, Program
from canter._errors import NonFiniteError, SpecError, UsageError
from canter._keys import Leaves, build
from canter.search._models import DONE, TERMINATED, TRUNCATED, EnvModel, Model, Outcome
from canter.search._trees import BAD_LOGITS, BAD_VALUE, NO_ACTION, Trees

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
    ) -> None:
        from canter.search import _kernels

        self._kernels, self.rows = _kernels, rows  # each root's place in the caller's batch
        count, state = len(rows), model.start(root)
        logits, value = predict(state, None)
        self.actions = model.actions if isinstance(model, EnvModel) else logits.shape[-1]
        size = sum(x.nbytes for x in state.values()) // count
        self.trees = Trees(count, simulations, self.actions, size)
        self.states = {path: x.new_empty(simulations + 1, *x.shape) for path, x in state.items()}
        for path, x in state.items():
            self.states[path][0] = x
        self.terminated = np.zeros((simulations + 1, count), bool)
        self._all, self._none = np.ones((count, self.actions), bool), np.zeros(count, bool)
        zeros = np.zeros(count, np.float32)
        self._grow(0, logits, root.get(model.legal), value, zeros, np.zeros(count), self._none)

    def run(
        self, model: Model, predict: Predict, rule: Rule, gamma: float, capture: Capture | None
    ) -> None:
        trees, count, paths = self.trees, len(self.rows), list(self.states)
        rows, actions = np.zeros((2, count), np.int64)
        selection = trees.edges, trees.nodes, trees.roots, trees.scores, *rule, rows, actions
        chosen = [torch.from_numpy(rows), torch.from_numpy(actions)]
        flat = [x.flatten(0, 1) for x in self.states.values()]
        slots = [(path, x.unbind(0)) for path, x in self.states.items()]
        arguments, plain = [*(x.to(flat[0].device) for x in chosen), *flat], np.full(count, gamma)

        def call_model(at: Tensor, action: Tensor, *states: Tensor) -> dict[Any, Tensor]:
            parents = {path: x.index_select(0, at) for path, x in zip(paths, states, strict=True)}
            step = model.step(parents, action)
            logits, value = predict(step.state, step)
            out: dict[Any, Any] = {"logits": logits, "value": value, "reward": step.reward}
            out.update(step.state)
            if step.done is not None:
                out["done"], out["terminated"] = step.done, step.terminated
            if step.passes is not None:
                out["passes"] = step.passes
            return out

        def simulate(new: int, program: Program | None) -> None:
            self._kernels.select(*selection)
            if arguments[0] is not chosen[0]:
                for there, here in zip(arguments, chosen, strict=False):
                    there.copy_(here)
            out = call_model(*arguments) if program is None else program(arguments)
            for path, own in slots:
                own[new].copy_(out[path])
            discount, done = plain, self._none
            if "passes" in out:
                discount = np.where(self._array(out["passes"], "players", bool), -gamma, gamma)
            if "done" in out:
                done = self._array(out["done"], "done flags", bool)
                self.terminated[new] = self._array(out["terminated"], "done flags", bool)
                discount = np.where(self.terminated[new], 0.0, discount)
            step = self._array(out["reward"], "rewards", np.float32), discount, done
            self._grow(new, out["logits"], out.get(model.legal), out["value"], *step)

        simulate(1, None)  # lazy layers make their weights neither in a graph nor in inference mode
        program = None if capture is None else capture.program(call_model, arguments, ())
        with torch.inference_mode(program is None), torch.no_grad():
            for new in range(2, len(self.terminated)):
                simulate(new, program)

    def _grow(
        self, new: int, logits: Tensor, mask: Tensor | None, value: Tensor, *step: Any
    ) -> None:
        trees, width = self.trees, self.actions
        legal = self._all if mask is None else self._array(mask, "action mask", bool, width)
        numbers = self._array(logits, "logits", np.float32, width)
        values = self._array(value, "values", np.float32)
        fault, tree = self._kernels.grow(
            trees.edges, trees.nodes, trees.roots, new, numbers, legal, values, *step
        )
        if not fault:
            return
        where = f"root {self.rows[tree]}"
        if new:
            where = f"the state that the actions {self._path(tree, new)} reach from {where}"
        if fault == NO_ACTION:
            cause = "every legal logit is -inf" if legal[tree].any() else "its mask is all false"
            raise UsageError(f"{where} has no legal action, though it is not done: {cause}")
        name, bad = {BAD_LOGITS: ("logits", numbers), BAD_VALUE: ("value", values)}.get(
            fault, ("reward", step[0])
        )
        kind = "NaN" if np.isnan(bad[tree]).any() else "infinity"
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
        done, terminated = own["final"] > 0, self.terminated[ids[1:], tree]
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

    def _array(self, x: Any, name: str, dtype: Any, width: int | None = None) -> np.ndarray:
        """[roots] or [roots, width], in the one layout that the kernels are compiled for."""
        shape = (len(self.rows),) if width is None else (len(self.rows), width)
        try:
            array = x.numpy()
        except (TypeError, RuntimeError):  # another device, a gradient, or bfloat16
            array = x.detach().to("cpu", torch.float32).numpy()
        except AttributeError:
            raise SpecError(f"the {name} must be a tensor, not a {type(x).__name__}") from None
        if array.shape != shape:
            if width is not None or array.shape != (*shape, 1):
                raise SpecError(
                    f"the search needs {name} of shape {list(shape)}, but got {list(array.shape)}"
                )
            array = array[:, 0]
        return np.ascontiguousarray(array, dtype)

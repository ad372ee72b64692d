"""What the searches share: from a TensorDict to roots, and from trees back to a TensorDict."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, interaction_type
from torch import Tensor

from canter._capture import Capture, is_tracing
from canter._capture.tracing import CannotCapture
from canter._clock import counted_as
from canter._errors import SpecError, UsageError
from canter._keys import Leaves, Path, as_key, as_path, leaves, show
from canter._trees import State
from canter.data import MCTSForest, Tree
from canter.envs import EnvBase
from canter.envs._acting import device_of
from canter.search._models import (
    DONE,
    STATE,
    TERMINATED,
    TRUNCATED,
    EnvModel,
    LatentModel,
    LearnedModel,
    Model,
    Outcome,
)
from canter.search._simulate import Predict, Rule, Simulation
from canter.search._trees import Trees

MAX_SIMULATIONS = 10**7
OUTPUTS = ("search_probs", "search_value", "search_visits")
Choice = tuple[np.ndarray, np.ndarray, np.ndarray]  # actions, their distribution, and its value


class Search(TensorDictModuleBase):
    """A policy that searches. A subclass gives its rule, and what it does at the roots."""

    _traceable = False  # it selects nodes outside torch, and captures only its model

    def __init__(
        self,
        model: EnvBase | LearnedModel,
        network: Callable[..., object] | None,
        simulations: int,
        gamma: float,
        compile: bool,
    ) -> None:
        super().__init__()
        self._model: Model
        if isinstance(model, LearnedModel):
            self.model, self._model = model, LatentModel(model)
        elif isinstance(model, EnvBase):
            self._model = EnvModel(model)  # no submodule: an env is not part of the weights
        else:
            raise TypeError(
                f"a search takes an env or a LearnedModel, not a {type(model).__name__}"
            )
        if network is not None:
            self.network = network
        self.simulations = whole("simulations", simulations)
        self.gamma = within("gamma", gamma, 0, 1)
        self.in_keys = [as_key(path) for path in self._model.paths]
        self.out_keys = [as_key(self._model.action), *OUTPUTS]
        self._last: Simulation | None = None
        self._compile = compile
        self._capture: tuple[int, object, Capture] | None = None  # with its roots and its network

    def _rule(self) -> Rule:
        raise NotImplementedError

    def _begin(self, trees: Trees, explore: bool) -> None:
        """Prepare the roots, which have their priors."""

    def _choose(self, trees: Trees, explore: bool) -> Choice:
        raise NotImplementedError

    @counted_as("search")
    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if is_tracing():
            raise CannotCapture("a search selects its nodes outside torch")
        model, size = self._model, tensordict.batch_size
        if not size.numel():
            raise UsageError("the batch of roots is empty")
        root = {
            path: x.reshape(size.numel(), *x.shape[len(size) :])
            for path, x in leaves(tensordict).items()
            if isinstance(x, Tensor)
        }
        if isinstance(model, EnvModel):
            model.check(root, size)
        # A batched rollout goes on asking about episodes that are over. They get zeros.
        rows = np.arange(size.numel())
        if DONE in root and root[DONE].any():
            rows = rows[~root[DONE].reshape(len(rows), -1).any(1).numpy(force=True)]
            if not len(rows):
                raise UsageError("every root is done, so there is no legal action to search")
            root = {path: x[rows] for path, x in root.items()}
        explore, predict = interaction_type() is InteractionType.RANDOM, self._predictor()
        self._last = None
        settings = whole("simulations", self.simulations), self._rule(), float(self.gamma)
        search = Simulation(model, predict, root, rows, *settings)
        self._begin(search.trees, explore)
        search.run(model, predict, self._capture_for(len(rows)))
        action, probs, value = self._choose(search.trees, explore)
        visits = search.trees.edges["visits"][:, 0]
        found = [model.encode(torch.from_numpy(action)), torch.tensor(probs, dtype=torch.float32)]
        found += [torch.tensor(value[:, None], dtype=torch.float32), torch.tensor(visits).long()]
        device = root[model.paths[0]].device
        for key, x in zip(self.out_keys, found, strict=True):
            full = x.new_zeros(size.numel(), *x.shape[1:])
            full[rows] = x
            tensordict.set(key, full.view(size + x.shape[1:]).to(device))
        self._last = search
        return tensordict

    def get_tree(
        self, index: int = 0, *, max_depth: int | None = None, forest: MCTSForest | None = None
    ) -> Tree:
        """The tree of root `index` of the last search, counted through its flattened batch.

        It is merged into `forest`, or into a new one. Each vertex is one step, with its `visits`
        and its `value`: the mean return of the player who took that step.
        """
        if (search := self._last) is None:
            raise UsageError("there is no tree before the first search")
        if index not in search.rows:
            raise UsageError(f"unknown root: the last search had no root {index}, or it was done")
        steps, follows, visits, values = search.steps(self._model, list(search.rows).index(index))
        if forest is None:
            after = leaves(steps.get("next")).keys() - {
                DONE,
                TERMINATED,
                TRUNCATED,
                self._model.reward,
            }
            forest = MCTSForest(
                observation_keys=sorted(after),
                action_keys=[self._model.action],
                reward_keys=[self._model.reward],
            )
        forest._graft(steps, follows, visits=visits, value=values)
        return forest.get_tree(steps[0], max_depth=max_depth, compact=False)

    def _capture_for(self, roots: int) -> Capture | None:
        """Batches shrink as games end, and a graph for each size would cost more than it saves."""
        if not self._compile:
            return None
        if self._capture is None or self._capture[1] is not self.network:
            model = self._model.env if isinstance(self._model, EnvModel) else self.model
            self._capture = roots, self.network, Capture("the search's model", model, self.network)
        return self._capture[2] if self._capture[0] == roots else None

    def _predictor(self) -> Predict:
        network: Any = self.network
        model, device = self._model, device_of(network)

        def on_device(state: Leaves) -> Leaves:
            return state if device is None else {path: x.to(device) for path, x in state.items()}

        def from_tensordict(state: Leaves, _: Outcome | None) -> tuple[Tensor, Tensor]:
            if missing := [key for key in network.in_keys if as_path(key) not in state]:
                raise _not_a_state(as_path(missing[0]), state)
            out = network(model.tensordict(on_device(state), len(next(iter(state.values())))))
            logits, value = out.get("logits", None), out.get("state_value", None)
            if logits is None or value is None:
                raise SpecError('the network must write "logits" and "state_value"')
            return logits, value

        path = STATE if isinstance(model, LatentModel) else ("observation",)

        def from_tensor(state: Leaves, _: Outcome | None) -> tuple[Tensor, Tensor]:
            if (x := state.get(path)) is None:
                raise _not_a_state(path, state)
            out = network(x if device is None else x.to(device))
            if not isinstance(out, tuple | list) or len(out) != 2:
                raise SpecError("the network must return (logits, value)")
            return out[0], out[1]

        return from_tensordict if hasattr(network, "in_keys") else from_tensor

    def __getstate__(self) -> State:
        return super().__getstate__() | {"_last": None, "_capture": None}


def _not_a_state(path: Path, state: Leaves) -> SpecError:
    return SpecError(
        f"the network reads {show(path)}, but a state has {', '.join(map(show, state))}; "
        "a TensorDictModule can name the entries that it reads"
    )


def whole(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= MAX_SIMULATIONS:
        raise ValueError(f"{name} must be a whole number from 1 to {MAX_SIMULATIONS:,}: {value!r}")
    return int(value)


def within(name: str, value: float, low: float, high: float = math.inf) -> float:
    if not (low <= value <= high and math.isfinite(value)):
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be finite and {bounds}, got {value}")
    return float(value)

"""The three searches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter._keys import Leaves
from canter.envs import EnvBase
from canter.envs._core import overrides
from canter.envs.native.games import InARow
from canter.search._base import Choice, Search, whole, within
from canter.search._models import EnvModel, LearnedModel, Outcome
from canter.search._simulate import Predict, Rule
from canter.search._trees import GUMBEL, PUCT, UCT, Trees

_PUCT_BASE = 19_652.0  # visits over which the weight of the prior grows by log 2


class PUCTSearch(Search):
    """AlphaZero's search (Silver et al. 2018), with values scaled by their range in the tree.

    It writes `"action"`, and `"search_probs"`, `"search_value"` and `"search_visits"`. The
    probabilities are the shares of visits. It takes the most visited action, unless the
    exploration type is RANDOM: then the root's prior gets noise and the action is drawn.

    Args:
        model: a stateless env, or a `LearnedModel`.
        network: maps states to `(logits, value)`. An env's state is its `"observation"`. A
            TensorDictModule reads what it likes, and writes `"logits"` and `"state_value"`.
        exploration: the weight of the prior.
        dirichlet_alpha: the concentration of the noise, which has the share `noise_fraction`.
        temperature: actions are drawn in proportion to visits ** (1 / temperature).
        compile: capture the model and the network as one graph, for the first number of roots.

    >>> import torch
    >>> from canter.envs.native import TicTacToe
    >>> from canter.search import PUCTSearch
    >>> knows_nothing = lambda board: (torch.zeros(len(board), 9), torch.zeros(len(board)))
    >>> search = PUCTSearch(TicTacToe(), knows_nothing, simulations=32)
    >>> TicTacToe(8).rollout(3, search)["search_probs"].shape
    torch.Size([8, 3, 9])
    """

    def __init__(
        self,
        model: EnvBase | LearnedModel,
        network: Callable[..., object],
        simulations: int,
        *,
        gamma: float = 1.0,
        exploration: float = 1.25,
        dirichlet_alpha: float = 0.3,
        noise_fraction: float = 0.25,
        temperature: float = 1.0,
        compile: bool = False,
    ) -> None:
        super().__init__(model, _callable(network), simulations, gamma, compile)
        self.exploration = within("exploration", exploration, 0)
        self.dirichlet_alpha = within("dirichlet_alpha", dirichlet_alpha, 1e-6)
        self.noise_fraction = within("noise_fraction", noise_fraction, 0, 1)
        self.temperature = within("temperature", temperature, 0)

    def _rule(self) -> Rule:
        return Rule(PUCT, float(self.exploration), _PUCT_BASE)

    def _begin(self, trees: Trees, explore: bool) -> None:
        if explore and self.noise_fraction:
            prior = trees.edges["prior"][:, 0]
            alpha = torch.full(prior.shape, self.dirichlet_alpha, dtype=torch.float64)
            noise = torch.distributions.Gamma(alpha, 1.0).sample().numpy().clip(1e-200) * (
                prior > 0
            )
            noise /= noise.sum(1, keepdims=True)
            prior[...] = (1 - self.noise_fraction) * prior + self.noise_fraction * noise

    def _choose(self, trees: Trees, explore: bool) -> Choice:
        return _by_visits(trees, self.temperature if explore else 0)


class GumbelSearch(Search):
    """Gumbel AlphaZero and MuZero (Danihelka et al. 2022), which need few simulations.

    It draws `max_actions` actions at the root, and finds the best of them by sequential halving.
    `"search_probs"` is softmax(logits + sigma(Q)), where sigma(Q) is Q, scaled by its range in
    the tree, times `(visit_offset + most visits) * value_scale`. The draw is random only if the
    exploration type is RANDOM. The other arguments and keys are those of `PUCTSearch`.

    >>> import torch
    >>> from canter.envs.native import ConnectFour
    >>> from canter.search import GumbelSearch
    >>> knows_nothing = lambda board: (torch.zeros(len(board), 7), torch.zeros(len(board)))
    >>> game = ConnectFour()
    >>> GumbelSearch(game, knows_nothing, 24, max_actions=4)(game.reset())["search_visits"]
    tensor([9, 9, 3, 3, 0, 0, 0])
    """

    def __init__(
        self,
        model: EnvBase | LearnedModel,
        network: Callable[..., object],
        simulations: int,
        *,
        gamma: float = 1.0,
        max_actions: int = 16,
        visit_offset: float = 50.0,
        value_scale: float = 1.0,
        compile: bool = False,
    ) -> None:
        super().__init__(model, _callable(network), simulations, gamma, compile)
        self.max_actions = whole("max_actions", max_actions)
        self.visit_offset = within("visit_offset", visit_offset, 0)
        self.value_scale = within("value_scale", value_scale, 0)

    def _rule(self) -> Rule:
        return Rule(GUMBEL, float(self.visit_offset), float(self.value_scale))

    def _begin(self, trees: Trees, explore: bool) -> None:
        scores = _log(trees.edges["prior"][:, 0]) + (_gumbel(trees.scores.shape) if explore else 0)
        rank = np.argsort(-scores, 1, kind="stable").argsort(1)
        trees.scores[...] = np.where(
            rank < min(self.max_actions, self.simulations), scores, -np.inf
        )
        trees.roots["left"] = left = np.isfinite(trees.scores).sum(1)
        trees.roots["rounds"] = np.ceil(np.log2(left.clip(2)))

    def _choose(self, trees: Trees, explore: bool) -> Choice:
        from canter.search._kernels import improved

        _, offset, scale = self._rule()
        probs, mixed = improved(trees.edges, trees.nodes, trees.roots, offset, scale)
        visits, q = trees.edges["visits"][:, 0], trees.edges["value"][:, 0]
        width = trees.roots["high"] - trees.roots["low"]
        sigma = (offset + visits.max(1)) * scale / np.where(width > 0, width, np.inf)
        action = (trees.scores + sigma[:, None] * q).argmax(1)
        return action, probs, (probs * np.where(visits > 0, q, mixed[:, None])).sum(1)


class UCTSearch(Search):
    """Plain UCT (Kocsis and Szepesvari 2006): no network, and one random playout for each leaf.

    It takes the most visited action, and writes the keys of `PUCTSearch`.

    Args:
        env: a stateless env.
        exploration: UCB1's constant, in units of reward. The default suits returns from -1 to 1.
        max_playout: a playout is cut off after this many steps.

    >>> import torch
    >>> from canter.envs.native import TicTacToe
    >>> from canter.search import UCTSearch
    >>> game, moves = TicTacToe(), iter([0, 4, 1])
    >>> played = game.rollout(3, lambda td: td.set("action", torch.tensor(next(moves))))
    >>> UCTSearch(game, 500)(played[-1]["next"])["action"]  # blocks the top row
    tensor(2)
    """

    def __init__(
        self,
        env: EnvBase,
        simulations: int,
        *,
        gamma: float = 1.0,
        exploration: float = 2**0.5,
        max_playout: int = 1000,
    ) -> None:
        if not isinstance(env, EnvBase):
            raise TypeError(f"UCT plays its episodes out in an env, not in a {type(env).__name__}")
        super().__init__(env, None, simulations, gamma, False)
        self.exploration = within("exploration", exploration, 0)
        self.max_playout = whole("max_playout", max_playout)

    def _rule(self) -> Rule:
        return Rule(UCT, float(self.exploration), 0.0)

    def _choose(self, trees: Trees, explore: bool) -> Choice:
        return _by_visits(trees, 0)

    def _predictor(self) -> Predict:
        model = self._model
        assert isinstance(model, EnvModel)

        def predict(state: Leaves, step: Outcome | None) -> tuple[Tensor, Tensor]:
            count = len(state[model.paths[0]])
            value = torch.zeros(count, device=model.device)
            if step is not None and step.done is not None and not step.done.all():
                rows = ~step.done.reshape(count)
                value[rows] = self._play_out(model, {path: x[rows] for path, x in state.items()})
            return torch.rand(count, model.actions), value  # the order in which to try them

        return predict

    def _play_out(self, model: EnvModel, state: Leaves) -> Tensor:
        """The return of random play, for the player to move in each state."""
        env, count = model.env, len(state[model.paths[0]])
        if (
            isinstance(env, InARow)
            and not overrides(env, "_step", "step")
            and self.max_playout >= len(env._lines)
        ):
            return env._play_out(state["observation",], float(self.gamma)).to(model.device)
        returns = torch.zeros(count, device=model.device)
        rows, weight = torch.arange(count, device=model.device), torch.ones_like(returns)
        for _ in range(self.max_playout):
            out = model.step(state, model.random_actions(state, len(rows)))
            returns[rows] += weight * out.reward.reshape(-1)
            weight = weight * self.gamma
            if out.passes is not None:
                weight = weight.where(~out.passes, -weight)
            assert out.done is not None
            going = ~out.done.reshape(-1)
            state = {path: x[going] for path, x in out.state.items()}
            rows, weight = rows[going], weight[going]
            if not len(rows):
                break
        return returns


def _by_visits(trees: Trees, temperature: float) -> Choice:
    visits, q = trees.edges["visits"][:, 0], trees.edges["value"][:, 0]
    if temperature:
        action = (_log(visits) + temperature * _gumbel(visits.shape)).argmax(1)
    else:
        action = np.where(visits == visits.max(1, keepdims=True), q, -np.inf).argmax(1)
    probs = visits / visits.sum(1, keepdims=True)
    return action, probs, (probs * q).sum(1)


def _log(x: np.ndarray) -> np.ndarray:
    return np.log(x, out=np.full(x.shape, -np.inf), where=x > 0)


def _gumbel(shape: tuple[int, ...]) -> np.ndarray:
    return -np.log(-np.log(torch.rand(shape, dtype=torch.float64).numpy().clip(1e-300)))


def _callable(network: object) -> Any:
    if not callable(network):
        raise TypeError(f"the network must be callable, not a {type(network).__name__}")
    return network

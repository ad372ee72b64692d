"""One policy against another."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from canter._devices import widest_float
from canter._errors import UsageError
from canter._keys import Leaves, leaves
from canter.envs import EnvBase
from canter.envs._acting import Acting, device_of
from canter.search._base import Search
from canter.search._models import DONE, PLAYER, EnvModel
from canter.search._policies import UCTSearch

Policy = Callable[..., Any] | None


@dataclasses.dataclass(frozen=True)
class Match:
    """What `play_match` found. A return is the policy's rewards less its opponent's."""

    wins: int
    draws: int
    losses: int
    returns: list[float]
    lengths: list[int]


@torch.no_grad()
def play_match(
    env: EnvBase,
    policy: Policy,
    opponent: Policy,
    games: int,
    *,
    random_moves: int = 0,
    max_steps: int = 30_000,
) -> Match:
    """Play `games` games of a stateless two-player env, all at once. None plays at random.

    `policy` has the first move in games 0, 2, 4 and so on. The first `random_moves` moves of each
    game are random: without them, two deterministic players repeat the same two games.

    >>> from canter.envs.native import TicTacToe
    >>> from canter.search import UCTSearch, play_match
    >>> game = TicTacToe()
    >>> match = play_match(game, UCTSearch(game, 200), None, games=20)
    >>> match.wins > 10 and match.wins + match.draws + match.losses == 20
    True
    """
    model = EnvModel(env)
    env = model.env
    if model.players != 2:
        raise UsageError('a match needs a two-player env, whose "player" says who is to move')
    if games < 1 or max_steps < 1 or random_moves < 0:
        raise ValueError("games and max_steps must be at least 1, and random_moves at least 0")
    sides = [None if p is None else Acting(env, p, device_of(p)) for p in (policy, opponent)]
    now = {p: x.clone() for p, x in leaves(model.openings(games)).items()}
    seat = now[PLAYER].reshape(games).long() ^ (torch.arange(games, device=model.device) % 2)
    returns, lengths = (
        torch.zeros_like(seat, dtype=widest_float(seat.device)),
        torch.zeros_like(seat),
    )

    def move(rows: Tensor, acting: Acting | None) -> Tensor:
        root, size = {path: x[rows] for path, x in now.items()}, torch.Size([len(rows)])
        if acting is None:
            action = model.encode(model.random_actions(root, len(rows)))
        else:
            action = acting({path: x.clone() for path, x in root.items()}, size)[model.action]
        out: Leaves = leaves(env._next_of(model.tensordict(root | {model.action: action}, *size)))
        for path in now.keys() & out.keys():
            now[path][rows] = out[path]
        lengths[rows] += 1
        return out[model.reward].reshape(size)

    for step in range(max_steps):
        going = ~now[DONE].reshape(games)
        if not going.any():
            break
        own = now[PLAYER].reshape(games) == seat
        for acting, turn, sign in zip(sides, (own, ~own), (1, -1), strict=True):
            if len(rows := (going & turn).nonzero()[:, 0]):
                returns[rows] += sign * move(rows, None if step < random_moves else acting)
    wins, losses = int((returns > 0).sum()), int((returns < 0).sum())
    return Match(wins, games - wins - losses, losses, returns.tolist(), lengths.tolist())


def play_against_uct(
    search: Search, env: EnvBase, episodes: int, max_steps: int
) -> list[tuple[float, int]]:
    """How `evaluate` scores a search in a two-player game. Empty for a game of one player."""
    if isinstance(search._model, EnvModel):  # an evaluation with a seed must repeat
        search._model.env.set_seed(int(torch.randint(2**32, ())))
    if search._model.players == 1:
        return []
    opponent = UCTSearch(env, search.simulations)
    match = play_match(env, search, opponent, episodes, max_steps=max_steps)
    return list(zip(match.returns, match.lengths, strict=True))

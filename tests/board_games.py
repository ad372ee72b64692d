"""Tic-tac-toe solved in plain Python, and what is needed to hold an agent against it."""

import functools

import torch
from tensordict import TensorDict

from canter.envs.native import TicTacToe

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
EMPTY = (0,) * 9  # a board has 1 for the player to move, and -1 for the other


def lost(board):
    return any(all(board[cell] == -1 for cell in line) for line in LINES)


def moves(board):
    return [] if lost(board) else [cell for cell in range(9) if not board[cell]]


def after(board, cell):
    return tuple(-1 if i == cell else -stone for i, stone in enumerate(board))


@functools.cache
def minimax(board):
    return max((-minimax(after(board, cell)) for cell in moves(board)), default=-lost(board))


def is_best(board, cell):
    return cell in moves(board) and -minimax(after(board, cell)) == minimax(board)


@functools.cache
def positions():
    """Every position that can be reached, and in which the game goes on."""
    found, layer = [], {EMPTY}
    while layer := sorted(board for board in layer if moves(board)):
        found += layer
        layer = {after(board, cell) for board in layer for cell in moves(board)}
    return found


def as_roots(boards):
    cells = torch.tensor(boards)
    return TensorDict(
        observation=torch.stack([cells == 1, cells == -1], 1).float().view(-1, 2, 3, 3),
        player=(cells != 0).sum(1) % 2,
        action_mask=cells == 0,
        batch_size=[len(boards)],
    )


def games_lost(policy):
    """As first and as second player, over every line that an opponent can play."""
    game, counts = TicTacToe(), [0, 0]
    for seat in (0, 1):
        now = as_roots([EMPTY])
        for ply in range(9):
            if ply % 2 == seat:
                now = policy(now)
            else:
                rows, actions = now["action_mask"].nonzero().T
                now = now[rows].set("action", actions)
            now = game.step(now)["next"]
            counts[seat] += int(now["reward"].sum()) * (ply % 2 != seat)
            if not len(now := now[~now["done"][:, 0]]):
                break
    return counts

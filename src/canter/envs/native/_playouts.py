"""Random games of `InARow`, played to their end."""

import numpy as np

from canter._jit import kernel


@kernel
def play_out(
    stones: np.ndarray,  # [games, 2, cells], those of the player to move first
    noise: np.ndarray,  # [games, cells], uniform in [0, 1)
    lines: np.ndarray,  # [cells, lines]
    length: int,
    actions: int,
    gamma: float,
) -> np.ndarray:
    games, _, cells = stones.shape
    returns = np.zeros(games, np.float32)
    counts = np.empty((2, lines.shape[1]), np.int8)  # each side's stones on each line
    free = np.empty(actions, np.int64)  # the cell that each legal action would fill
    for game in range(games):
        counts[:] = 0
        legal = 0
        for action in range(actions):
            free[legal] = -1
            for cell in range(action, cells, actions):
                if stones[game, 0, cell] or stones[game, 1, cell]:
                    side = int(stones[game, 1, cell])
                    for line in range(lines.shape[1]):
                        counts[side, line] += lines[cell, line]
                else:
                    free[legal] = cell
            legal += free[legal] >= 0
        move = 0
        while legal:
            choice, side, won = int(noise[game, move] * legal), move % 2, False
            for line in range(lines.shape[1]):
                counts[side, line] += lines[free[choice], line]
                won |= counts[side, line] == length
            if won:
                returns[game] = (-gamma) ** move
                break
            free[choice] -= actions
            if free[choice] < 0:
                legal -= 1
                free[choice] = free[legal]
            move += 1
    return returns

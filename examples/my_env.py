"""An env of your own, with a Dict observation and an action mask.

Train on it with `canter train ppo examples/my_env.py:MyEnv`.
"""

import gymnasium
import numpy as np
from gymnasium import spaces

MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class MyEnv(gymnasium.Env):
    """Walk to a goal on a grid. Each step costs 0.1, the goal pays 1, and edges mask moves."""

    def __init__(self, size=6):
        self.size = size
        place = spaces.Box(0, size - 1, (2,), np.float32)
        self.observation_space = spaces.Dict(
            position=place, goal=place, action_mask=spaces.MultiBinary(len(MOVES))
        )
        self.action_space = spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(self.size**2, 2, replace=False)
        self.position, self.goal = np.stack(np.divmod(cells, self.size), 1)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        if not self.legal()[action]:
            raise ValueError(f"move {action} leaves the grid")
        self.position = self.position + MOVES[action]
        self.steps += 1
        arrived = bool((self.position == self.goal).all())
        return self.observe(), 1.0 if arrived else -0.1, arrived, self.steps >= 30, {}

    def legal(self):
        after = self.position + MOVES
        return ((after >= 0) & (after < self.size)).all(1)

    def observe(self):
        return {
            "position": self.position.astype(np.float32),
            "goal": self.goal.astype(np.float32),
            "action_mask": self.legal().astype(np.int8),
        }

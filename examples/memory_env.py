"""A task that needs memory.

Train on it with `canter train ppo examples/memory_env.py:Recall recurrent=lstm`.
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Recall(gymnasium.Env):
    """Shows one of two cues, then nothing, and then asks for it. Right pays 1, and wrong -1."""

    def __init__(self, delay=8):
        self.delay = delay
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)  # the cue, and the question
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.steps += 1
        over = self.steps > self.delay
        reward = (1.0 if action == self.cue else -1.0) if over else 0.0
        return np.float32([0, self.steps == self.delay]), reward, over, False, {}

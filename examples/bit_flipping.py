"""A goal env in Gymnasium-Robotics' form, which only hindsight solves (Andrychowicz et al. 2017).

canter train dqn examples/bit_flipping.py:BitFlipping
"""

import gymnasium
import numpy as np


class BitFlipping(gymnasium.Env):
    """Flip one bit a step, to match a goal. A step costs 1 unless it gets there."""

    def __init__(self, bits=15):
        self.bits = bits
        names = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gymnasium.spaces.Dict(
            {name: gymnasium.spaces.MultiBinary(bits) for name in names}
        )
        self.action_space = gymnasium.spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self.observe(), reward, reward == 0, self.steps == self.bits, {}

    def observe(self):
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

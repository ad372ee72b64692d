"""Trains with RLtools on request, in an environment that has no torch. training.py starts it.

The argument is a JSON list: the algorithm, the env's id, and RLtools' options. Each line of input
is a number of steps of its loop, and is answered with a line when they are done.
"""

import json
import os
import sys

import gymnasium
import rltools


class UnitActions(gymnasium.Wrapper):
    """RLtools needs actions in [-1, 1]. This costs it less than `RescaleAction` would."""

    def __init__(self, env):
        super().__init__(env)
        self.scale = env.action_space.high
        self.action_space = gymnasium.spaces.Box(-1, 1, self.scale.shape)

    def step(self, action):
        return self.env.step(action * self.scale)


def main(algorithm, env, options):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # RLtools prints, also from C++

    def make():
        made = UnitActions(gymnasium.make(env, disable_env_checker=True))
        made.reset(seed=0)
        return made

    module = getattr(rltools, algorithm)(make, enable_evaluation=False, **options)
    state = module.State(0)
    for line in sys.stdin:
        for _ in range(int(line)):
            if state.step():
                sys.exit("RLtools has reached its STEP_LIMIT")
        print("done", file=answers)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

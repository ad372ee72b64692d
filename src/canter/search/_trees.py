"""A batch of search trees as arrays. Simulation `i` of every tree fills its node `i`."""

import numpy as np

from canter._errors import UsageError

UCT, PUCT, GUMBEL = range(3)  # the rules of selection
BAD_LOGITS, BAD_VALUE, BAD_REWARD, NO_ACTION = range(1, 5)  # what a model may do wrong
_MAX_BYTES = 2**34

# What the model says of the new states is one flat float32 array, a report: a part [roots] for
# each of these, and then the logits and the legal actions, each [roots, actions].
VALUE, REWARD, PASSES, ENDED, TERMINAL, PARTS = range(6)

# Values are from the side of the player who acts at the node.
EDGE = np.dtype(
    [
        ("prior", "f8"),  # 0 if the action is illegal
        ("value", "f8"),  # the mean return of its visits
        ("visits", "i4"),
        ("child", "i4"),  # 0 until it is visited
    ]
)
NODE = np.dtype(
    [
        ("reward", "f8"),  # of the step that leads here
        ("discount", "f8"),  # of that step; negative if the player changes
        ("guess", "f8"),  # the model's value
        ("total", "f8"),  # the sum of the returns of its visits, the guess included
        ("visits", "i4"),  # 0 if the node is not in use
        ("parent", "i4"),
        ("action", "i4"),
        ("final", "i2"),  # whether the episode ends here,
        ("terminated", "i2"),  # and not just by a limit
    ]
)
ROOT = np.dtype(
    [
        ("low", "f8"),  # the least and the greatest value seen in the tree
        ("high", "f8"),
        ("parent", "i4"),  # the edge on which the present simulation stopped
        ("action", "i4"),
        ("left", "i4"),  # sequential halving: actions still in the race,
        ("quota", "i4"),  # the visits that each must have when this round ends,
        ("rounds", "i4"),  # and the number of rounds
    ],
    align=True,
)


class Trees:
    def __init__(self, roots: int, simulations: int, actions: int, state_bytes: int) -> None:
        size = roots * (simulations + 1) * (actions * EDGE.itemsize + NODE.itemsize + state_bytes)
        if size > _MAX_BYTES:
            raise UsageError(
                f"{roots:,} roots with {simulations:,} simulations need {size / 2**30:,.0f} GiB; "
                "the limit is 16, so search fewer roots at a time"
            )
        self.edges = np.empty((roots, simulations + 1, actions), EDGE)
        self.nodes = np.zeros((roots, simulations + 1), NODE)
        self.roots = np.zeros(roots, ROOT)
        # [roots, actions]: logits plus Gumbel noise, and -inf for those out of the race
        self.scores = np.zeros((roots, actions))

"""A two-player game of your own: `canter train alphazero examples/my_game.py:Nim`."""

import torch
from tensordict import TensorDict

from canter.data import Binary, Categorical, Composite
from canter.envs import EnvBase


class Nim(EnvBase):
    """Players take 1, 2 or 3 stones from a heap in turn. Whoever takes the last one wins."""

    batch_locked = False  # stateless: `_step` takes any number of positions, and keeps nothing

    def __init__(self, stones=21):
        super().__init__()
        self.stones = stones
        self.observation_spec = Composite(
            observation=Categorical(stones + 1),
            player=Categorical(2),  # who is to move
            action_mask=Binary(3, dtype=torch.bool),  # which moves are legal
        )
        self.action_spec = Categorical(3)

    def _position(self, heap, player):
        legal = heap.unsqueeze(-1) > torch.arange(3)
        return TensorDict(observation=heap, player=player, action_mask=legal, batch_size=heap.shape)

    def _reset(self, tensordict):
        return self._position(torch.tensor(self.stones), torch.tensor(0))

    def _step(self, tensordict):
        heap = tensordict["observation"] - (tensordict["action"] + 1)
        out = self._position(heap, 1 - tensordict["player"])
        out["terminated"] = (heap == 0).unsqueeze(-1)
        out["reward"] = out["terminated"].float()  # for the player who has just moved
        return out

    def _set_seed(self, seed):
        pass

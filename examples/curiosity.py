"""PPO with a bonus for observations that it has seldom seen (Burda et al. 2019).

A predictor learns to imitate a fixed random network. Where it errs, the agent has not often been.

canter train examples/curiosity.py:CuriousPPO MountainCar-v0
"""

import torch
from torch import nn

from canter.algorithms import PPO, networks
from canter.trainers import Learner


class Novelty(nn.Module):
    def __init__(self, specs, config):
        super().__init__()
        self.keys = [("next", key) for key in specs.observation_keys]
        self.features = networks.features(specs, config).requires_grad_(False)
        self.random = networks.mlp(self.features.size, 32, config).requires_grad_(False)
        self.predictor = networks.mlp(self.features.size, 32, config)

    def error(self, batch):
        features = self.features(*(batch[key] for key in self.keys))
        return (self.predictor(features) - self.random(features)).square().mean(-1, keepdim=True)

    def forward(self, batch):
        return {"loss_novelty": self.error(batch).mean()}


class CuriousPPO(PPO):
    class Config(PPO.Config):
        bonus: float = 0.5
        """The reward for an observation whose novelty is one deviation above the batch's mean."""

    def __init__(self, config, specs):
        super().__init__(config, specs)
        self.novelty = Novelty(specs, config)
        optimizer = torch.optim.Adam(self.novelty.predictor.parameters(), config.lr)
        self.novelty_learner = Learner(self.novelty, optimizer)

    def update(self, batch):
        with torch.no_grad():
            error = self.novelty.error(batch)
        bonus = self.config.bonus * (error - error.mean()) / (error.std() + 1e-8)
        batch[self.specs.reward_key] = batch[self.specs.reward_key] + bonus
        novelty = self.novelty_learner.fit(
            batch, epochs=1, minibatch_size=self.config.minibatch_size
        )
        return {**super().update(batch), "loss_novelty": novelty["loss_novelty"]}

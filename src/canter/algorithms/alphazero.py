"""AlphaZero (Silver et al. 2018): a search plays itself, and its network learns what it found."""

import copy
import math
from functools import partial
from typing import Literal

import torch
from pydantic import Field
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.optim import AdamW

from canter._learner.learner import Learner
from canter.algorithms import networks
from canter.algorithms._data.self_play import SelfPlay, SelfPlayConfig
from canter.algorithms._specs import GameSpecs
from canter.algorithms.base import Algorithm, Metrics, stacked
from canter.objectives import LossModule
from canter.objectives.value.functional import td_lambda_return_estimate
from canter.search import GumbelSearch, PUCTSearch


class AlphaZero(Algorithm):
    """One network gives a search its priors and values, and is trained on the search's results:

        -sum_a search_probs(a) log prior(a | s) + critic_coeff (V(s) - value_target)^2

    Its `policy` is the search, and `policy.network` plays without one. A two-player game is
    evaluated by a match against plain UCT with as many simulations.

    >>> from canter.algorithms import AlphaZero
    >>> from canter.trainers import Trainer
    >>> trainer = Trainer(AlphaZero, "native/TicTacToe", total_frames=4096, progress=False)
    >>> trainer.train()["frames"]
    4096
    >>> trainer.evaluate(episodes=4).lengths[0] <= 9
    True
    """

    class Config(SelfPlayConfig):
        """AlphaZero's settings."""

        search: Literal["puct", "gumbel"] = "puct"
        """The search that plays."""
        lmbda: float = Field(0.7, ge=0, le=1)
        """The value's target: 0 is the next position's search value, and 1 the game's result."""
        critic_coeff: float = Field(1.0, ge=0)
        """The weight of the value's squared error."""
        weight_decay: float = Field(0.01, ge=0)
        """AdamW's weight decay."""

    config: Config
    specs: GameSpecs
    data = SelfPlay

    def __init__(self, config: Config, specs: GameSpecs) -> None:
        super().__init__(config, specs)
        self.network = networks.policy_value(specs, config)
        kind = PUCTSearch if config.search == "puct" else partial(GumbelSearch, value_scale=0.1)
        search = partial(
            kind, network=self.network, simulations=config.simulations, gamma=config.gamma
        )
        self.policy = search(
            copy.deepcopy(specs.game), compile=False
        )  # evaluations seed their game
        self.exploration_policy = search(specs.game, compile=config.compile is True)
        self.loss = self.make_loss(SelfPlayLoss, self.network, critic_coeff=config.critic_coeff)
        optimizer = AdamW(
            self.network.parameters(), config.lr, weight_decay=config.weight_decay, fused=True
        )
        self.learner = Learner(self.loss, optimizer, max_grad_norm=config.max_grad_norm)

    def prepare(self, batch: TensorDictBase) -> TensorDictBase:
        """Each position, with what the search made of it."""
        reward = batch.get(self.specs.reward_key).reshape(batch.shape)
        targets = value_targets(batch, reward, self.network, self.config.gamma, self.config.lmbda)
        return batch.select(*self.network.in_keys, "search_probs").set("value_target", targets)

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)


class SelfPlayLoss(LossModule):
    """Cross-entropy to the search's policy, and the squared error of the value."""

    def __init__(self, network: nn.Module, critic_coeff: float) -> None:
        super().__init__()
        self.network, self.critic_coeff = network, critic_coeff

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        out = self.network(batch.copy())
        log_probs = out.get("logits").log_softmax(-1).nan_to_num(math.nan, neginf=0.0)
        error = out.get("state_value") - batch.get("value_target")
        return TensorDict(
            loss_policy=self.reduce(-(batch.get("search_probs") * log_probs).sum(-1), batch),
            loss_value=self.critic_coeff * self.reduce(error.square(), batch),
            entropy=-(log_probs.exp() * log_probs).sum(-1).mean().detach(),
        )


@torch.no_grad()
def value_targets(
    batch: TensorDictBase, reward: Tensor, network: TensorDictModuleBase, gamma: float, lmbda: float
) -> Tensor:
    """The lambda-return over the search's values, for the player to move, from [envs, time].

    Where the data ends short of a termination, the network's value stands in for the search's.
    """
    following, side = batch.get("next"), GameSpecs.side(batch)
    done, terminated = (following.get(name).reshape(side.shape) for name in ("done", "terminated"))
    last = done[..., 0].clone()
    last[:, -1] = True
    next_value = batch.get("search_value").roll(-1, 1)
    next_value[last] = network(following.select(*network.in_keys)[last]).get("state_value")
    reward, next_value = side * reward.unsqueeze(-1).float(), GameSpecs.side(following) * next_value
    return side * td_lambda_return_estimate(gamma, lmbda, next_value, reward, done, terminated)

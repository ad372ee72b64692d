"""An off-policy actor-critic for bounded Box actions, written from scratch.

canter train examples/own_algorithm.py:MyAlgorithm Pendulum-v1 noise=0.2
"""

import copy

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential

from canter.algorithms import Algorithm, OffPolicyConfig, Replay, networks, stacked
from canter.modules import AdditiveGaussianModule
from canter.objectives import LossModule, SoftUpdate
from canter.trainers import Learner, Phase


def q_value(critic, batch, action):
    return critic(batch.copy().set("action", action))["state_action_value"]


class MyLoss(LossModule):
    def __init__(self, actor, critic):
        super().__init__()
        self.actor, self.critic = actor, critic
        self.target_critic = copy.deepcopy(critic).requires_grad_(False)

    def loss_critic(self, batch):
        """(Q(s, a) - r - gamma Q'(s', actor(s')))^2"""
        with torch.no_grad():
            next_action = self.actor(batch["next"].copy())["action"]
            next_q = q_value(self.target_critic, batch["next"], next_action)
            target = self.value_estimator.value_estimate(batch, next_value=next_q)
        error = q_value(self.critic, batch, batch["action"]) - target
        batch["td_error"] = error.detach().abs()  # for replay.prioritized=true
        return self.reduce(error.square(), batch)

    def loss_actor(self, batch):
        """-Q(s, actor(s))"""
        action = self.actor(batch.copy())["action"]
        return self.reduce(-q_value(self.critic, batch, action), batch)

    def forward(self, batch):
        return TensorDict(loss_critic=self.loss_critic(batch), loss_actor=self.loss_actor(batch))


class MyAlgorithm(Algorithm):
    class Config(OffPolicyConfig):
        noise: float = 0.1
        """The deviation of the noise on collected actions."""

    data = Replay
    actions = ("continuous",)

    def __init__(self, config, specs):
        super().__init__(config, specs)
        self.policy = networks.deterministic_actor(specs, config)
        noise = AdditiveGaussianModule(specs.action_spec, config.noise, config.noise)
        self.exploration_policy = TensorDictSequential(self.policy, noise)
        critic = networks.q_critic(specs, config)
        loss = MyLoss(self.policy, critic)
        critic_adam = torch.optim.Adam(critic.parameters(), config.lr)
        actor_adam = torch.optim.Adam(self.policy.parameters(), config.lr)
        move_target = SoftUpdate(loss, tau=config.tau).step
        phases = [  # in this order, and each trains only its own optimiser's weights
            Phase(critic_adam, ["loss_critic"], config.max_grad_norm),
            Phase(actor_adam, ["loss_actor"], config.max_grad_norm, after=move_target),
        ]
        self.learner = Learner(loss, phases)

    @stacked
    def update(self, minibatches):
        return self.learner.update_each(minibatches)

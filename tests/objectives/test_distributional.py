"""Known values of the losses that learn distributions, and of those that imitate."""

import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from toys import continuous_actor

from canter.modules import (
    MLP,
    Actor,
    BatchRenorm1d,
    DistributionalQValueActor,
    QValueActor,
    QValueModule,
    ValueOperator,
    VDNMixer,
)
from canter.objectives import (
    CrossQLoss,
    DiscreteCQLLoss,
    DistributionalDQNLoss,
    QMixerLoss,
    QuantileDQNLoss,
    TD3BCLoss,
    projected_distribution,
    quantile_huber_loss,
    truncated_atoms,
)


class Same(nn.Module):
    """The observation is the network's output."""

    def __init__(self):
        super().__init__()
        self.one = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.one * x


def step(now, action, reward, later, ended=False):
    flag = torch.tensor([[ended]])
    after = {
        "observation": torch.tensor([later]),
        "reward": [[reward]],
        "done": flag,
        "terminated": flag,
    }
    return TensorDict({"observation": torch.tensor([now]), "action": [action], "next": after}, [1])


def halved(loss):
    return loss.make_value_estimator(gamma=0.5)


def test_the_equations():
    pooled = truncated_atoms(torch.tensor([[[5.0, 1, 9]], [[2.0, 8, 7]]]), 1)
    assert pooled.tolist() == [[1, 2, 5, 7]]
    found = quantile_huber_loss(torch.tensor([0.0, 4]), torch.tensor([0.5, 3]))
    assert found == (0.25 * (0.125 + 2.5) + 0.25 * (3 + 0.5)) / 4
    probs, support = torch.tensor([0.5, 0.25, 0.25]), torch.tensor([0.0, 1, 2])
    moved = projected_distribution(probs, torch.tensor([-3.0, 1, 1.75]), support)
    assert moved.tolist() == [0.5, 0.25 + 0.0625, 0.1875]


@pytest.mark.parametrize(("ended", "target"), [(False, [0, 0.25, 0.75]), (True, [0.5, 0.5, 0])])
def test_c51_shifts_the_distribution_of_the_best_next_action(ended, target):
    actor = DistributionalQValueActor(Same(), torch.tensor([0.0, 2, 4]), action_space="categorical")
    now = [[math.log(p), 0.0] for p in (0.5, 0.3, 0.2)]
    later = [[math.nan] * 2] * 3 if ended else [[0.0, -99], [0, -99], [0, 0]]
    loss = halved(DistributionalDQNLoss(actor))(step(now, 0, 1.0 if ended else 1.5, later, ended))
    wanted = -sum(t * row[0] for t, row in zip(target, now, strict=True))
    assert loss["loss"].item() == pytest.approx(wanted)


def test_qr_dqn_regresses_on_the_quantiles_of_the_best_next_action():
    net = TensorDictSequential(
        TensorDictModule(Same(), ["observation"], ["quantiles"]),
        TensorDictModule(lambda x: x.mean(-2), ["quantiles"], ["action_value"]),
        QValueModule("categorical"),
    )
    batch = step([[9.0, 0], [9, 4]], 1, 0.5, [[0.0, -5], [5, 9]])  # the targets are 0.5 and 3
    assert halved(QuantileDQNLoss(net))(batch)["loss"] == (0.25 * 2.625 + 0.25 * 3.5) / 4
    assert batch["td_error"] == 0.25


def test_discrete_cql_pushes_down_all_but_the_taken_action():
    loss = DiscreteCQLLoss(QValueActor(Same(), action_space="categorical"), min_q_weight=3)
    out = halved(loss)(step([0.0, math.log(3)], 0, 1.0, [2.0, 6]))
    assert [out["loss_qvalue"].item(), out["loss_cql"].item()] == pytest.approx(
        [8, 3 * math.log(4)]
    )


def test_a_team_is_valued_by_the_sum_of_its_best_next_values():
    actor = QValueActor(Same(), action_space="categorical")
    loss = QMixerLoss(actor, TensorDictModule(VDNMixer(2), ["own"], ["team"]))
    loss.set_keys(local_value="own", global_value="team")
    batch = step([[1.0, 2], [3, 4]], [1, 0], 1.0, [[10.0, 0], [0, 6]])
    assert halved(loss)(batch)["loss"] == (2 + 3 - 1 - 0.5 * 16) ** 2


def test_td3_bc_weighs_the_critic_by_its_own_size():
    class Sum(Same):
        def forward(self, observation, action):
            return self.one * (observation + action)

    critic = ValueOperator(Sum(), ["observation", "action"])
    loss = TD3BCLoss(Actor(Same()), critic, bounds=(-1, 1), alpha=2)
    term = loss.loss_actor(step([0.5], [0.25], 0.0, [0.0]))
    term.backward()
    assert term == -2 + 0.25**2
    assert loss.actor_network.module.one.grad == 0.5 * (-2 + 2 * 0.25)


def test_crossq_has_one_batch_of_both_steps_and_no_other_moves_the_statistics():
    body = nn.Sequential(norm := BatchRenorm1d(3, momentum=1), MLP(3, 1))

    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = body

        def forward(self, observation, action):
            return self.body(observation) + action

    critic = ValueOperator(Critic(), ["observation", "action"])
    loss = CrossQLoss(continuous_actor(), critic, num_qvalue_nets=1, target_entropy=-1)
    loss(step([0.0, 1, 2], [0.0], 0.0, [4.0, 3, 2]))
    assert (norm.running_mean.tolist(), norm.num_batches_tracked) == ([2, 2, 2], 1)
    assert not any(name.startswith("target_") for name, _ in loss.named_children())

import pytest
import torch
from torch import nn

from canter.algorithms import OffPolicyConfig, networks
from canter.algorithms.networks._stacks import Dropout
from canter.trainers import Trainer


def test_dropout_drops_its_share_of_entries_independently():
    out = Dropout(0.25, always=True).eval()(torch.ones(2000, 500))
    assert out.unique().tolist() == pytest.approx([0, 4 / 3])
    dropped = (out == 0).double()
    assert dropped.mean() == pytest.approx(0.25, abs=0.002)
    for table in (dropped, dropped.T[:, :500]):  # between features, and between rows
        likeness = torch.corrcoef(table.T).fill_diagonal_(0)
        assert likeness.abs().max() < 6 / len(table) ** 0.5
    corners = dropped[::2, ::2] * dropped[1::2, ::2] * dropped[::2, 1::2] * dropped[1::2, 1::2]
    assert corners.mean() == pytest.approx(0.25**4, rel=0.15)


def test_a_simba_network_follows_its_paper():
    net = networks.mlp(3, 2, OffPolicyConfig(architecture="simba", hidden=[8, 8]))
    first, *inner, last = (x for x in net.modules() if isinstance(x, nn.Linear))
    assert [layer.out_features for layer in inner] == [32, 8, 32, 8]
    x = torch.randn(5, 3)
    stream = first(x)
    for up, down in zip(inner[::2], inner[1::2], strict=True):
        stream = stream + down(up(nn.functional.layer_norm(stream, [8])).relu())
    torch.testing.assert_close(net(x), last(nn.functional.layer_norm(stream, [8])))


def test_target_critics_have_dropout_too_and_a_policy_has_none():
    with Trainer("sac", "Pendulum-v1", critic_dropout=0.5, critic_hidden=[32]) as trainer:
        loss, step = trainer.algorithm.loss, trainer.collector.next()
        values = [loss.target_qvalue_network(step)["state_action_value"] for _ in range(2)]
        assert not values[0].equal(values[1])
        assert [
            x.out_features for x in loss.qvalue_network[0].modules() if type(x) is nn.Linear
        ] == [32, 1]
    with Trainer("dqn", "CartPole-v1", critic_dropout=0.5) as trainer:
        actor, step = trainer.algorithm.policy, trainer.collector.next()
        assert actor(step.copy())["action_value"].equal(actor(step.copy())["action_value"])


def test_minatar_gets_the_network_of_its_paper():
    with Trainer("dqn", "MinAtar/Breakout-v1", dueling=False) as trainer:
        shapes = [list(x.shape) for x in trainer.policy.parameters() if x.ndim > 1]
    assert shapes == [[16, 4, 3, 3], [128, 16 * 8 * 8], [3, 128]]


def test_pqn_regresses_on_the_returns_of_q_lambda():
    settings = {"num_envs": 2, "frames_per_batch": 128, "normalize_rewards": False}
    with Trainer("pqn", "CartPole-v1", gamma=0.9, lmbda=0.5, **settings) as trainer:
        batch, algorithm = trainer.collector.next(), trainer.algorithm
        found = algorithm.advantages(batch)["value_target"][0, :, 0]
        best = algorithm.policy(batch["next"].copy())["action_value"].amax(-1)[0]
    ended, wanted = batch["next", "terminated"][0, :, 0], [best[-1]]
    for t in reversed(range(64)):
        wanted.insert(0, 1 + 0.9 * ~ended[t] * (0.5 * best[t] + 0.5 * wanted[0]))
    assert ended.any()
    torch.testing.assert_close(found, torch.stack(wanted[:-1]))

import pytest
import torch
from scipy import stats
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from canter.data import Bounded
from canter.modules import (
    ActorCriticOperator,
    BatchRenorm1d,
    DuelingCnnDQNet,
    NoisyLinear,
    QMixer,
    SafeModule,
    SafeSequential,
    TanhDelta,
    TruncatedNormal,
    ValueOperator,
    reset_noise,
)


def test_a_truncated_normal_is_scipys():
    loc, scale = torch.tensor([[0.3], [-0.9], [2.5]]), torch.tensor([[0.5], [2.0], [1.0]])
    ours = TruncatedNormal(loc, scale, low=-1.0, high=2.0)
    theirs = stats.truncnorm((-1 - loc) / scale, (2 - loc) / scale, loc, scale)
    draws = ours.rsample([4000])
    for found, wanted in [
        (ours.log_prob(draws[:5]), theirs.logpdf(draws[:5])),
        (ours.entropy(), theirs.entropy()),
        (ours.mean, theirs.mean()),
    ]:
        assert found.flatten().tolist() == pytest.approx(wanted.flatten(), abs=1e-4)
    assert stats.kstest(theirs.cdf(draws).flatten(), "uniform").statistic < 0.02
    assert ours.mode.flatten().tolist() == pytest.approx([0.3, -0.9, 2])


def test_a_squashed_point_of_zero_is_the_middle():
    assert TanhDelta(torch.tensor([0.0, 99]), low=-2.0, high=3.0).rsample().tolist() == [0.5, 3]


def test_renormalised_values_are_those_of_the_running_statistics_within_limits():
    layer, x = BatchRenorm1d(2, warmup_steps=1, momentum=0.5), 1 + 2 * torch.randn(64, 2)
    plain = nn.functional.batch_norm(x, None, None, training=True)
    torch.testing.assert_close(layer(x), plain)
    torch.testing.assert_close(layer.running_var, (1 + x.var(0)) / 2)
    torch.testing.assert_close(layer.eval()(x), layer.train()(x))
    torch.testing.assert_close(layer(1000 * x), 3 * plain + 5, atol=1e-3, rtol=1e-3)


def test_noise_is_factorised_and_lasts_until_it_is_reset():
    layer, x = NoisyLinear(5, 4), torch.randn(5)
    assert torch.linalg.matrix_rank(layer.weight_epsilon) == 1
    first = layer(x)
    assert layer(x).equal(first)
    assert not layer.apply(reset_noise)(x).equal(first)
    torch.testing.assert_close(layer.eval()(x), layer.weight_mu @ x + layer.bias_mu)


def test_a_teams_value_rises_with_each_agents():
    values = (5 * torch.randn(200, 3, 1)).requires_grad_()
    QMixer((4,), 8, 3)(values, torch.randn(200, 4)).sum().backward()
    assert (values.grad >= 0).all()
    assert values.grad.any()


def test_dueling_values_average_to_the_states():
    net, pixels = DuelingCnnDQNet(3), torch.rand(2, 1, 36, 36)
    torch.testing.assert_close(net(pixels).mean(-1, keepdim=True), net.value(net.features(pixels)))


def test_a_critic_reads_the_action_that_was_kept_in_bounds():
    common = TensorDictModule(lambda x: 2 * x, ["x"], ["hidden"])
    actor = SafeModule(nn.Identity(), ["hidden"], ["action"], Bounded(-1, 1, (1,)), safe=True)
    operator = ActorCriticOperator(common, actor, ValueOperator(torch.add, ["hidden", "action"]))
    step = TensorDict(x=torch.tensor([3.0]))
    assert SafeSequential(common, actor)(step.copy())["action"] == 1
    assert "state_action_value" not in operator.get_policy_operator()(step.copy())
    assert operator.get_critic_operator()(step.copy())["state_action_value"] == 7

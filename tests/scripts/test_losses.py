"""Losses that are written, or driven, as TorchRL's scripts do it."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from toys import continuous_actor, critic

from canter._errors import UsageError
from canter.envs import GymEnv
from canter.modules import MLP, Actor, QValueActor, ValueOperator
from canter.objectives import (
    A2CLoss,
    DDPGLoss,
    DQNLoss,
    IQLLoss,
    LossModule,
    ReinforceLoss,
    SACLoss,
    SoftUpdate,
    ValueEstimators,
    _calls,
    default_value_kwargs,
    distance_loss,
    hold_out_net,
)
from canter.objectives.value import GAE, TD0Estimator
from canter.trainers import Learner, Phase


def line(slope):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, slope)
    return ValueOperator(layer, ["x"])


def steps():
    ended = torch.tensor([[False], [True]])
    after = {"x": [[2.0], [3]], "reward": [[1.0], [5]], "done": ended, "terminated": ended}
    return TensorDict({"x": [[1.0], [2]], "next": after}, [2])


class Fitted(LossModule):
    default_value_estimator = ValueEstimators.TD0

    def __init__(self, value):
        super().__init__()
        self.convert_to_functional(value, "value", create_target_params=True)

    def make_value_estimator(self, kind, **options):
        options = default_value_kwargs(kind) | {"gamma": 0.5} | options
        self._value_estimator = TD0Estimator(value_network=self.value, **options)

    def forward(self, batch):
        with self.value_params.to_module(self.value):
            value = self.value(batch.copy())["state_value"]
        target = self.value_estimator.value_estimate(
            batch.copy(), target_params=self.target_value_params
        )
        return TensorDict(loss=distance_loss(value, target, "l2").mean())


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("captured", [False, True])
def test_a_functional_loss_has_a_delayed_target(captured):
    loss = Fitted(line(2))
    optimizer, updater = torch.optim.SGD(loss.parameters(), 0.1), SoftUpdate(loss, tau=0.5)
    loss.value_estimator  # noqa: B018
    learner = Learner(loss, [Phase(optimizer, after=updater.step)], compile=captured)
    assert learner.update(steps())["loss"] == ((2 - 3) ** 2 + (4 - 5) ** 2) / 2
    weights = [
        own["module", "weight"].item() for own in (loss.value_params, loss.target_value_params)
    ]
    assert weights == pytest.approx([2.3, 2.15])
    wanted = ((2.3 - 1 - 0.5 * 2 * 2.15) ** 2 + (4.6 - 5) ** 2) / 2
    assert learner.update(steps())["loss"].item() == pytest.approx(wanted)


def test_stacked_weights_are_those_of_different_networks():
    loss = LossModule()
    loss.convert_to_functional(critic(), "q", expand_dim=3, create_target_params=True)
    weights, targets = (
        next(iter(x.values(True, True))) for x in (loss.q_params, loss.target_q_params)
    )
    assert len(weights) == 3
    assert not weights[0].equal(weights[1])
    assert weights.equal(targets)
    assert (weights.requires_grad, targets.requires_grad) == (True, False)


def test_an_estimator_runs_on_the_weights_that_it_is_given():
    now, later = (TensorDict.from_module(line(slope)) for slope in (10, 100))
    out = GAE(gamma=0.5, lmbda=0, value_network=line(1))(steps(), params=now, target_params=later)
    assert out["advantage"].flatten().tolist() == [1 + 0.5 * 200 - 10, 5 - 20]


def test_gradients_pass_through_a_network_that_is_held_out():
    net, x = line(3), torch.ones(1, requires_grad=True)
    with hold_out_net(net):
        net(TensorDict(x=x))["state_value"].backward()
    assert (x.grad, net.module.weight.grad, net.module.weight.requires_grad) == (3, None, True)


def test_lazy_layers_and_their_targets_start_alike():
    value = ValueOperator(MLP(None, 1, 1, 4), ["observation", "action"])
    loss = DDPGLoss(Actor(MLP(None, 1, 1, 4)), value, delay_actor=True)
    loss(GymEnv("Pendulum-v1").rollout(5))["loss_value"].backward()
    for name in ("actor_network", "value_network"):
        online, target = (getattr(loss, prefix + name).state_dict() for prefix in ("", "target_"))
        torch.testing.assert_close(online, target, atol=0, rtol=0)
    assert not any(x.requires_grad for x in loss.target_value_network.parameters())


def q():
    return ValueOperator(MLP(4, 1, 1, 4), ["observation", "action"])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("make", "method", "term"),
    [
        (
            lambda **x: SACLoss(continuous_actor(), q(), target_entropy=-1, **x),
            "qvalue_v2_loss",
            "loss_qvalue",
        ),
        (lambda **x: IQLLoss(continuous_actor(), q(), critic(3), **x), "value_loss", "loss_value"),
        (lambda **x: IQLLoss(continuous_actor(), q(), critic(3), **x), "actor_loss", "loss_actor"),
        (
            lambda **x: ReinforceLoss(continuous_actor(), critic(3), **x),
            "loss_critic",
            "loss_value",
        ),
        (lambda **x: A2CLoss(continuous_actor(), critic(3), **x), "loss_critic", "loss_critic"),
    ],
)
def test_a_terms_method_gives_what_forward_does(make, method, term, reduction):
    loss, batch = make(reduction=reduction), GymEnv("Pendulum-v1").rollout(6)
    batch.update({"advantage": torch.randn(6, 1), "value_target": torch.randn(6, 1)})
    torch.manual_seed(1)
    whole = loss(batch.copy())[term]
    torch.manual_seed(1)
    alone = getattr(loss, method)(batch.copy())
    torch.testing.assert_close(alone[0] if isinstance(alone, tuple) else alone, whole)
    assert whole.shape == ((6,) if reduction == "none" else ())


def test_summing_all_that_a_loss_gives_trains_on_its_terms_alone():
    out = DDPGLoss(Actor(MLP(3, 1)), q())(GymEnv("Pendulum-v1").rollout(6))
    assert {key for key, x in out.items() if x.requires_grad} == {"loss_actor", "loss_value"}


def test_a_loss_in_a_scripts_own_loop_is_captured_and_trains_alike(compiled, monkeypatch):
    monkeypatch.setattr(_calls, "EAGER_CALLS", 2)
    env = GymEnv("CartPole-v1")
    eager = DQNLoss(QValueActor(MLP(4, 2, 1, 8), spec=env.action_spec))
    captured, batches = copy.deepcopy(eager), [env.rollout(5) for _ in range(6)]
    eager.captures, errors = False, []
    for loss in (eager, captured):
        optimizer, updater = torch.optim.SGD(loss.parameters(), 0.1), SoftUpdate(loss, tau=0.3)
        for batch in map(TensorDict.clone, batches):
            (3 * loss(batch)["loss"]).backward()
            optimizer.step(), optimizer.zero_grad(), updater.step()
        errors.append(batch["td_error"])
        assert len(compiled) == (loss is captured)
    torch.testing.assert_close(captured.state_dict(), eager.state_dict())
    torch.testing.assert_close(*errors)
    with pytest.raises(UsageError, match="set the loss's `captures` to False"):
        torch.autograd.grad(
            captured(batch)["loss"], [next(captured.parameters())], create_graph=True
        )
    head = TensorDictModule(nn.Linear(4, 4), ["observation"], ["observation"])
    captured(head(batch.clone()))["loss"].backward()
    assert head.module.weight.grad.any()

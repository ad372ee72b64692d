"""Target networks are in eval mode, and a learner refuses those that never move."""

import copy

import pytest
import torch
from objectives.zoo import OFF_POLICY, batch_for, call, make
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from canter._errors import UsageError
from canter.objectives import HardUpdate, LossModule, SoftUpdate, _targets
from canter.trainers import Learner, Phase

UNDELAYED = {
    "DQN": {"delay_value": False, "double_dqn": False},
    "DDPG": {"delay_value": False},
    "TD3": {"delay_actor": False, "delay_qvalue": False},
    "IQL": {},
}


def noisy():
    layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    return TensorDictModule(layers, ["observation"], ["features"])


@pytest.mark.parametrize("delayed", [True, False])
@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_next_step_is_valued_in_eval_mode_and_this_one_in_training_mode(name, delayed):
    options = {} if delayed else UNDELAYED.get(name, {"delay_qvalue": False})
    loss, batch = make(name, encoder=noisy(), **options).eval().train(), batch_for(name)
    batch["next", "observation"] += 100  # to be told apart
    modes = {False: set(), True: set()}

    def note(layer, inputs):
        is_target = any(layer in x.target.modules() for x in _targets.delayed_networks(loss))
        modes[is_target or bool(inputs[0].mean() > 50)].update(x.training for x in layer)

    for layer in loss.modules():
        if isinstance(layer, nn.Sequential) and isinstance(layer[-1], nn.Dropout):
            layer.register_forward_pre_hook(note)
    if name == "CQL":  # its other terms give batch norm a third dimension
        loss.loss_qvalue(batch)
    else:
        loss(batch)
    assert modes == {False: {True}, True: {False}}
    assert all(x.training for name, x in loss.named_modules() if "target_" not in name)


def test_one_batch_has_one_target_eager_and_captured():
    loss, batch = make("DDPG", encoder=noisy()), batch_for("DDPG")
    expected = copy.deepcopy(loss).eval()(batch)["target_value"]
    loss.actor_network[0].module[1].momentum = 0  # or the actor's term moves the statistics
    for seed in range(2):
        torch.testing.assert_close(call(loss, batch, seed)["target_value"], expected)
    learner = Learner(loss, torch.optim.Adam(loss.parameters()))
    torch.testing.assert_close(learner.update(batch)["target_value"], expected)
    assert learner.captured


def own_loss(base):
    class Own(base):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Dropout()
            self.q = nn.Sequential(self.encoder, nn.Linear(3, 1), nn.Dropout())
            self.target_q = copy.deepcopy(self.q, {id(self.encoder): self.encoder})
            self.target_q.requires_grad_(False)

        def forward(self, batch):
            x = batch["observation"]
            return TensorDict(loss=(self.q(x) - 1 - self.target_q(x)).square().mean())

    return Own()


def test_a_users_target_is_in_eval_mode_apart_from_layers_that_it_shares():
    loss = own_loss(LossModule)
    assert [x.training for x in loss.target_q] == [True, False, False]
    assert [x.training for x in loss.train().target_q] == [True, False, False]
    SoftUpdate(plain := own_loss(nn.Module), tau=0.1)
    assert [x.training for x in plain.target_q] == [True, False, False]
    learner_of(plain.train()).update(batch_for("DQN"))
    assert [x.training for x in plain.target_q] == [True, False, False]


def learner_of(loss, after=None, compile=False, **options):
    phase = Phase(torch.optim.Adam(loss.parameters(), 0.01), after=after)
    return Learner(loss, [phase], compile=compile, **options)


@pytest.mark.parametrize(
    ("name", "compile"),
    [*((name, False) for name in (*OFF_POLICY, LossModule, nn.Module)), ("DQN", True)],
)
def test_a_second_update_without_an_updater_is_refused(name, compile):
    loss = make(name) if name in OFF_POLICY else own_loss(name)
    learner, batch = learner_of(loss, compile=compile), batch_for(name)
    with pytest.raises(UsageError, match=r"target_\w+ has no updater"):
        learner.fit(batch, epochs=2, minibatch_size=6)
    learner.update(batch)
    SoftUpdate(loss, tau=0.1)  # thrown away, so that it can never be stepped
    with pytest.raises(UsageError, match="has no updater"):
        learner.update(batch)
    updater = SoftUpdate(loss, tau=0.1)
    learner.update(batch)
    updater.step()
    assert learner.updates == 2


@pytest.fixture
def six_updates(monkeypatch):
    monkeypatch.setattr(_targets, "PATIENCE", 3)

    def run(learner, between=lambda: None):
        for _ in range(6):
            learner.update(batch_for("DQN"))
            between()
        return learner.updates

    return run


def test_an_updater_that_is_never_stepped_is_refused(six_updates):
    updater = SoftUpdate(loss := make("DQN"), tau=0.1)
    updater.init_()
    for after in (None, lambda: None):
        with pytest.raises(UsageError, match="no updater's step has been called"):
            six_updates(learner_of(loss, after))


def test_targets_may_move_in_any_way(six_updates):
    def by_hand():
        online, target = loss.value_network, loss.target_value_network
        for ours, theirs in zip(target.parameters(), online.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 0.005)

    assert six_updates(learner_of(loss := make("DQN")), by_hand) == 6
    assert six_updates(learner_of(loss := make("DQN"), by_hand)) == 6
    assert six_updates(learner_of(make("DQN"), manual_target_updates=True)) == 6
    assert six_updates(learner_of(make("DQN", **UNDELAYED["DQN"]))) == 6
    learner = learner_of(loss := make("DQN"), HardUpdate(loss).step, compile=True)
    assert (six_updates(learner), learner.captured) == (6, True)

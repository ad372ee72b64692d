import copy
import math

import pytest
import torch
from objectives.zoo import OFF_POLICY, batch_for, make
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from canter.modules import MLP, Actor, ValueOperator
from canter.objectives import DDPGLoss, HardUpdate, SoftUpdate, group_optimizers
from canter.trainers import Learner, Phase


def test_a_shared_weight_moves_once_and_buffers_follow():
    norm = nn.BatchNorm1d(1)
    norm.register_buffer("bound", torch.tensor(math.inf))
    common = TensorDictModule(norm, ["observation"], ["x"])
    actor = TensorDictSequential(common, Actor(nn.Linear(1, 1), ["x"]))
    critic = TensorDictSequential(common, ValueOperator(MLP(2, 1), ["x", "action"]))
    loss = DDPGLoss(actor, critic, delay_actor=True)
    updater = SoftUpdate(loss, eps=0.9)
    loss.double()  # which replaces the buffers
    norm.bias.data.fill_(1), norm.running_mean.fill_(1), norm.num_batches_tracked.fill_(7)
    updater.step()
    for target in (loss.target_actor_network[0].module, loss.target_value_network[0].module):
        assert [target.bias.item(), target.running_mean.item()] == pytest.approx([0.1, 0.1])
        assert (target.num_batches_tracked, target.bound) == (7, math.inf)
    assert norm.bias == 1


@pytest.mark.parametrize("name", OFF_POLICY)
def test_targets_are_real_copies_that_no_optimiser_gets(name):
    loss = make(name)
    SoftUpdate(loss, tau=0.5).init_()
    state, trained = loss.state_dict(), {weight.data_ptr() for weight in loss.parameters()}
    targets = [key for key in state if key.startswith("target_") and "network" in key]
    assert targets
    for part in {key.split(".")[0].removeprefix("target_") for key in targets}:
        online, target = (
            getattr(loss, f"{x}{part}_params").flatten_keys() for x in ("", "target_")
        )
        assert {weight.data_ptr() for weight in online.values()} <= trained
        assert not any(weight.requires_grad for weight in target.values())
    for key in targets:
        assert torch.equal(state[key], state[key.removeprefix("target_")])
        assert state[key].data_ptr() not in trained


@pytest.mark.parametrize("compile", [False, True])
def test_a_hard_update_copies_on_time_also_after_loading(compile, compiled):
    loss, batch, copied = make("DQN"), batch_for("DQN"), []
    updater = HardUpdate(loss, value_network_update_interval=3)
    phase = Phase(torch.optim.Adam(loss.parameters()), after=updater.step)
    learner = Learner(loss, [phase], compile=compile)
    for step in range(8):
        if step == 6:
            updater.load_state_dict({"counter": 1})
        learner.update(batch.copy())
        copied.append(
            all(map(torch.equal, loss.parameters(), loss.target_value_network.parameters()))
        )
    assert copied == [False, False, True, False, False, True, False, True]
    assert (learner.captured, len(compiled)) == (compile, compile)
    assert updater.state_dict() == {"counter": 0}


def test_any_module_with_a_target_twin_can_be_updated():
    own = nn.ModuleDict({"net": nn.Linear(1, 1), "target_net": nn.Linear(1, 1)})
    SoftUpdate(own, tau=1).step()
    assert_close(own["target_net"].state_dict(), own["net"].state_dict())
    with pytest.raises(ValueError, match="no target network"):
        SoftUpdate(make("DQN", delay_value=False, double_dqn=False), tau=0.1)
    with pytest.raises(TypeError, match="either tau or eps"):
        SoftUpdate(own)
    with pytest.raises(ValueError, match="from 0 to 1"):
        SoftUpdate(own, tau=2)


def test_grouped_optimisers_step_as_they_would_apart():
    def step(nets, optimizers):
        nets.zero_grad()
        nets(torch.ones(1)).square().backward()
        for optimizer in optimizers:
            optimizer.step()

    nets = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    apart = [torch.optim.Adam(net.parameters(), 0.1 / (i + 1)) for i, net in enumerate(nets)]
    step(nets, apart)
    twin, parts = copy.deepcopy((nets, apart))
    step(nets, apart), step(twin, [group_optimizers(parts[0], None, parts[1])])
    assert_close(twin.state_dict(), nets.state_dict())
    with pytest.raises(ValueError, match="one class"):
        group_optimizers(apart[0], torch.optim.SGD(nets[1].parameters()))

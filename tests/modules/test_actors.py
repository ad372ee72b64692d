import contextlib

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule
from torch import nn
from toys import continuous_actor, discrete_actor

from canter.data import Bounded
from canter.envs import ExplorationType, set_exploration_type
from canter.modules import (
    MLP,
    Actor,
    ActorValueOperator,
    ConvNet,
    IndependentNormal,
    MaskedCategorical,
    MultiAgentMLP,
    ProbabilisticActor,
    ValueOperator,
)
from canter.modules._modes import in_eval_mode, modes_of


@pytest.mark.parametrize("make", [discrete_actor, continuous_actor])
def test_the_exploration_type_decides_whether_actions_vary(make):
    actor = make(3)
    td = TensorDict(observation=torch.zeros(200, 3), batch_size=[200])
    assert len(actor(td.copy())["action"].unique()) == 1
    with set_exploration_type(ExplorationType.RANDOM):
        out = actor(td.copy())
    assert len(out["action"].unique()) > 1
    assert set(out.keys()) == {"observation", *actor.out_keys}
    torch.testing.assert_close(out["action_log_prob"], actor.get_dist(td).log_prob(out["action"]))


def test_parameters_may_have_any_keys():
    net = TensorDictModule(nn.Linear(2, 3), ["observation"], [("a", "scores")])
    keys = {"logits": ("a", "scores"), "mask": "legal"}
    actor = ProbabilisticActor(net, keys, [("a", "move")], distribution_class=MaskedCategorical)
    td = TensorDict(observation=torch.zeros(2), legal=torch.tensor([0, 0, 1]))
    assert actor(td)["a", "move"] == 2
    with pytest.raises(KeyError, match='no "legal"'):
        actor(td.exclude("legal"))


def test_a_composite_distribution_gives_several_actions():
    keys = [("params", "gear", "logits"), ("params", "steer", "loc"), ("params", "steer", "scale")]
    net = TensorDictModule(lambda x: (x, x, x.exp()), ["observation"], keys)
    kinds = {"gear": torch.distributions.Categorical, "steer": IndependentNormal}
    actor = ProbabilisticActor(
        net,
        ["params"],
        ["gear", "steer"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": kinds},
        return_log_prob=True,
    )
    out = actor(TensorDict(observation=torch.tensor([[0.0, 1.0]]), batch_size=[1]))
    assert (out["gear"].tolist(), out["steer"].tolist()) == ([1], [[0, 1]])
    assert out["gear_log_prob"].shape == out["steer_log_prob"].shape == (1,)


def test_a_safe_actor_stays_in_its_spec():
    actor = Actor(lambda x: 10 * x, spec=Bounded(-1, 1, (2,)), safe=True)
    assert actor(TensorDict(observation=torch.tensor([1.0, -0.05])))["action"].tolist() == [1, -0.5]
    assert actor(observation=torch.ones(2)).tolist() == [1, 1]


def test_mlp_layers_and_shapes():
    net = MLP(
        None, (2, 3), 1, dropout=0.1, norm_class=nn.LayerNorm, norm_kwargs={"normalized_shape": 32}
    )
    assert net(torch.zeros(5, 2), torch.zeros(5, 1)).shape == (5, 2, 3)
    assert [type(layer) for layer in net[:4]] == [nn.Linear, nn.Dropout, nn.LayerNorm, nn.Tanh]
    with pytest.raises(ValueError, match="depth is 2"):
        MLP(3, 2, depth=2, num_cells=[8])


def test_convnet_takes_any_batch_shape():
    net, images = ConvNet(3, num_cells=[4, 4], strides=[1, 2]), torch.rand(2, 5, 3, 9, 9)
    assert net(images).shape == (2, 5, 36)
    torch.testing.assert_close(net(images)[1, 2], net(images[1, 2]))


@pytest.mark.parametrize("centralized", [False, True])
@pytest.mark.parametrize("share_params", [False, True])
def test_what_each_agent_sees_and_shares(centralized, share_params):
    net = MultiAgentMLP(4, 2, 3, centralized=centralized, share_params=share_params, depth=1)
    alike = torch.ones(5, 3, 4, requires_grad=True)
    out = net(alike)
    assert torch.allclose(out[:, 0], out[:, 1]) == share_params
    out[:, 0].sum().backward()
    assert alike.grad[:, 1].any() == centralized
    with pytest.raises(ValueError, match="3 agents"):
        net(torch.zeros(5, 4))


def test_sizes_may_be_numpy_integers_as_gymnasium_gives_them():
    two = np.int64(2)
    assert MLP(two, two, depth=1, num_cells=two)(torch.zeros(5, 2)).shape == (5, 2)
    assert ConvNet(1, 1, two, kernel_sizes=two)(torch.zeros(1, 3, 3)).shape == (8,)


def test_a_policy_on_a_shared_network_can_be_sliced_and_scores_actions():
    common = TensorDictModule(nn.Linear(2, 3), ["raw"], ["observation"])
    both = ActorValueOperator(common, discrete_actor(3), ValueOperator(nn.Linear(3, 1)))
    policy = both.get_policy_operator()
    assert policy[:1].out_keys == both[:1].out_keys == ["observation"]
    out = policy(TensorDict(raw=torch.randn(5, 2), batch_size=[5]))
    torch.testing.assert_close(policy.log_prob(out.select("raw", "action")), out["action_log_prob"])


def test_each_part_gets_its_mode_back_also_a_shared_one_and_after_an_error():
    shared = nn.Dropout().eval()
    net = nn.ModuleList([nn.Sequential(shared), nn.Sequential(shared, nn.Dropout())])
    before = modes_of(net)
    with contextlib.suppress(ZeroDivisionError), in_eval_mode(net):
        assert not any(modes_of(net).values())
        raise ZeroDivisionError
    assert modes_of(net) == before
    assert (net.training, shared.training) == (True, False)

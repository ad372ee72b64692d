import copy

import pytest
import torch
from objectives.zoo import gradients
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from canter._capture import Capture
from canter.modules import MLP, ConvNet, LSTMModule, ValueOperator
from canter.objectives._ensemble import Ensemble
from canter.objectives._networks import read

Q = "state_action_value"


class Own(nn.Module):
    """An image encoder, a second input, running statistics and a bare weight."""

    def __init__(self, extra):
        super().__init__()
        self.eyes, self.extra = ConvNet(1, num_cells=[2], kernel_sizes=2), extra
        self.weight = nn.Parameter(torch.randn(4, 1))

    def forward(self, image, action):
        return self.extra(torch.cat([self.eyes(image), action], -1)) @ self.weight


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def perceptron(**options):
    return ValueOperator(MLP(5, 1, num_cells=[6, 6], **options), ["observation", "action"])


def own(extra):
    return ValueOperator(Own(extra), ["image", "action"])


def recurrent():
    lstm = LSTMModule(3, 3, in_key="observation", out_key="observation")
    return TensorDictSequential(lstm, perceptron())


def batch(rows=5):
    sizes = {"observation": [3], "action": [2], "image": [1, 2, 2]}
    return TensorDict({key: torch.randn(rows, *size) for key, size in sizes.items()}, [rows])


@pytest.fixture
def used(monkeypatch):
    """Notes when members are picked by their weights."""
    names, function = [], Ensemble._read_among
    monkeypatch.setattr(Ensemble, "_read_among", lambda *x: names.append("picked") or function(*x))
    return names


@pytest.mark.parametrize(
    "critic",
    [
        perceptron,
        lambda: own(nn.BatchNorm1d(4)),
        recurrent,
        lambda: own(Branching()),
        lambda: own(nn.Dropout()),
    ],
)
def test_it_equals_its_members_one_by_one(critic):
    ensemble, data = Ensemble.of(critic(), 8, nn.Identity()), batch()
    twin, action = copy.deepcopy(ensemble), data["action"].requires_grad_()
    torch.manual_seed(0)
    values = ensemble.read(data, Q)
    torch.manual_seed(0)
    expected = twin(data)[Q]
    close = {"rtol": 1e-4, "atol": 1e-5}
    assert_close(values, expected, **close)
    assert_close(
        *(gradients(x.sin(), net) for x, net in ((values, ensemble), (expected, twin))), **close
    )
    assert_close(ensemble.state_dict(), twin.state_dict())
    torch.manual_seed(0)
    ensemble.read(data, Q, stop_gradient=True).sum().backward()
    assert all(weight.grad is None and weight.requires_grad for weight in ensemble.parameters())
    assert_close(action.grad, torch.autograd.grad(expected.sum(), action)[0], **close)


def test_members_that_differ_or_have_hooks_run_themselves(used, compiled):
    slopes = [{"activation_kwargs": {"negative_slope": x}} for x in (0.1, 0.9)]
    unlike = Ensemble([perceptron(activation_class=nn.LeakyReLU, **slope) for slope in slopes])
    hooked, replaced = (Ensemble([perceptron(), perceptron()]) for _ in range(2))
    hooked[1].module[0].register_forward_hook(lambda _, given, out: 2 * out)
    replaced[1] = perceptron(activation_class=nn.ReLU)
    data = batch()
    for ensemble in (unlike, hooked, replaced):
        with torch.no_grad():
            step = lambda among, own=ensemble: {Q: own.read(data, Q, among=among)}  # noqa: E731
            program = Capture("critics", ensemble).program(step, [among := torch.tensor([1])], None)
            assert_close(program([among])[Q], ensemble(data)[Q][[1]])
    assert not used


def test_the_first_member_is_the_critic_and_the_rest_start_afresh():
    encoder = TensorDictModule(nn.Conv2d(1, 1, 1), ["image"], ["image"])
    critic = TensorDictSequential(encoder, own(nn.Linear(4, 4).requires_grad_(False)))
    before = copy.deepcopy(critic.state_dict())
    ensemble = Ensemble.of(critic, 3, actor=encoder)
    assert ensemble[0] is critic
    assert_close(critic.state_dict(), before)
    for member in ensemble[1:]:
        assert member[0] is encoder
        for name, weight in member[1].named_parameters():
            assert torch.equal(weight, critic[1].get_parameter(name)) == ("extra" in name), name
    calls, data = [], batch()
    encoder.module.register_forward_hook(lambda *_: calls.append(1))
    values = ensemble.read(data, Q)
    assert len(calls) == 1
    assert_close(values, ensemble(data)[Q])


@pytest.mark.parametrize(
    ("critic", "way"), [(perceptron, {"picked"}), (lambda: own(nn.BatchNorm1d(4)), set())]
)
def test_a_graph_runs_only_the_chosen_members(critic, way, used, compiled):
    ensemble, data = Ensemble.of(critic(), 4, nn.Identity()), batch()
    arguments = [torch.tensor([0, 1])]
    with torch.no_grad():
        step = lambda among: {Q: ensemble.read(data, Q, among=among)}  # noqa: E731
        program = Capture("critics", ensemble).program(step, arguments, None)
        assert set(used) == way
        assert_close(program([torch.tensor([3, 1])])[Q], ensemble(data)[Q][[3, 1]])


@pytest.mark.parametrize(
    "network",
    [
        TensorDictModule(lambda x: {"y": x + 1, "z": x}, ["action"], ["z", "y"]),
        TensorDictModule(
            lambda x, by: (x, x + by),
            {"image": "by", "action": "x"},
            ["_", "y"],
            out_to_in_map=False,
        ),
        TensorDictModule(lambda x, absent: x + (absent is None), ["action", "absent"], ["y"]),
        TensorDictModule(torch.tensor(2.0), ["action"], ["y"], method="mul", strict=True),
        TensorDictSequential(
            lambda td: td.set("secret", td["action"] * 3),
            TensorDictModule(torch.neg, ["secret"], ["y"], inplace=False),
        ),
    ],
)
def test_reading_a_network_equals_calling_it(network):
    data = batch().set("image", torch.ones(5, 2))
    assert_close(read(network, data, "y"), network(data.copy())["y"])
    assert set(data.keys()) == {"observation", "action", "image"}

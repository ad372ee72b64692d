"""A captured step is held to the eager one while it runs."""

import multiprocessing
import os

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from canter._capture import Capture, selfcheck
from canter._capture.cpu import pointwise
from canter.collectors import Collector
from canter.envs import GymWrapper
from canter.trainers import Learner

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.tensor(3.0)), factor

    def forward(self, batch):
        return self.weight * self.factor()


def updates_of(factor):
    """A function that makes one update, which moves nothing, and gives 3 times the factor."""
    loss, batch = Scaled(factor), TensorDict(x=torch.ones(1), batch_size=[1])
    learner = Learner(loss, torch.optim.Adam(loss.parameters(), 0.0))
    return lambda: learner.update(batch)["loss"].item()


def test_a_changed_environment_variable_is_noticed_at_once(monkeypatch):
    monkeypatch.setenv("FACTOR", "2")
    update = updates_of(lambda: float(os.environ["FACTOR"]))
    assert [update() for _ in range(20)] == [6] * 20
    monkeypatch.setenv("UNRELATED", "1")
    assert update() == 6
    monkeypatch.setenv("FACTOR", "3")
    with pytest.warns(UserWarning, match="runs eagerly, because it depends on something") as caught:
        assert update() == 9
    assert "may have been wrong" not in str(caught[0].message)


def test_a_changed_shared_value_is_noticed_at_once():
    shared = multiprocessing.Value("d", 2.0)
    update = updates_of(lambda: shared.value)
    assert [update() for _ in range(20)] == [6] * 20
    shared.value = 3.0
    assert update() == 9


def test_a_changed_file_is_noticed_at_the_next_check(tmp_path):
    (file := tmp_path / "factor").write_text("2")
    update = updates_of(lambda: float(file.read_text()))
    assert [update() for _ in range(5)] == [6] * 5
    file.write_text("3")
    with pytest.warns(UserWarning, match="up to 11 of its last calls may have been wrong"):
        assert [update() for _ in range(13)] == [6] * 11 + [9, 9]


def test_state_that_a_simulator_changes_between_two_steps_is_followed():
    simulator, phase = gymnasium.make("Pendulum-v1"), {"steps": 0}

    class Counting(gymnasium.Wrapper):
        def step(self, action):
            phase["steps"] += 1
            return super().step(action)

    def act(observation):
        return torch.full((1,), phase["steps"] / 8)

    policy = TensorDictModule(act, ["observation"], ["action"])
    collector = Collector(GymWrapper(Counting(simulator)), policy, frames_per_batch=8)
    phase["steps"] = 0
    with pytest.warns(UserWarning, match="keeps changing"):
        assert (8 * collector.next()["action"]).flatten().tolist() == [*range(8)]


def test_a_fault_in_the_back_end_is_caught_before_its_first_result(monkeypatch):
    monkeypatch.setitem(pointwise.REAL, "tanh", lambda x: pointwise.tanh(x) * 1.01)
    x = torch.randn(9)
    with pytest.warns(UserWarning, match="disagrees with torch: 'out' is off by"):
        assert Capture("it").program(lambda x: {"out": x.tanh()}, [x], None) is None


def test_a_fault_that_only_later_values_show_is_caught_too(monkeypatch):
    monkeypatch.setitem(pointwise.ARITHMETIC, "abs", lambda x: x)
    total, capture = torch.zeros(3), Capture("it")

    def call(x):
        program = capture.program(lambda x: {"out": total.add_(x.abs()) * 0}, [x], None)
        return program and program([x])

    assert call(torch.ones(3))
    with pytest.warns(UserWarning, match=r"a stored tensor of shape \[3\] is off by 2"):
        assert call(-torch.ones(3)) is None
    assert total.tolist() == [1, 1, 1]


def trained(updates):
    """The bias before a batch norm has a gradient of pure rounding, which Adam magnifies."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(5, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 1))
    net.forward = lambda batch: nn.Sequential.forward(net, batch["x"]).square().mean()
    learner = Learner(net, torch.optim.Adam(net.parameters()))
    for _ in range(updates):
        learner.update(TensorDict(x=torch.randn(33, 5), batch_size=[33]))
    assert learner.captured
    return net.state_dict(), torch.get_rng_state()


def test_checks_thin_out_change_nothing_and_forgive_rounding(monkeypatch):
    checked, disagreement = [], selfcheck.disagreement

    def counted(program, *rest):
        checked.append(program.calls)
        return disagreement(program, *rest)

    monkeypatch.setattr(selfcheck, "disagreement", counted)
    expected = trained(70)
    assert checked == [0, 1, 4, 16, 64]
    monkeypatch.setattr(selfcheck, "is_due", lambda program: False)
    torch.testing.assert_close(trained(70), expected, atol=0, rtol=0)

import copy
import dataclasses
import itertools
import os
import random
import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import continuous_actor, critic, seeded

from canter._capture import loops
from canter._capture.cpu import threads
from canter._errors import NonFiniteError, UsageError
from canter.envs import ExplorationType, GymEnv, set_exploration_type
from canter.objectives import ClipPPOLoss
from canter.objectives.value import GAE
from canter.trainers import Learner, Phase

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
BOTH = pytest.mark.parametrize("compile", [False, True], ids=["eager", "captured"])


class Fit(nn.Module):
    """A user's own loss."""

    def __init__(self, *extra):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), *extra, nn.Tanh(), nn.Linear(8, 1))
        self.unused = nn.Parameter(torch.ones(1))

    def predict(self, x):
        return self.net(x)

    def forward(self, batch):
        error = self.predict(batch["x"]) - batch["y"]
        batch["td_error"] = error.abs()
        return {"loss": error.square().mean(), "worst": error.abs().max()}


def data(rows=16):
    return TensorDict(x=torch.randn(rows, 3), y=torch.randn(rows, 1), batch_size=[rows])


def train(make, compile, steps=6, between=None, optimizer=torch.optim.Adam):
    torch.manual_seed(0)
    random.seed(0)
    loss = make()
    learner, seen = Learner(loss, optimizer(loss.parameters(), lr=0.01), compile=compile), []
    for step in range(steps):
        if between is not None:
            between(learner, step)
        seen += [dict(learner.update(batch := data())), batch["td_error"]]
    return learner, [seen, loss.state_dict(), torch.get_rng_state()]


def assert_agree(make, **options):
    (_, eager), (learner, captured) = (train(make, compile, **options) for compile in (False, True))
    torch.testing.assert_close(captured, eager, atol=2e-5, rtol=1e-4)
    return learner


def test_compiled_ppo_agrees_with_eager_over_many_steps_of_a_schedule():
    def run(compile):
        env, actor, value = seeded(GymEnv("Pendulum-v1")), continuous_actor(), critic(3)
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            batch = GAE(gamma=0.9, lmbda=0.9, value_network=value)(env.rollout(128, actor))
        loss = ClipPPOLoss(actor, value, normalize_advantage=True)
        optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        learner, seen = Learner(loss, optimizer, max_grad_norm=0.5, compile=compile), []
        for step in range(25):
            seen.append(dict(learner.fit(batch, epochs=2, minibatch_size=32)))
            schedule.step()
            loss.entropy_coeff = 0.01 * step
        assert (learner.captured, learner.updates) == (compile, 200)
        before = copy.deepcopy(learner.state_dict())
        with pytest.raises(NonFiniteError, match='NaN in "advantage"'):
            learner.fit(
                batch.set("advantage", batch["advantage"] * torch.nan), epochs=1, minibatch_size=32
            )
        torch.testing.assert_close(loss.state_dict(), before["loss"], atol=0, rtol=0)
        torch.testing.assert_close(
            optimizer.state_dict()["state"], before["optimizers"][0]["state"], atol=0, rtol=0
        )
        return seen, before["loss"], before["optimizers"][0]["state"]

    torch.testing.assert_close(run(True), run(False), atol=2e-5, rtol=1e-3)


def test_an_eager_update_is_the_usual_one():
    loss, batch = Fit(), data()
    twin = copy.deepcopy(loss)
    out = Learner(loss, torch.optim.SGD(loss.parameters(), 0.1), max_grad_norm=0.05).update(batch)
    twin(batch)["loss"].backward()
    norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.05)
    torch.optim.SGD(twin.parameters(), 0.1).step()
    torch.testing.assert_close((loss.state_dict(), out["grad_norm"]), (twin.state_dict(), norm))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p, lr: torch.optim.Adam(p, lr, (0.5, 0.9), weight_decay=0.1, fused=True),
        lambda p, lr: torch.optim.AdamW([{"params": [next(p)], "lr": 0.1}, {"params": p}], lr),
        lambda p, lr: torch.optim.Adam(p, lr, amsgrad=True),
        lambda p, lr: torch.optim.SGD(p, lr, momentum=0.9),
        torch.optim.RMSprop,
    ],
)
def test_any_optimiser_works_after_captured_gradients(compiled, optimizer):
    assert assert_agree(Fit, optimizer=optimizer).captured
    assert len(compiled) == 1


def test_noise_buffers_and_modes_stay_live(compiled):
    def between(learner, step):
        learner.loss.train(step % 2 == 0)

    def make():
        return Fit(nn.Dropout(0.3), nn.ELU(), nn.BatchNorm1d(8), nn.LayerNorm(8))

    assert assert_agree(make, between=between).captured
    assert len(compiled) == 2


SCALE = 1.0
SETTINGS = types.ModuleType("settings")
SETTINGS.scale = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Scaled(Fit):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.number, self.plain, self.slotted = 1.0, torch.ones(1), Slotted()
        self.options, self.array = {"list": [1.0]}, np.ones(1, np.float32)

    def predict(self, x):
        numbers = self.number * self.shared * SCALE * self.options["list"][0] * float(self.array[0])
        return self.net(x) * numbers * self.plain * SETTINGS.scale * self.slotted.scale


CHANGES = {
    "attribute": lambda loss, x: setattr(loss, "number", x),
    "class attribute": lambda loss, x: setattr(Scaled, "shared", x),
    "global": lambda loss, x: globals().update(SCALE=x),
    "module": lambda loss, x: setattr(SETTINGS, "scale", x),
    "slots": lambda loss, x: setattr(loss.slotted, "scale", x),
    "gradient hook": lambda loss, x: (
        x == 1 or loss.net[0].bias._backward_hooks or loss.net[0].bias.register_hook(torch.neg)
    ),
    "container": lambda loss, x: loss.options["list"].__setitem__(0, x),
    "array": lambda loss, x: loss.array.fill(x),
    "tensor in place": lambda loss, x: loss.plain.fill_(x),
    "new tensor": lambda loss, x: (
        x == 1 or loss.plain.item() == x or setattr(loss, "plain", torch.tensor([x]))
    ),
    "new data": lambda loss, x: setattr(loss.net[0].bias, "data", torch.full((8,), x)),
    "frozen": lambda loss, x: loss.net[0].requires_grad_(x == 1),
    "hook": lambda loss, x: (
        x == 1 or loss.net._forward_hooks or loss.net.register_forward_hook(lambda m, i, o: 2 * o)
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_updates_is_never_missed(compiled, name):
    def between(learner, step):
        CHANGES[name](learner.loss, 1.0 if step < 2 else 3.0)

    try:
        assert assert_agree(Scaled, steps=4, between=between).captured
    finally:
        SETTINGS.scale = Scaled.shared = globals()["SCALE"] = 1.0


def test_a_python_number_on_a_schedule_ends_capture(compiled):
    with pytest.warns(UserWarning, match="hold that in a tensor"):
        assert_agree(Scaled, between=lambda learner, step: setattr(learner.loss, "number", step))
    assert len(compiled) == 2


class Branching(Fit):
    def predict(self, x):
        return self.net(x) if x.mean() > 0 else -self.net(x)


class Counting(Fit):
    calls = 0

    def predict(self, x):
        self.calls += 1
        return self.net(x) / self.calls


class Averaging(Fit):
    mean = 0

    def predict(self, x):
        self.mean = 0.5 * self.mean + x.mean()
        return self.net(x - self.mean)


class Reading(Fit):
    def predict(self, x):
        return self.net(x) * self.net[0].bias.tolist()[0]


class Selecting(Fit):
    def predict(self, x):
        return self.net(x) + x[x > 0].sum()


class Gambling(Fit):
    def predict(self, x):
        return self.net(x) * (random.random() > 0.01)


def predicting(function, **attributes):
    def make():
        loss = type("Custom", (Fit,), {"predict": lambda self, x: self.net(function(self, x))})()
        vars(loss).update({name: new() for name, new in attributes.items()})
        return loss

    return make


def clamp_data(self, x):
    self.net[0].bias.data = self.net[0].bias.data.clamp(-0.1, 0.1)
    return x


def forgiving(self, x):
    try:
        return x / float(x.std())
    except Exception:
        return x


def checkpointed(self, x):
    return checkpoint(lambda w: nn.functional.dropout(x * w), self.unused, use_reentrant=False)


def seeded_noise(self, x):
    return x + torch.rand(3, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (predicting(clamp_data), "use copy_"),
        (predicting(forgiving), "branch on data"),
        (predicting(checkpointed), "rewinds"),
        (predicting(seeded_noise), "two traces"),
        (
            predicting(lambda s, x: x * x.new_tensor([s.unused[0].detach()])),
            "reads a tensor's values",
        ),
        (
            predicting(lambda s, x: x * (s.r.random() < 0.9), r=lambda: np.random.default_rng(1)),
            "outside",
        ),
        (predicting(lambda s, x: x * (next(s.n) > 3), n=itertools.count), "iterator"),
        (
            predicting(lambda s, x: x * torch.from_numpy(s.a).add_(1), a=lambda: np.ones(1, "f")),
            "numpy",
        ),
        (Branching, "branch on data"),
        (Reading, "reads a tensor's values"),
        (Counting, "changes Python state"),
        (Averaging, "changes Python state"),
        (Selecting, "depends on data"),
        (Gambling, "random numbers outside torch"),
    ],
)
def test_what_a_graph_would_get_wrong_runs_eagerly(compiled, make, reason):
    with pytest.warns(UserWarning, match=f"the update runs eagerly, because .*{reason}") as caught:
        learner = assert_agree(make)
    assert not learner.captured
    assert not compiled
    assert len(caught) == 1
    assert "\n" not in str(caught[0].message)
    assert getattr(learner.loss, "calls", 6) == 6


def test_state_that_cannot_be_watched_shows_in_two_traces(compiled):
    class Ticking(Fit):
        def predict(self, x):
            return self.net(x) * int.from_bytes(os.urandom(6)) / 2**48

    with pytest.warns(UserWarning, match="two traces of it differ"):
        assert not train(Ticking, True)[0].captured


def test_lazy_and_sparse_layers_work(compiled):
    # Behind a piecewise linear activation a bias may have no gradient, and Adam magnifies rounding.
    assert assert_agree(lambda: Fit(nn.LazyLinear(8), nn.Tanh(), nn.LazyBatchNorm1d())).captured
    table = nn.Embedding.from_pretrained(torch.ones(4, 1), freeze=False, sparse=True)
    table.forward = lambda batch: nn.Embedding.forward(table, batch["row"]).sum()
    learner = Learner(table, torch.optim.SGD(table.parameters(), 1), max_grad_norm=1)
    with pytest.warns(UserWarning, match="runs eagerly, because .* sparse"):
        out = learner.update(TensorDict(row=torch.tensor([2, 2]), batch_size=[2]))
    assert out["grad_norm"] == 2
    assert table.weight.flatten().tolist() == pytest.approx([1, 1, 0, 1], abs=1e-5)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [(torch.ones(16, requires_grad=True), "gradients"), ("text", "not a tensor")],
)
def test_a_batch_that_a_graph_cannot_take_runs_eagerly(compiled, entry, reason):
    loss = Fit()
    with pytest.warns(UserWarning, match=reason):
        Learner(loss, torch.optim.Adam(loss.parameters()), compile=True).update(
            data().set("z", entry)
        )
    assert not compiled


def test_updates_are_captured_by_default():
    loss = Fit()
    learner = Learner(loss, torch.optim.Adam(loss.parameters()))
    learner.update(data())
    assert learner.captured
    assert next(iter(learner._capture._programs.values())).calls == 1


@pytest.fixture
def native_calls(monkeypatch):
    """How many calls of a program each native call was given."""
    counts, run_calls = [], loops.run_calls

    def counted(graphs, which, *rest):
        counts.append(len(which))
        return run_calls(graphs, which, *rest)

    monkeypatch.setattr(loops, "run_calls", counted)
    return counts


def test_all_the_epochs_of_a_fit_are_one_native_call(native_calls):
    def run(compile):
        torch.manual_seed(0)
        loss = Fit(nn.Dropout(0.2))
        first, last = (torch.optim.Adam(loss.net[i].parameters(), 0.01) for i in (0, -1))
        learner = Learner(loss, [Phase(first), Phase(last, every=2)], compile=compile)
        out = learner.fit(data(40), epochs=3, minibatch_size=16)  # the last minibatch is smaller
        return dict(out), loss.state_dict(), learner.updates, torch.get_rng_state()

    torch.testing.assert_close(run(True), run(False), atol=2e-5, rtol=1e-4)
    assert native_calls == [9 + 5]


def test_a_fit_stops_at_the_minibatch_that_is_not_finite():
    def run(compile):
        torch.manual_seed(2)
        loss, batch = Fit(), data(64)
        batch["y"][5] = torch.nan
        learner = Learner(loss, torch.optim.Adam(loss.parameters(), 0.01), compile=compile)
        with pytest.raises(NonFiniteError, match='NaN in "y"') as caught:
            learner.fit(batch, epochs=2, minibatch_size=4)
        assert f"update {learner.updates + 1}," in str(caught.value)
        assert learner.updates > 1
        return loss.state_dict(), learner.updates

    torch.testing.assert_close(run(True), run(False), atol=2e-5, rtol=1e-4)


def test_ctrl_c_is_seen_between_slices_of_a_fit_and_the_count_stays_true(monkeypatch):
    run_script = threads.run_script

    def interrupted(script, *rest):
        made = run_script(script, *rest)
        if len(script) > 1:  # not the one call that checks the graph
            raise KeyboardInterrupt
        return made

    monkeypatch.setattr(threads, "run_script", interrupted)
    assert threads.Pace(alone=2e-9).calls(1e6) == 25  # of 2 ms each, in a slice of 50 ms
    monkeypatch.setattr(threads.Pace, "calls", lambda self, nanoseconds: 7)
    loss = Fit(nn.Linear(8, 256), nn.Linear(256, 256), nn.Linear(256, 8))
    learner = Learner(loss, adam := torch.optim.Adam(loss.parameters()))
    with pytest.raises(KeyboardInterrupt):
        learner.fit(data(64), epochs=1000, minibatch_size=64)
    assert learner.updates == adam.state[loss.net[0].bias]["step"] == 7


@BOTH
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD])
def test_nan_spoils_no_weight_and_no_statistic(compiled, compile, optimizer):
    learner, _ = train(lambda: Fit(nn.BatchNorm1d(8)), compile, 2, optimizer=optimizer)
    before, batch = copy.deepcopy(learner.loss.state_dict()), data()
    batch["x"][3] = torch.nan
    with pytest.raises(NonFiniteError, match=r'"loss" is nan in update 3.*NaN in "x"'):
        learner.update(batch)
    floats = {name: x for name, x in learner.loss.state_dict().items() if x.is_floating_point()}
    torch.testing.assert_close(floats, {name: before[name] for name in floats}, atol=0, rtol=0)
    assert learner.update(data())["loss"].isfinite()


@BOTH
def test_phases_run_in_order_and_at_their_own_pace(compiled, compile):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
            self.register_buffer("target", torch.zeros(()))

        def loss_a(self, batch):
            return -self.a + self.b

        def loss_b(self, batch):
            return -self.a * self.b

        def follow(self):
            self.target.copy_(self.b)

    loss = Two()
    first = Phase(torch.optim.Adam([loss.a], 1.0), ["loss_a"])
    second = Phase(torch.optim.SGD([loss.b], 1.0), ["loss_b"], every=2, after=loss.follow)
    learner = Learner(loss, [first, second], compile=compile)
    assert ["loss_b" in learner.update(data()) for _ in range(4)] == [True, False, True, False]
    assert [loss.a.item(), loss.b.item(), loss.target.item()] == pytest.approx([4, 4, 4], abs=1e-3)
    with pytest.raises(UsageError, match="only one optimiser"):
        Learner(loss, [first, Phase(torch.optim.SGD([loss.a], 1.0))])
    with pytest.raises(TypeError, match="such as Adam"):
        Learner(loss, torch.optim.Adam)


@BOTH
def test_fit_shows_each_row_once_an_epoch(compiled, compile):
    class Tally(nn.Linear):
        def forward(self, batch):
            self.seen.index_add_(0, batch["row"], torch.ones(len(batch)))
            return {"loss": self.weight.sum(), "row": batch["row"].float().mean()}

    loss = Tally(1, 1)
    loss.register_buffer("seen", torch.zeros(10))
    learner = Learner(loss, torch.optim.Adam(loss.parameters()), compile=compile)
    out = learner.fit(
        TensorDict(row=torch.arange(10).view(2, 5), batch_size=[2, 5]), epochs=3, minibatch_size=4
    )
    assert (loss.seen.tolist(), learner.updates) == ([3] * 10, 9)
    assert out["row"].item() == pytest.approx(4.5)


def test_fit_estimates_advantages_before_it_shuffles():
    def run(estimate):
        env, actor, value = seeded(GymEnv("Pendulum-v1")), continuous_actor(), critic(3)
        loss, batch = ClipPPOLoss(actor, value), env.rollout(32, actor).detach()
        batch = loss.value_estimator(batch) if estimate else batch
        Learner(loss, torch.optim.Adam(loss.parameters())).fit(batch, epochs=2, minibatch_size=8)
        return loss.state_dict()

    torch.testing.assert_close(run(False), run(True), atol=0, rtol=0)


@BOTH
def test_a_loaded_state_goes_on_exactly(compiled, compile):
    (learner, _), (other, _) = train(Fit, compile, 3), train(Fit, compile, 1)
    other.load_state_dict(learner.state_dict())
    batch = data()
    for own in (learner, other):
        own.update(batch.copy())
    torch.testing.assert_close(other.loss.state_dict(), learner.loss.state_dict(), atol=0, rtol=0)
    assert other.updates == 4


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda w: {"error": w.sum()}, 'starts with "loss"'),
        (lambda w: {"loss": w}, "no scalar"),
        (lambda w: {"loss": w.sum().detach()}, "does not depend on any parameter"),
    ],
)
def test_a_loss_that_cannot_be_minimised_is_explained(forward, message):
    loss = nn.Linear(2, 1)
    loss.forward = lambda batch: forward(loss.weight)
    with pytest.raises(UsageError, match=message):
        Learner(loss, torch.optim.Adam(loss.parameters())).update(data())


def test_a_phase_refuses_what_it_could_not_call_after_its_step():
    adam = torch.optim.Adam(nn.Linear(1, 1).parameters())
    with pytest.raises(TypeError, match="such as an updater's step"):
        Phase(adam, after=object())

"""Accidental broadcasts in a loss are refused, and shapes that only look like them are not."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn.functional import smooth_l1_loss

from canter._errors import UsageError
from canter.objectives import LossModule
from canter.trainers import Learner, Phase


class Own(LossModule):
    def __init__(self, term, outputs=1):
        super().__init__()
        self.network, self.term = nn.Linear(4, outputs), term

    def loss(self, batch):
        return self.term(self, self.network(batch["x"]), batch["y"], batch)

    def forward(self, batch):
        return TensorDict(loss=self.loss(batch))


class Plain(nn.Linear):
    def forward(self, batch):
        return {"loss": (super().forward(batch["x"]) - batch["y"]).square().mean()}


def data(*shape):
    x = torch.randn(*shape, 4)
    return TensorDict(x=x, y=3 * x[..., 0], batch_size=shape)


ACCIDENTS = {
    "difference": lambda s, v, y, b: s.reduce((v - y).square(), b),
    "reversed": lambda s, v, y, b: s.reduce((y - v).abs(), b),
    "target": lambda s, v, y, b: s.reduce(v - (y[..., None] + 0.9 * (y > 0)).detach(), b),
    "weight": lambda s, v, y, b: s.reduce(v.square() * (y > 0), b),
    "averaged": lambda s, v, y, b: s.reduce((v - y).square().mean(-1), b),
    "huber": lambda s, v, y, b: smooth_l1_loss(v, y),
    "flattened": lambda s, v, y, b: (v.reshape(-1, 1) - y.flatten()).square().mean(),
    "constant": lambda s, v, y, b: s.reduce(v - torch.ones(y.shape), b),
    "ensemble": lambda s, v, y, b: s.reduce((torch.stack([v, v]) - y).mean(0), b),
}


@pytest.mark.parametrize("shape", [(8,), (4,), (5, 5), (1, 6)], ids=str)
@pytest.mark.parametrize("name", ACCIDENTS)
def test_a_broadcast_across_rows_is_refused_at_every_call(name, shape):
    loss, batch = Own(ACCIDENTS[name]), data(*shape)
    for _ in range(2):
        with pytest.raises(UsageError, match=r"squeeze\(-1\)"):
            loss(batch)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("terms", [None, ["loss"]])
@pytest.mark.parametrize("make", [lambda: Plain(4, 1), lambda: Own(ACCIDENTS["averaged"])])
def test_a_learner_refuses_it_before_any_step(make, terms, compile):
    loss = make()
    before = [x.clone() for x in loss.parameters()]
    learner = Learner(loss, [Phase(torch.optim.Adam(loss.parameters()), terms)], compile=compile)
    with pytest.raises(UsageError, match=r"\[8, 1\] and \[8\] to \[8, 8\]"):
        learner.fit(data(16), epochs=1, minibatch_size=8)
    assert all(map(torch.equal, before, loss.parameters()))


@pytest.mark.parametrize(
    ("batch", "shape"), [((8,), (8, 8)), ((8,), (8, 8, 1)), ((2, 3), (2, 3, 2, 3))], ids=str
)
def test_reduce_alone_refuses_a_repeated_dimension_that_the_batch_lacks(batch, shape):
    with pytest.raises(UsageError, match="repeats a dimension"):
        LossModule().reduce(torch.ones(shape), data(*batch))
    assert LossModule().reduce(torch.ones(4, 4), data(4)) == 1  # as "x" has


MEANT = {
    "features": (8, lambda v, y: v.square()),
    "column and features": (8, lambda v, y: v - y[:, None]),
    "quantiles": (8, lambda v, y: (v[:, :, None] - v[:, None, :]).abs()),
    "support": (1, lambda v, y: (v + torch.arange(8.0)).sum(-1)),
    "pairs": (1, lambda v, y: ((v - v.T) * (y[:, None] > y)).mean(-1)),
}


@pytest.mark.parametrize("name", MEANT)
def test_as_many_features_as_rows_and_deliberate_pairs_are_accepted(name):
    outputs, term = MEANT[name]
    loss, batch = Own(lambda s, v, y, b: s.reduce(term(v, y), b), outputs), data(8)
    expected = term(loss.network(batch["x"]), batch["y"]).mean()
    for _ in range(2):
        torch.testing.assert_close(loss(batch)["loss"], expected)
    learner = Learner(loss, torch.optim.Adam(loss.parameters()))
    torch.testing.assert_close(learner.update(batch)["loss"], expected)
    assert learner.captured


def test_the_mended_loss_learns_the_slope():
    loss = Own(lambda s, v, y, b: s.reduce((v.squeeze(-1) - y).square(), b))
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.2), compile=False)
    learner.fit(data(64), epochs=60, minibatch_size=64)
    assert loss.network.weight[0, 0].item() == pytest.approx(3, abs=0.01)

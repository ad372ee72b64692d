import pytest
import torch
from torch import distributions as D

from canter.modules import IndependentNormal, MaskedCategorical, OneHotCategorical, TanhNormal
from canter.modules.distributions import Categorical

LOGITS = torch.tensor([[0.0, 1.0, -1.0], [2.0, 0.0, 0.5]])
MASK = torch.tensor([[True, False, True], [True, True, True]])
LOC, SCALE = torch.tensor([[0.3, -1.0], [0.0, 0.5]]), torch.tensor([[0.5, 0.7], [1.0, 0.2]])
LOW, HIGH = torch.tensor([-2.0, 0.0]), torch.tensor([2.0, 1.0])
SQUASH = [D.TanhTransform(), D.AffineTransform((HIGH + LOW) / 2, (HIGH - LOW) / 2)]
PAIRS = {
    "categorical": (Categorical(logits=LOGITS), D.Categorical(logits=LOGITS)),
    "probs": (Categorical(MASK.float()), D.Categorical(MASK.float())),
    "one-hot": (OneHotCategorical(LOGITS), D.OneHotCategorical(logits=LOGITS)),
    "masked": (
        MaskedCategorical(LOGITS, mask=MASK.to(torch.int8)),
        D.Categorical(LOGITS.exp() * MASK),
    ),
    "normal": (IndependentNormal(LOC, SCALE), D.Independent(D.Normal(LOC, SCALE), 1)),
    "tanh": (
        TanhNormal(LOC, SCALE, low=LOW, high=HIGH),
        D.TransformedDistribution(D.Independent(D.Normal(LOC, SCALE), 1), SQUASH),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_they_agree_with_torch(name):
    ours, theirs = PAIRS[name]
    draws, reference = ours.sample((20_000,)), theirs.sample((20_000,))
    assert draws.shape == reference.shape
    torch.testing.assert_close(
        ours.log_prob(draws[:50]), theirs.log_prob(draws[:50]), atol=1e-4, rtol=0
    )
    for statistic in (torch.mean, torch.std):
        found, expected = (statistic(x.float(), 0) for x in (draws, reference))
        torch.testing.assert_close(found, expected, atol=0.04, rtol=0)
    if name != "tanh":
        torch.testing.assert_close(ours.entropy(), theirs.entropy())
        torch.testing.assert_close(ours.deterministic_sample.float(), theirs.mode.float())


def test_kl_divergence_and_nan_logits():
    ours, theirs = PAIRS["normal"]
    standard = D.Independent(D.Normal(0 * LOC, 2), 1)
    expected = D.kl_divergence(theirs, standard)
    torch.testing.assert_close(D.kl_divergence(ours, IndependentNormal(0 * LOC, 2.0)), expected)
    with pytest.raises(FloatingPointError, match="logits are NaN"):
        _ = Categorical(logits=LOGITS * torch.nan).mode


def test_masks_give_no_illegal_action_and_no_nan():
    logits = torch.tensor([[1e4, 0.0, -1e4], [0.0, 1.0, 2.0]], requires_grad=True)
    dist = MaskedCategorical(logits, mask=torch.tensor([[False, False, True], [False] * 3]))
    actions = dist.sample((1000,))
    assert (actions[:, 0] == 2).all()
    assert dist.log_prob(torch.zeros(2))[0] == -torch.inf
    (dist.entropy().sum() + dist.log_prob(actions[0]).sum()).backward()
    assert logits.grad.isfinite().all()


def test_squashed_actions_stay_in_bounds_and_score_finitely():
    dist = TanhNormal(torch.tensor([50.0, -50.0]), 1.0, low=0.1, high=0.7)
    action = dist.sample()
    assert ((action >= 0.1) & (action <= 0.7)).all()
    assert dist.log_prob(action).isfinite()
    with pytest.raises(ValueError, match="finite bounds"):
        TanhNormal(LOC, SCALE, high=torch.inf)


@pytest.mark.parametrize("make", [OneHotCategorical, lambda x: TanhNormal(x, 1.0)])
def test_reparameterised_samples_have_gradients(make):
    parameter = torch.zeros(3, requires_grad=True)
    make(parameter).rsample()[0].backward()
    assert parameter.grad[0] > 0


def test_half_precision_draws_no_illegal_action_and_rare_ones_as_often_as_it_should():
    torch.manual_seed(0)
    logits = torch.zeros(50_000, 2, dtype=torch.float16)
    assert MaskedCategorical(logits, mask=torch.tensor([False, True])).sample().all()
    rare = Categorical(logits=torch.tensor([0, -8], dtype=torch.bfloat16))
    assert 60 < rare.sample((300_000,)).sum() < 140  # 300,000 / e^8 = 101


def test_a_probability_of_nan_is_not_taken_for_zero():
    assert Categorical(torch.tensor([torch.nan, 1])).log_prob(torch.tensor(1)).isnan()

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from toys import continuous_actor, critic, discrete_actor

from canter.modules import ActorValueOperator, ProbabilisticActor, TanhNormal, ValueOperator
from canter.objectives import ClipPPOLoss, LossModule, ValueEstimators
from canter.objectives.ppo import clipped_surrogate

TERMS = ("loss_objective", "loss_entropy", "loss_critic")


def batch_of(shape=(3, 4)):
    return TensorDict(
        observation=torch.randn(*shape, 4),
        action=torch.randint(2, shape),
        action_log_prob=-torch.rand(shape) - 0.3,
        advantage=torch.randn(*shape, 1),
        value_target=2 * torch.randn(*shape, 1),
        state_value=torch.randn(*shape, 1),
        batch_size=shape,
    )


def gradients(value, loss):
    return torch.autograd.grad(
        value, list(loss.parameters()), materialize_grads=True, retain_graph=True
    )


@pytest.mark.parametrize("kind", ["l1", "l2", "smooth_l1"])
@pytest.mark.parametrize("clip_value", [None, True, 0.5])
@pytest.mark.parametrize("normalize", [False, True])
def test_value_and_gradient_equal_the_papers_formulas(kind, clip_value, normalize):
    actor, value, batch = discrete_actor(), critic(), batch_of()
    options = {"loss_critic_type": kind, "clip_value": clip_value, "normalize_advantage": normalize}
    loss = ClipPPOLoss(actor, value, clip_epsilon=0.1, entropy_coeff=0.3, critic_coeff=2, **options)
    out = loss(batch)

    dist = torch.distributions.Categorical(logits=actor[0].module(batch["observation"]))
    ratio = (dist.log_prob(batch["action"]) - batch["action_log_prob"]).exp()
    advantage = batch["advantage"][..., 0]
    advantage = (advantage - advantage.mean()) / advantage.std() if normalize else advantage
    penalty = {"l1": nn.L1Loss, "l2": nn.MSELoss, "smooth_l1": nn.SmoothL1Loss}[kind](
        reduction="none"
    )
    new, old = value.module(batch["observation"]), batch["state_value"]
    errors = penalty(new, batch["value_target"])
    if clip_value:
        limit = 0.1 if clip_value is True else clip_value
        errors = errors.maximum(penalty(new.clamp(old - limit, old + limit), batch["value_target"]))
    expected = {
        "loss_objective": -(ratio * advantage).minimum(ratio.clamp(0.9, 1.1) * advantage).mean(),
        "loss_entropy": -0.3 * dist.entropy().mean(),
        "loss_critic": 2 * errors.mean(),
    }
    for name, term in expected.items():
        torch.testing.assert_close(out[name], term)
        torch.testing.assert_close(gradients(out[name], loss), gradients(term, loss))
    torch.testing.assert_close(out["clip_fraction"], ((ratio - 1).abs() > 0.1).float().mean())
    torch.testing.assert_close(out["entropy"], dist.entropy().mean())
    torch.testing.assert_close(batch["td_error"], (new - batch["value_target"]).abs()[..., 0])


@pytest.mark.parametrize("shape", [(5,), (3, 4), (1,)])
@pytest.mark.parametrize("padded", [False, True])
def test_reductions_follow_from_none_and_leave_diagnostics_alone(shape, padded):
    actor, value, batch = discrete_actor(), critic(), batch_of(shape)
    real = torch.ones(shape, dtype=torch.bool)
    if padded:
        real.view(-1)[1::2] = False
        batch["collector", "mask"], batch["priority_weight"] = real, torch.rand(shape)
    before, outs, errors = batch.clone(), {}, []
    for how in ("none", "sum", "mean"):
        loss = ClipPPOLoss(actor, value, reduction=how, normalize_advantage=True)
        outs[how] = loss(batch)
        errors.append(batch.pop("td_error"))
        for name in TERMS:
            torch.testing.assert_close(getattr(loss, name)(batch), outs[how][name])
    assert set(batch.keys()) == set(before.keys())
    assert (batch == before).all()
    assert errors[0].shape == shape
    assert not errors[0].requires_grad
    torch.testing.assert_close(errors[:2], errors[1:])
    for name, each in outs["none"].items():
        if name in TERMS:
            assert each.shape == shape
            assert not each[~real].any()
            expected = [each.sum(), each.sum() / real.sum()]
        else:
            assert not each.requires_grad
            expected = [each, each]
        torch.testing.assert_close([outs["sum"][name], outs["mean"][name]], expected)


class Plain(LossModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        batch = self.fill_padding(batch)
        return self.reduce(self.weight * batch["x"], batch)


@pytest.mark.parametrize("junk", [0, 1e9, torch.nan])
def test_padding_reaches_neither_the_loss_nor_its_gradient(junk):
    loss, mask = Plain(), {("collector", "mask"): torch.tensor([True, True, False])}
    out = loss(TensorDict({"x": torch.tensor([2, 4, junk]), **mask}, [3]))
    assert (out.item(), gradients(out, loss)[0].item()) == (3, 3)

    loss = ClipPPOLoss(discrete_actor(), critic(), normalize_advantage=True)
    batch = batch_of((3,))
    short = loss(batch[:2].clone())
    for value in batch.values():
        value[2] = junk if value.is_floating_point() else 10**9
    padded = loss(batch.update(mask))
    torch.testing.assert_close(dict(padded), dict(short))
    torch.testing.assert_close(
        *(gradients(sum(x[n] for n in TERMS), loss) for x in (padded, short))
    )


def test_priority_weights_scale_each_row():
    batch = TensorDict(
        x=torch.tensor([1.0, 4]), priority_weight=torch.tensor([1, 0.25]), batch_size=[2]
    )
    assert Plain()(batch).item() == 1


def test_no_gradient_flows_through_the_target():
    values = nn.Embedding.from_pretrained(torch.tensor([[1.0], [2.0]]), freeze=False)
    actor = discrete_actor()
    loss = ClipPPOLoss(actor, ValueOperator(values, ["cell"]), loss_critic_type="l2")
    loss.make_value_estimator(ValueEstimators.TD0, gamma=0.5, differentiable=True)
    following = {"cell": [1], "reward": [[1.0]], "done": [[False]]}
    following = {key: torch.tensor(value) for key, value in following.items()}
    loss.loss_critic(TensorDict(cell=torch.tensor([0]), next=following, batch_size=[1])).backward()
    assert values.weight.grad.flatten().tolist() == [-2, 0]
    assert all(p.grad is None for p in actor.parameters())


def test_ratios_and_advantages_are_never_crossed():
    actor, batch = discrete_actor(), batch_of((2,))
    new = actor.get_dist(batch.copy()).log_prob(batch["action"]).detach()
    batch["action_log_prob"] = new - torch.tensor([1.0, 2.0]).log()
    batch["advantage"] = torch.tensor([[1.0], [-1.0]])
    loss = ClipPPOLoss(actor, critic(), clip_epsilon=10)
    assert -loss.loss_objective(batch).item() == pytest.approx(-0.5)
    for key in ("advantage", "value_target", "action_log_prob"):
        with pytest.raises(ValueError, match=f'"{key}" has shape'):
            loss(batch.copy().set(key, torch.zeros(2, 2)))
    with pytest.raises(ValueError, match="cannot score"):
        loss(batch.copy().set("action", batch["action"][:, None]))


def test_a_saturated_action_is_rescored_exactly():
    dist = TanhNormal(torch.tensor([20.0]), torch.ones(1))
    assert dist.log_prob_pre_tanh(dist.loc).item() == pytest.approx(37.694767)
    net = TensorDictModule(lambda x: (x, torch.ones_like(x)), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(
        net, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
    )
    batch = actor(batch_of((1,)).set("observation", torch.tensor([[20.0]])))
    assert (batch["action"].item(), batch["action_log_prob"].item()) == (
        1,
        pytest.approx(37.694767),
    )
    loss = ClipPPOLoss(actor, critic(1))
    assert loss(batch)["kl_approx"] == 0
    assert loss(batch.exclude("action_pre_tanh"))["loss_objective"].isfinite()


def test_a_clipped_step_has_no_gradient_however_large_its_ratio():
    log_ratio = torch.tensor([200.0], requires_grad=True)
    clipped_surrogate(log_ratio, torch.ones(1), torch.tensor(0.2)).backward()
    assert log_ratio.grad.item() == 0


def test_a_critic_head_on_a_shared_network_trains_that_network():
    common = TensorDictModule(nn.Linear(4, 4), ["raw"], ["observation"])
    both = ActorValueOperator(common, discrete_actor(), critic())
    batch = batch_of().set("raw", torch.randn(3, 4, 4))
    whole = ClipPPOLoss(both.get_policy_operator(), both.get_value_operator())
    head = ClipPPOLoss(both.get_policy_operator(), both.get_value_head())
    expected = gradients(whole.loss_critic(batch), common)
    assert expected[0].any()
    for term in (head.loss_critic(batch), head(batch)["loss_critic"]):
        torch.testing.assert_close(gradients(term, common), expected)


def test_the_critic_does_not_see_what_the_actor_wrote():
    double = TensorDictModule(lambda x: 2 * x, ["observation"], ["observation"])
    loss = ClipPPOLoss(*(TensorDictSequential(double, net) for net in (discrete_actor(), critic())))
    batch = batch_of()
    torch.testing.assert_close(loss(batch)["loss_critic"], loss.loss_critic(batch))


def test_agents_that_have_left_count_for_nothing():
    net = TensorDictModule(nn.Linear(4, 2), [("a", "observation")], [("a", "logits")])
    choice = {"distribution_class": torch.distributions.Categorical, "return_log_prob": True}
    actor = ProbabilisticActor(net, [("a", "logits")], [("a", "action")], **choice)
    value = ValueOperator(nn.Linear(4, 1), [("a", "observation")], [("a", "state_value")])
    loss = ClipPPOLoss(actor, value, normalize_advantage=True)
    loss.set_keys(
        value=("a", "state_value"), **{k: ("a", k) for k in ("advantage", "value_target")}
    )
    agents = batch_of((5, 3)).set("mask", torch.tensor([True, True, False]).expand(5, 3))
    masked = loss(TensorDict(a=agents, batch_size=[5]))
    torch.testing.assert_close(
        dict(masked), dict(loss(TensorDict(a=agents[:, :2], batch_size=[5])))
    )


def test_settings_parameters_and_mistakes():
    actor = continuous_actor()
    loss = ClipPPOLoss(actor, critic(3))
    held = loss.clip_epsilon
    loss.clip_epsilon = 0.125
    loss.clip_epsilon = loss.clip_epsilon / 2
    assert held.item() == 0.0625
    with pytest.raises(ValueError, match="clip_epsilon must be from 0"):
        loss.clip_epsilon = -1
    assert {id(p) for p in loss.actor_network_params.values(True, True)} == set(
        map(id, actor.parameters())
    )
    with pytest.raises(ValueError, match='nearest is "mean"'):
        ClipPPOLoss(actor, critic(), reduction="maen")
    with pytest.raises(TypeError, match="entropy_coef"):
        ClipPPOLoss(actor, critic(), entropy_coef=0.1)
    with pytest.raises(KeyError, match="return_log_prob=True"):
        ClipPPOLoss(discrete_actor(), critic())(batch_of().exclude("action_log_prob"))

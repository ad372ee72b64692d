"""Known answers, options and mistakes of single losses."""

import math

import pytest
import torch
from objectives.zoo import OFF_POLICY, batch_for, call, gradients, make, terms
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from toys import continuous_actor, critic, discrete_actor

from canter._errors import UsageError
from canter.data import Bounded, Composite, MultiStep
from canter.modules import (
    MLP,
    Actor,
    GRUModule,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
    set_recurrent_mode,
)
from canter.objectives import (
    CQLLoss,
    DDPGLoss,
    DQNLoss,
    IQLLoss,
    KLPENPPOLoss,
    LossModule,
    ReinforceLoss,
    SACLoss,
    TD3Loss,
    ValueEstimators,
)
from canter.objectives.value import GAE
from canter.trainers import Learner, Phase


def table(rows, **options):
    """DQN with a table of values, where the observation is the number of a row."""
    values = nn.Embedding.from_pretrained(torch.tensor(rows), freeze=False)
    mask = options.pop("mask", None)
    actor = QValueActor(values, action_space="categorical", action_mask_key=mask)
    return DQNLoss(actor, **options).make_value_estimator(gamma=0.5), values


def steps(states, later, rewards, done=False, terminated=False):
    count = len(states)
    after = {"observation": torch.tensor(later), "reward": torch.tensor(rewards)[:, None]}
    for key, flag in (("done", done), ("terminated", terminated)):
        after[key] = torch.tensor(flag).expand(count)[:, None]
    now = {"observation": torch.tensor(states), "action": torch.zeros(count, dtype=torch.long)}
    return TensorDict({**now, "next": after}, [count])


def q_critic(inputs=4):
    return ValueOperator(MLP(inputs, 1, num_cells=[8]), ["observation", "action"])


@pytest.mark.parametrize(("option", "expected"), [("auto", 1), (True, 1), (False, 2.5)])
def test_priority_weights_multiply_squared_errors(option, expected):
    loss, _ = table([[0.0]], use_prioritized_weights=option)
    batch = steps([0, 0], [0, 0], [1.0, 2.0]).set("priority_weight", torch.tensor([1, 0.25]))
    assert loss(batch)["loss"] == expected
    assert batch["td_error"].tolist() == [1, 4]
    if option is True:
        with pytest.raises(KeyError, match="priority_weight"):
            loss(batch.exclude("priority_weight"))


def test_no_gradient_flows_through_the_target_even_if_it_is_not_delayed():
    loss, values = table([[1.0], [2.0]], delay_value=False)
    loss.make_value_estimator(gamma=0.5, differentiable=True)
    loss(steps([0], [1], [1.0]))["loss"].backward()
    assert values.weight.grad.flatten().tolist() == [-2, 0]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8])
@pytest.mark.parametrize("key", ["action_mask", ("info", "action_mask")])
def test_the_target_takes_the_best_legal_action(double, dtype, key):
    rows = [[0.0, 0, 0], [1, 100, 3], [math.nan] * 3]
    loss, _ = table(rows, mask=key, double_dqn=double, loss_function="l1", reduction="none")
    ended = [False, True, True]
    batch = steps([0, 0, 0], [1, 1, 2], [0.0, 7, 7], ended, ended)
    batch["next", key] = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 1]], dtype=dtype)
    assert loss(batch)["loss"].tolist() == [1.5, 7, 7]


def test_truncation_bootstraps_and_several_steps_discount_more():
    loss, _ = table([[0.0], [8.0]], loss_function="l1", reduction="none")
    for terminated, expected in (([False, True], [2, 2]), (False, [4, 6])):
        batch = steps([0, 0], [0, 1], [1.0, 2.0], [False, True], terminated).refine_names("time")
        assert loss(MultiStep(0.5, 3)(batch))["loss"].tolist() == expected
    loss.make_value_estimator(ValueEstimators.TDLambda, gamma=0.5, lmbda=1.0)
    assert loss(batch)["loss"].tolist() == [4, 6]


@pytest.mark.parametrize("name", ["DQN", "DiscreteSAC"])
def test_one_hot_actions_equal_indices(name):
    loss, batch = make(name), batch_for(name)
    expected = dict(loss(batch))
    hot = batch.copy().set("action", nn.functional.one_hot(batch["action"], 4).bool())
    with pytest.raises(ValueError, match='"action" has shape'):
        loss(hot)
    assert_close(dict(loss(batch.copy().set("action", batch["action"][:, None]))), expected)
    loss.action_space = "one_hot"
    assert_close(dict(loss(hot)), expected)
    with pytest.raises(ValueError, match='action_space="categorical"'):
        loss(batch)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_what_lies_behind_a_termination_reaches_no_term(name):
    loss, batch = make(name), batch_for(name)
    batch["next", "terminated"][0] = batch["next", "done"][0] = True
    clean = terms(call(loss, batch.copy()))
    batch["next", "observation"][0] = math.nan
    out = terms(call(loss, batch))
    for term, value in out.items():
        assert all(x.isfinite().all() for x in (value, *gradients(value, loss).values())), term
        if term not in ("loss_cql", "loss_alpha_prime"):  # they borrow actions from the next step
            assert_close(value, clean[term])


@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_critics_term_alone_writes_priorities_and_never_runs_the_actor_on_the_step(name):
    loss, batch = make(name), batch_for(name)
    expected = batch.copy()
    call(loss, expected)
    term = {"DQN": "loss", "DDPG": "loss_value"}.get(name, "loss_qvalue")
    inputs = []
    if name != "DQN":
        first = next(m for m in loss.actor_network.modules() if isinstance(m, nn.Linear))
        first.register_forward_pre_hook(lambda _, given: inputs.extend(given))
    call(getattr(loss, term), batch)
    assert_close(batch["td_error"], expected["td_error"])
    assert all(x is batch["next", "observation"] for x in inputs)


def test_sac_runs_each_network_only_as_often_as_it_must():
    loss, calls = make("SAC"), []
    for name, network in loss.named_modules():
        if isinstance(network, MLP):
            network.register_forward_hook(lambda *_, name=name: calls.append(name.split(".")[0]))
    loss(batch_for("SAC"))
    counts = {name: calls.count(name) for name in calls}
    assert counts == {"actor_network": 2, "qvalue_network": 4, "target_qvalue_network": 2}


@pytest.mark.parametrize("name", ["DQN", "SAC", "CQL"])
def test_no_slice_of_a_flat_batch_depends_on_another(name, monkeypatch):
    gru = GRUModule(3, 3, in_key="observation", out_key="features")
    loss, batch = make(name, encoder=gru, reduction="none"), batch_for(name)
    for step in (batch, batch["next"]):
        step["recurrent_state"] = torch.randn(6, 1, 3)
    batch["next", "done"][:] = batch["next", "terminated"][:] = False
    batch["is_init"], batch["next", "is_init"] = torch.arange(6) % 3 == 0, torch.zeros(6) > 0
    monkeypatch.setattr(torch, "randn", lambda size, **_: torch.full(size, 0.3))
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.3))
    with set_recurrent_mode(True):
        flat, stacked, last = (
            terms(loss(x.copy())) for x in (batch, batch.reshape(2, 3), batch[3:])
        )
    with set_recurrent_mode(False):
        single = terms(loss(batch.exclude("is_init")))
    for term, values in flat.items():
        assert_close(values, stacked[term].flatten())
        assert_close(values[3:], last[term])
        assert_close(values[::3], single[term][::3])
        assert not torch.allclose(values[1], single[term][1])


@pytest.mark.parametrize("by_default", [False, True])
def test_the_following_step_restarts_at_the_batchs_starts_and_at_its_own(by_default):
    gru = GRUModule(
        3, 3, in_key="observation", out_key="features", default_recurrent_mode=by_default
    )
    loss, batch = make("DQN", encoder=gru, reduction="none"), batch_for("DQN")
    gae = GAE(gamma=0.9, lmbda=0, value_network=make("A2C", encoder=gru).critic_network)
    batch["next", "done"][:] = batch["next", "terminated"][:] = False
    batch["is_init"], batch["next", "is_init"] = torch.arange(6) % 3 == 0, torch.arange(6) == 5
    with set_recurrent_mode(None if by_default else True):
        assert_close(loss(batch)["loss"][3:], loss(batch[3:])["loss"])
        flat, stacked, last = (
            gae(x.copy())["next", "state_value"] for x in (batch, batch.reshape(2, 3), batch[5:])
        )
    assert_close(flat, stacked.flatten(0, 1))
    assert_close(flat[5:], last)


@pytest.mark.parametrize("kind", [nn.Linear, nn.ReLU])
def test_a_hook_on_one_layer_of_a_plain_network_is_obeyed(kind):
    network = MLP(4, 1, num_cells=[8], activation_class=nn.ReLU, bias_last_layer=False)
    layer = next(layer for layer in network if type(layer) is kind)
    layer.register_forward_hook(lambda module, inputs, out: out + 1)
    actor, batch = Actor(MLP(3, 1)), batch_for("DDPG")
    term = DDPGLoss(actor, ValueOperator(network, ["observation", "action"])).loss_actor(batch)
    assert term == -network(batch["observation"], actor.module(batch["observation"])).mean()
    term.backward()
    assert all(weight.grad is None for weight in network.parameters())
    assert all(weight.grad.any() for weight in actor.parameters())


def remembered(name):
    """A loss with a GRU, and two episodes with the states that single steps gave."""
    gru = GRUModule(3, 3, in_key="observation", out_key="features")
    loss, batch = make(name, encoder=gru), batch_for(name, (12,))
    batch["next", "done"] = batch["next", "terminated"] = (torch.arange(12) == 4)[:, None]
    batch["next", "observation"] = batch["observation"].roll(-1, 0)
    batch["recurrent_state"], batch["next", "recurrent_state"] = torch.zeros(2, 12, 1, 3)
    with torch.no_grad():
        for t in range(12):
            batch["next", "recurrent_state"][t] = left = gru(batch[t])["next", "recurrent_state"]
            if t not in (4, 11):
                batch["recurrent_state"][t + 1] = left
    batch.names = ["time"]
    return loss, batch, gru


@pytest.mark.parametrize("name", ["DQN", "SAC", "CQL", "ClipPPO"])
def test_gradients_flow_through_a_dimension_named_time_without_being_asked(name):
    loss, batch, gru = remembered(name)
    found = {}
    for mode in (None, True, False):
        torch.manual_seed(0)
        with set_recurrent_mode(mode):
            total = sum(terms(loss(batch.copy())).values())
        (found[mode],) = torch.autograd.grad(total, gru.gru.weight_hh_l0)
    assert_close(found[None], found[True])
    assert not torch.allclose(found[None], found[False], atol=1e-5)


def test_a_critic_that_did_not_act_remembers_along_time():
    loss, batch, _ = remembered("A2C")
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=loss.critic_network)
    with set_recurrent_mode(False):
        expected = loss.critic_network(batch.copy())["state_value"]
    bare = batch.exclude("recurrent_state", ("next", "recurrent_state"))
    assert_close(gae(bare)["state_value"], expected)


def test_recurrent_networks_refuse_rows_whose_order_is_unknown():
    class Own(LossModule):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, batch):
            return self.reduce(self.network(batch)["features"], batch)

    loss, batch, gru = remembered("A2C")
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=loss.critic_network)
    flat, shuffled = batch.copy(), batch[torch.arange(12) * 5 % 12]
    flat.names = None
    for user in (loss, loss.loss_entropy, gae, gae.value_estimate, Own(gru)):
        with pytest.raises(UsageError, match=r'not named "time": use set_recurrent_mode'):
            user(flat.copy())
        with pytest.raises(UsageError, match="are not consecutive"):
            user(shuffled.copy())
        user(batch.copy())
    with set_recurrent_mode(False):
        for user in (loss, loss.loss_entropy, Own(gru)):
            user(shuffled.copy())
        with pytest.raises(UsageError, match="before shuffling"):  # no mode makes these a sum
            gae(shuffled.copy())
    with pytest.raises(UsageError, match="a sequence_length"):
        Learner(loss, [Phase(torch.optim.Adam(loss.parameters()))]).fit(
            batch, epochs=1, minibatch_size=4
        )


def test_a_recurrent_estimator_compiles_as_one_graph():
    loss, batch, _ = remembered("A2C")
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=loss.critic_network)
    compiled = torch.compile(gae, fullgraph=True, backend="eager")
    assert_close(compiled(batch[:2].copy())["advantage"], gae(batch[:2].copy())["advantage"])


@pytest.mark.parametrize("kind", [SACLoss, CQLLoss])
def test_actions_may_be_matrices_and_observations_several(kind):
    def flat(image, state, *action):
        return torch.cat([image.flatten(-2), state, *(a.flatten(-2) for a in action)], -1)

    reads, spec = [("eyes", "image"), "state"], Bounded(0, torch.arange(1.0, 7).reshape(2, 3))
    net = TensorDictSequential(
        TensorDictModule(flat, reads, ["x"]), TensorDictModule(MLP(5, (2, 3)), ["x"], ["loc"])
    )
    bounds = {"scale": 0.5, "low": spec.low, "high": spec.high, "event_dims": 2}
    actor = ProbabilisticActor(
        net, ["loc"], distribution_class=TanhNormal, distribution_kwargs=bounds
    )
    q = TensorDictSequential(
        TensorDictModule(flat, [*reads, "action"], ["x"]),
        TensorDictModule(MLP(11, 1), ["x"], ["state_action_value"]),
    )
    loss = kind(actor, q, action_spec=Composite(action=spec), reduction="none")
    batch = batch_for("SAC", (4, 2)).set("action", spec.rand((4, 2)))
    for step in (batch, batch["next"]):
        step.update({("eyes", "image"): torch.rand(4, 2, 2, 2), "state": torch.rand(4, 2, 1)})
    assert loss.target_entropy == -6
    assert all(x.shape == (4, 2) and x.isfinite().all() for x in terms(loss(batch)).values())


def test_iql_takes_discrete_actions():
    class Table(nn.Linear):
        def forward(self, observation, action):
            return super().forward(observation).gather(-1, action[:, None])

    actor, q = discrete_actor(3, 4), ValueOperator(Table(3, 4), ["observation", "action"])
    loss, batch = IQLLoss(actor, q, critic(3), temperature=0), batch_for("DQN")
    logits = actor[0].module(batch["observation"])
    assert_close(loss(batch)["loss_actor"], nn.functional.cross_entropy(logits, batch["action"]))


@pytest.mark.parametrize("compile", [False, True])
def test_alpha_stays_within_its_limits_without_winding_up(compile, compiled):
    loss = make("SAC", min_alpha=0.25, max_alpha=0.6, target_entropy=50)
    phase = Phase(torch.optim.SGD([loss.log_alpha], lr=0.1), ["loss_alpha"])
    learner, batch = Learner(loss, [phase], compile=compile), batch_for("SAC")
    for target, updates, expected in ((50, 3, 0.6), (-50, 1, 0.25)):
        loss.target_entropy = target
        for _ in range(updates):
            learner.update(batch)
        assert loss.alpha.item() == pytest.approx(expected)
    assert learner.captured == compile


@pytest.mark.parametrize("name", ["SAC", "DiscreteSAC", "REDQ"])
def test_a_fixed_alpha_is_no_parameter_and_may_be_zero(name):
    loss = make(name, fixed_alpha=True, alpha_init=0, min_alpha=None)
    out = loss(batch_for(name))
    assert "log_alpha" not in dict(loss.named_parameters())
    assert (out["alpha"], out["loss_alpha"]) == (0, 0)
    assert all(value.isfinite() for value in out.values())


def test_beta_adapts_to_the_divergence():
    actor = discrete_actor()
    loss = KLPENPPOLoss(actor, critic(), beta=1.0, increment=3)
    batch = batch_for("PPO").update({"observation": torch.randn(6, 4)})
    with torch.no_grad():
        batch = actor(batch)
    now = torch.distributions.Categorical(logits=batch["logits"])
    batch["logits"] = batch["logits"] + torch.tensor([1.0, 0])
    kl = torch.distributions.kl_divergence(type(now)(logits=batch["logits"]), now).mean()
    for target, beta in ((kl / 1.6, 3), (kl / 1.4, 3), (kl * 1.4, 3), (kl * 1.6, 1.5)):
        loss.dtarg = target
        assert_close(loss(batch)["kl"], kl)
        assert loss.beta == beta
    loss.eval()(batch)
    assert loss.beta == 1.5
    loss.reset()
    assert loss.beta == 1


def test_reinforce_without_a_critic_weights_by_the_rewards_to_come():
    actor = discrete_actor()
    loss = ReinforceLoss(actor, reduction="none").make_value_estimator(gamma=0.5)
    batch = steps([0] * 4, [0] * 4, [1.0, 2, 4, 8], [False, True, False, False])
    batch.set("observation", torch.randn(4, 4)).refine_names("time")
    returns = torch.tensor([2.0, 2, 8, 8])
    assert_close(dict(loss(batch)), {"loss_actor": -actor.log_prob(batch) * returns})


def test_td3_also_has_its_terms_with_diagnostics():
    loss, batch = make("TD3"), batch_for("TD3")
    (actor, seen), (critics, more) = call(loss.actor_loss, batch), call(loss.value_loss, batch)
    assert_close(
        {"loss_actor": actor, "loss_qvalue": critics} | seen | more, dict(call(loss, batch))
    )


def test_mistakes():
    actor, batch = continuous_actor(3, 2), batch_for("SAC")
    auto = {"action_spec": Bounded(-2, 2, (2,))}
    greedy = QValueActor(nn.Linear(3, 2), action_space="one_hot")
    renamed = ValueOperator(MLP(5, 1), ["observation", "action"], ["q"])
    mistakes = {
        "leave delay_value=True": lambda: DQNLoss(greedy, double_dqn=True, delay_value=False),
        "give an action_space": lambda: DQNLoss(critic()),
        "TD0, TD1 or TDLambda": lambda: DQNLoss(greedy).make_value_estimator(ValueEstimators.GAE),
        "gamma": lambda: DQNLoss(greedy, gamma=0.9),
        "must name its inputs": lambda: DDPGLoss(nn.Linear(3, 2), q_critic(5)),
        "not the action": lambda: DDPGLoss(Actor(nn.Linear(3, 2)), critic(3))(batch),
        "tell it with set_keys": lambda: SACLoss(actor, renamed, **auto)(batch),
        "either action_spec or bounds": lambda: TD3Loss(actor, q_critic()),
        "bounds do not fit": lambda: make("TD3", bounds=(torch.zeros(6, 1, 1), 1))(batch),
        "stochastic policy": lambda: SACLoss(Actor(nn.Linear(3, 2)), q_critic(), **auto),
        "with an action_spec": lambda: SACLoss(actor, q_critic()),
        "spec of one action": lambda: make("SAC", action_spec=Bounded(0, 1, (4, 2)))(batch),
        "use DiscreteSACLoss": lambda: SACLoss(discrete_actor(3), q_critic(), **auto)(batch),
        "no value_network": lambda: SACLoss(actor, q_critic(), critic(), **auto),
        "list that many": lambda: SACLoss(actor, [q_critic()] * 2, **auto),
        "min_alpha <= alpha_init": lambda: make("REDQ", alpha_init=0.01),
        "sub_sample_len": lambda: make("REDQ", sub_sample_len=5),
        "expectile must be": lambda: make("IQL", expectile=1.5),
        "with_lagrange=True": lambda: make("CQL", with_lagrange=False).loss_alpha_prime(batch),
        "needs a critic": lambda: ReinforceLoss(actor).loss_value(batch),
    }
    for words, mistake in mistakes.items():
        with pytest.raises((ValueError, TypeError, KeyError), match=words):
            mistake()

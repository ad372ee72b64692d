"""Each loss against its paper, written out one row at a time with torch's own distributions."""

import math

import pytest
import torch
from objectives.zoo import HIGH, LOW, batch_for, gradients, make, terms
from torch import distributions as d
from torch.testing import assert_close

GAMMA = 0.9
NOISE, UNIT = torch.tensor([0.7, -1.9]).double(), torch.tensor([0.2, 0.9]).double()


@pytest.fixture
def known_noise(monkeypatch):
    """Draw i of several is i + 1 times NOISE, in every row."""

    def randn(size, **_):
        times = torch.arange(1, size[0] + 1).reshape(-1, 1, 1) if len(size) == 3 else 1
        return (times * NOISE).expand(size)

    def prepare():
        monkeypatch.setattr(torch, "randn", randn)
        monkeypatch.setattr(torch, "randn_like", lambda x: NOISE.expand_as(x))
        monkeypatch.setattr(torch, "rand_like", lambda x: UNIT.expand_as(x))
        monkeypatch.setattr(torch, "rand", lambda n, **_: torch.tensor([0.9, 0.1, 0.5, 0.2]))

    return prepare


def held(network, *inputs):
    """The network's output, with no gradient to its weights."""
    weights = {name: x.detach() for name, x in network.module.named_parameters()}
    return torch.func.functional_call(network.module, weights, inputs)[0]


def value(network, *inputs):
    return network.module(*inputs)[0]


def policy(actor, observation):
    squash = [d.TanhTransform(), d.AffineTransform((LOW + HIGH) / 2, (HIGH - LOW) / 2)]
    normal = d.Normal(*actor[0].module(observation))
    return d.Independent(d.TransformedDistribution(normal, squash), 1)


def sample(actor, observation, times=1):
    loc, scale = actor[0].module(observation)
    action = LOW + (HIGH - LOW) * ((loc + scale * times * NOISE).tanh() + 1) / 2
    return action, policy(actor, observation).log_prob(action)


def bellman(row, later):
    after = row["next"]
    later = 0 if after["terminated"] else GAMMA ** row["steps_to_next_obs"].item() * later
    return (after["reward"][0] + later).detach()


def huber(error):
    return error**2 / 2 if abs(error) < 1 else abs(error) - 0.5


def errors(critics, row, target):
    return [value(q, row["observation"], row["action"]) - target for q in critics]


def dqn(loss, row):
    after = row["next"]
    online, target = loss.value_network[0].module, loss.target_value_network[0].module
    rating = (online if loss.double_dqn else target)(after["observation"])
    best = max((a for a in range(4) if after["legal"][a]), key=lambda a: rating[a])
    y = bellman(row, target(after["observation"])[best])
    error = online(row["observation"])[row["action"]] - y
    return {"loss": error**2}, error**2


def ddpg(loss, row):
    s, later = row["observation"], row["next", "observation"]
    actor = loss.target_actor_network if loss.delay_actor else loss.actor_network
    y = bellman(row, value(loss.target_value_network, later, actor.module(later)))
    (error,) = errors([loss.value_network], row, y)
    gain = held(loss.value_network, s, loss.actor_network.module(s))
    return {"loss_actor": -gain, "loss_value": error**2}, error**2


def td3(loss, row):
    s, later = row["observation"], row["next", "observation"]
    noise = (loss.policy_noise * NOISE).clamp(-loss.noise_clip, loss.noise_clip)
    action = (loss.target_actor_network.module(later) + noise).clamp(LOW, HIGH)
    y = bellman(row, min(value(q, later, action) for q in loss.target_qvalue_network))
    each = errors(loss.qvalue_network, row, y)
    gain = held(loss.qvalue_network[0], s, loss.actor_network.module(s))
    return {"loss_actor": -gain, "loss_qvalue": sum(map(huber, each))}, max(e**2 for e in each)


def soft_terms(loss, row, combine):
    action, log_prob = sample(loss.actor_network, row["observation"])
    gain = combine([held(q, row["observation"], action) for q in loss.qvalue_network])
    alpha = loss.log_alpha.exp().detach()
    out = {"loss_actor": alpha * log_prob - gain}
    return out | {"loss_alpha": -loss.log_alpha * (log_prob.detach() - 2)}, alpha, log_prob


def sac(loss, row):
    out, alpha, _ = soft_terms(loss, row, min)
    later = row["next", "observation"]
    actor = loss.target_actor_network if loss.delay_actor else loss.actor_network
    action, log_prob = sample(actor, later)
    lowest = min(value(q, later, action) for q in loss.target_qvalue_network)
    each = errors(loss.qvalue_network, row, bellman(row, lowest - alpha * log_prob))
    return out | {"loss_qvalue": sum(map(huber, each))}, max(map(abs, each))


def redq(loss, row):
    out, alpha, now = soft_terms(loss, row, lambda values: sum(values) / 4)
    later = row["next", "observation"]
    action, log_prob = sample(loss.actor_network, later)
    lowest = min(value(loss.target_qvalue_network[i], later, action) for i in (1, 3))
    each = errors(loss.qvalue_network, row, bellman(row, lowest - alpha * log_prob))
    out["loss_alpha"] = -loss.log_alpha.exp() * (now.detach() - 2)
    return out | {"loss_qvalue": sum(map(huber, each)) / 4}, max(e**2 for e in each)


def cql(loss, row):
    out, alpha, log_prob = soft_terms(loss, row, min)
    s, later, actor = row["observation"], row["next", "observation"], loss.actor_network
    out["loss_actor_bc"] = alpha * log_prob - policy(actor, s).log_prob(row["action"])
    draws = [sample(actor, later, times) for times in ((1, 2, 3) if loss.max_q_backup else (1,))]
    lowest = min(max(value(q, later, a) for a, _ in draws) for q in loss.target_qvalue_network)
    y = bellman(row, lowest - (0 if loss.deterministic_backup else alpha * draws[0][1]))
    each = errors(loss.qvalue_network, row, y)
    out["loss_qvalue"] = sum(map(huber, each))
    with torch.no_grad():
        proposals = [sample(actor, state, times) for state in (s, later) for times in (1, 2, 3)]
    proposals += 3 * [(LOW + (HIGH - LOW) * UNIT, math.log(1 / (HIGH - LOW) ** 2))]
    gaps, t = [], loss.temperature
    for q in loss.qvalue_network:
        soft_max = t * sum(((value(q, s, a) - p) / t).exp() for a, p in proposals).log()
        gaps.append(loss.min_q_weight * (soft_max - value(q, s, row["action"])))
    out["loss_cql"] = sum(gaps)
    if loss.with_lagrange:
        weight, excess = loss.log_alpha_prime.exp(), sum(gaps) - 2 * loss.lagrange_thresh
        out["loss_cql"] = weight.detach() * excess
        out["loss_alpha_prime"] = -weight * excess.detach() / 2
    return out, max(e**2 for e in each)


def discrete_sac(loss, row):
    alpha = loss.log_alpha.exp().detach()

    def soft_value(step, critics):
        legal = step["legal"]
        probs = loss.actor_network[0].module(step["observation"])[legal].softmax(0)
        q = torch.minimum(*(q.module(step["observation"])[legal] for q in critics)).detach()
        return (probs * (q - alpha * probs.log())).sum(), -(probs * probs.log()).sum()

    gain, entropy = soft_value(row, loss.qvalue_network)
    y = bellman(row, soft_value(row["next"], loss.target_qvalue_network)[0])
    each = [q.module(row["observation"])[row["action"]] - y for q in loss.qvalue_network]
    shortfall = 0.98 * math.log(row["legal"].sum()) - entropy.detach()
    out = {"loss_actor": -gain, "loss_qvalue": sum(map(huber, each))}
    return out | {"loss_alpha": -loss.log_alpha * shortfall}, max(map(abs, each))


def iql(loss, row):
    s, a = row["observation"], row["action"]
    lowest = min(value(q, s, a) for q in loss.target_qvalue_network)
    gap = lowest.detach() - value(loss.value_network, s)
    y = bellman(row, value(loss.value_network, row["next", "observation"]))
    each = errors(loss.qvalue_network, row, y)
    weight = min(math.exp(loss.temperature * gap.item()), 100)
    return {
        "loss_actor": -weight * policy(loss.actor_network, s).log_prob(a),
        "loss_qvalue": sum(map(huber, each)),
        "loss_value": abs(loss.expectile - float(gap < 0)) * gap**2,
    }, max(e**2 for e in each)


def policy_gradient(loss, row):
    name, s, actor = type(loss).__name__, row["observation"], loss.actor_network
    log_prob, advantage = policy(actor, s).log_prob(row["action"]), row["advantage"][0]
    error = value(loss.critic_network, s) - row["value_target"][0]
    if name == "ReinforceLoss":
        return {"loss_actor": -log_prob * advantage, "loss_value": huber(error)}, abs(error)
    ratio = (log_prob - row["action_log_prob"]).exp()
    objective = -(log_prob if name == "A2CLoss" else ratio) * advantage
    if name == "KLPENPPOLoss":
        kl = ratio - 1 - ratio.log()
        if "loc" in row:
            kl = d.kl_divergence(d.Normal(row["loc"], row["scale"]), d.Normal(*actor[0].module(s)))
        objective = objective + 0.75 * kl.sum()
    out = {"loss_objective": objective, "loss_critic": loss.critic_coeff * huber(error)}
    return out | {"loss_entropy": loss.entropy_coeff * sample(actor, s)[1]}, abs(error)


CASES = [
    ("DQN", dqn, {}),
    ("DQN", dqn, {"double_dqn": False}),
    ("DDPG", ddpg, {}),
    ("DDPG", ddpg, {"delay_actor": True}),
    ("TD3", td3, {"policy_noise": 1.5, "noise_clip": 2, "num_qvalue_nets": 3}),
    ("SAC", sac, {}),
    ("SAC", sac, {"delay_actor": True, "num_qvalue_nets": 1}),
    ("DiscreteSAC", discrete_sac, {}),
    ("REDQ", redq, {}),
    ("CQL", cql, {"lagrange_thresh": 0.5, "temperature": 2, "min_q_weight": 3}),
    ("CQL", cql, {"with_lagrange": False, "deterministic_backup": False}),
    ("CQL", cql, {"max_q_backup": True}),
    ("IQL", iql, {"expectile": 0.75, "temperature": 3}),
    ("IQL", iql, {"temperature": 200}),
    ("A2C", policy_gradient, {"critic_coeff": 0.5, "entropy_coeff": 0.25}),
    ("PPO", policy_gradient, {}),
    ("KLPENPPO", policy_gradient, {"beta": 0.75}),
    ("KLPENPPO", policy_gradient, {"beta": 0.75, "samples_mc_kl": 2}),
    ("Reinforce", policy_gradient, {}),
]


@pytest.mark.parametrize(("name", "reference", "options"), CASES)
def test_value_and_gradient_equal_the_papers(name, reference, options, known_noise):
    loss = make(name, reduction="none", **options).make_value_estimator(gamma=GAMMA).double()
    batch = batch_for(name, (8,)).set("steps_to_next_obs", torch.arange(8) % 3 + 1)
    if "samples_mc_kl" in options:
        batch.update({"loc": torch.randn(8, 2), "scale": torch.rand(8, 2) + 0.5})
    if hasattr(loss, "log_alpha_prime"):
        loss.log_alpha_prime.data.fill_(0.4)
    batch = batch.apply(lambda x: x.double() if x.is_floating_point() else x)
    known_noise()
    rows, priorities = zip(*(reference(loss, row) for row in batch.unbind(0)), strict=True)
    out, close = terms(loss(batch)), {"rtol": 1e-6, "atol": 1e-6}
    assert out.keys() == rows[0].keys()
    for term, values in out.items():
        expected = torch.stack([row[term] for row in rows])
        assert_close(values, expected, **close, msg=lambda text, term=term: f"{term}: {text}")
        assert_close(gradients(values, loss), gradients(expected, loss), **close)
    assert_close(batch["td_error"], torch.stack(priorities), **close)

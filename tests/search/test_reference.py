"""Each search against the same algorithm in plain Python, on random problems."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from canter.data import Binary, Categorical, Composite
from canter.envs import EnvBase, ExplorationType, set_exploration_type
from canter.search import GumbelSearch, LearnedModel, PUCTSearch, UCTSearch

STATES, ROOTS = 12, 4


class Table(EnvBase):
    """Random dynamics with cycles, masks, truncations, and players who may move twice."""

    batch_locked = False

    def __init__(self, actions, players):
        super().__init__()
        self.to, self.pay = torch.randint(STATES, (STATES, actions)), torch.randn(STATES, actions)
        self.ends, self.cuts = torch.rand(2, STATES, actions) < 0.12
        self.legal = torch.rand(STATES, actions) < 0.7
        self.legal[torch.arange(STATES), torch.randint(actions, (STATES,))] = True
        self.mover = torch.randint(players, (STATES,))
        self.logits, self.values = 2 * torch.randn(STATES, actions), torch.randn(STATES)
        specs = {
            "observation": Categorical(STATES),
            "action_mask": Binary(actions, dtype=torch.bool),
        }
        self.observation_spec = Composite(
            specs | ({"player": Categorical(2)} if players > 1 else {})
        )
        self.action_spec = Categorical(actions)

    def at(self, state):
        entries = {"observation": state, "action_mask": self.legal[state]}
        entries["player"] = self.mover[state]
        return TensorDict(entries, state.shape).select(*self.observation_keys)

    def _step(self, tensordict):
        edge = tensordict["observation"], tensordict["action"]
        assert self.legal[edge].all()
        more = {"reward": self.pay, "terminated": self.ends, "truncated": self.cuts}
        return self.at(self.to[edge]).update({name: x[edge] for name, x in more.items()})

    def network(self, state):
        return self.logits[state], self.values[state]


class Node:
    def __init__(self, env, state, reward=0.0, discount=0.0, final=False):
        self.state, self.reward, self.discount, self.final = state, reward, discount, final
        self.guess = 0.0 if final and not discount else env.values[state].item()
        legal = env.legal[state].nonzero()[:, 0].tolist()
        self.logits = {a: env.logits[state, a].item() for a in legal}
        self.prior, self.children, self.returns = softmax(self.logits), {}, []

    def n(self, a):
        return len(self.children[a].returns) if a in self.children else 0

    def mean(self):
        return sum(self.returns) / len(self.returns)

    def q(self, a, otherwise=None):
        child = self.children.get(a)
        return otherwise if child is None else child.reward + child.discount * child.mean()


def softmax(logits):
    weights = {a: math.exp(x - max(logits.values())) for a, x in logits.items()}
    return {a: weight / sum(weights.values()) for a, weight in weights.items()}


class Reference:
    def __init__(self, env, state, gamma):
        self.env, self.gamma, self.root = env, gamma, Node(env, state)
        self.root.returns.append(self.root.guess)
        self.seen = [self.root.guess]

    def visit(self, node, rule, a=None):
        env, a = self.env, rule(node) if a is None else a
        if fresh := a not in node.children:
            edge = node.state, a
            state = int(env.to[edge])
            sign = 1 if env.mover[state] == env.mover[node.state] else -1
            discount = 0.0 if env.ends[edge] else sign * self.gamma
            final = bool(env.ends[edge] | env.cuts[edge])
            node.children[a] = Node(env, state, env.pay[edge].item(), discount, final)
        child = node.children[a]
        if fresh or child.final:
            child.returns.append(child.guess)
        else:
            self.visit(child, rule)
        node.returns.append(child.reward + child.discount * child.returns[-1])
        self.seen.append(node.q(a))

    def scaled(self, q):
        low, high = min(self.seen), max(self.seen)
        return (q - low) / (high - low) if high > low else 0.0

    def uct(self, node):
        if untried := [a for a in node.prior if not node.n(a)]:
            return max(untried, key=node.prior.get)
        log = math.log(sum(map(node.n, node.prior)))
        return max(node.prior, key=lambda a: node.q(a) + math.sqrt(2 * log / node.n(a)))

    def puct(self, node):
        n = len(node.returns)
        c = (1.25 + math.log((n + 19652 + 1) / 19652)) * math.sqrt(n)

        def score(a):
            return self.scaled(node.q(a, node.mean())) + c * node.prior[a] / (1 + node.n(a))

        return max(node.prior, key=score)

    def completed(self, node):
        n, mass = sum(map(node.n, node.prior)), sum(node.prior[a] for a in node.children)
        mixed = (node.guess + n * sum(node.prior[a] * node.q(a) / mass for a in node.children)) / (
            1 + n
        )
        return {a: node.q(a, mixed) for a in node.prior}

    def improved_logits(self, node):
        sigma = (50 + max(map(node.n, node.prior))) * 0.2
        return {a: node.logits[a] + sigma * self.scaled(q) for a, q in self.completed(node).items()}

    def follow(self, node):
        policy, n = softmax(self.improved_logits(node)), sum(map(node.n, node.prior))
        return max(policy, key=lambda a: policy[a] - node.n(a) / (1 + n))

    def by_visits(self, rule, simulations):
        root = self.root
        for _ in range(simulations):
            self.visit(root, rule)
        probs = {a: root.n(a) / simulations for a in root.children}
        best = max(sorted(probs), key=lambda a: (root.n(a), root.q(a)))
        return best, probs, sum(p * root.q(a) for a, p in probs.items())

    def gumbel(self, simulations, noise, width):
        root, left = self.root, simulations
        race = sorted(root.prior, key=lambda a: -noise[a] - root.logits[a])[: min(width, left)]
        rounds = max(math.ceil(math.log2(len(race))), 1)
        while left:
            for a in (sorted(race) * max(1, simulations // (rounds * len(race))))[:left]:
                self.visit(root, self.follow, a)
                left -= 1
            logits = self.improved_logits(root)
            race = sorted(race, key=lambda a: -noise[a] - logits[a])[: max(len(race) // 2, 2)]
        probs = softmax(logits)
        return race[0], probs, sum(probs[a] * q for a, q in self.completed(root).items())


class UCTWithoutPlayouts(UCTSearch):
    def _predictor(self):
        return lambda state, _: self._model.env.network(state["observation",])


def assert_alike(found, reference, expected):
    action, probs, value = expected
    actions = range(len(found["search_probs"]))
    assert found["search_visits"].tolist() == [reference.root.n(a) for a in actions]
    assert found["action"] == action
    assert found["search_probs"].tolist() == pytest.approx(
        [probs.get(a, 0) for a in actions], abs=1e-5
    )
    assert found["search_value"].item() == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize("kind", ["uct", "puct", "gumbel"])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 10**6),
    actions=st.integers(1, 9),
    players=st.integers(1, 2),
    simulations=st.integers(1, 50),
    gamma=st.sampled_from([0.0, 0.9, 1.0]),
    width=st.sampled_from([1, 3, 16]),
)
def test_a_search_agrees_with_the_reference(
    kind, seed, actions, players, simulations, gamma, width
):
    torch.manual_seed(seed)
    env = Table(actions, players)
    roots = env.at(torch.arange(ROOTS))
    if kind == "gumbel":
        options = {"gamma": gamma, "max_actions": width, "value_scale": 0.2}
        with torch.random.fork_rng(devices=[]), set_exploration_type(ExplorationType.RANDOM):
            GumbelSearch(env, env.network, simulations, **options)(roots)
        noise = -(-torch.rand(ROOTS, actions, dtype=torch.float64).log()).log()
    elif kind == "puct":
        PUCTSearch(env, env.network, simulations, gamma=gamma)(roots)
    else:
        UCTWithoutPlayouts(env, simulations, gamma=gamma)(roots)
    for state, found in enumerate(roots):
        reference = Reference(env, state, gamma)
        if kind == "gumbel":
            expected = reference.gumbel(simulations, noise[state].tolist(), width)
        else:
            expected = reference.by_visits(getattr(reference, kind), simulations)
        assert_alike(found, reference, expected)


@pytest.mark.parametrize("players", [1, 2])
def test_a_learned_model_agrees_with_the_reference(players):
    env = Table(5, 1)
    env.cuts[:] = False
    if players == 2:  # they alternate
        env.mover = torch.arange(STATES) % 2
        env.to = env.to // 2 * 2 + 1 - env.mover[:, None]

    def network(state):
        return env.logits[state].where(env.legal[state], -math.inf), env.values[state, None]

    def dynamics(*edge):
        return env.to[edge], env.pay[edge], env.ends[edge]

    model = LearnedModel(lambda x: x - 100, dynamics, in_keys=("seen", "x"), players=players)
    roots = TensorDict({("seen", "x"): torch.arange(STATES) + 100}, [STATES])
    for state, found in enumerate(PUCTSearch(model, network, 60, gamma=0.9)(roots)):
        reference = Reference(env, state, 0.9)
        assert_alike(found, reference, reference.by_visits(reference.puct, 60))

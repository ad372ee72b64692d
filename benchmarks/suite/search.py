"""The forest beside TorchRL's, and the search beside mctx."""

from functools import partial

import torch
from tensordict import TensorDict

from .rows import Group, Row, both, part

ROLLOUTS, STEPS = 50, 20
ROOTS, SIMULATIONS, ACTIONS, WIDTH, GAMMA = 64, 64, 7, 64, 0.99


def rollouts():
    """Random walks from one root over three actions. An observation names its whole path."""
    torch.manual_seed(0)
    actions = torch.randint(3, (ROLLOUTS, STEPS))
    places = torch.zeros(ROLLOUTS, STEPS + 1, dtype=torch.int64)
    for t in range(STEPS):
        places[:, t + 1] = 3 * places[:, t] + actions[:, t] + 1
    flags = dict.fromkeys(
        ("done", "terminated", "truncated"), torch.zeros(ROLLOUTS, STEPS, 1, dtype=torch.bool)
    )
    after = {"observation": places[:, 1:], "reward": torch.ones(ROLLOUTS, STEPS, 1), **flags}
    steps = {"observation": places[:, :-1], "action": actions, "next": after, **flags}
    return [own.clone() for own in TensorDict(steps, [ROLLOUTS, STEPS])]


def grown(library, data):
    forest = part(library, "data").MCTSForest()
    for rollout in data:
        forest.extend(rollout)
    return forest


def extend(library, device):
    return partial(grown, library, rollouts())


def get_tree(library, device):
    data = rollouts()
    run = partial(grown(library, data).get_tree, data[0][0])
    if library == "canter":  # whose vertices build their TensorDicts when asked, so ask for all
        return lambda: [(v.rollout, v.node_data) for v in run().vertices().values()]
    assert run().num_vertices() == len(grown("canter", data).get_tree(data[0][0]).vertices())
    return run


def model():
    """state' = tanh(W state + E[action]), with linear logits, value and reward; then the roots."""
    w, e = torch.randn(WIDTH, WIDTH) / WIDTH**0.5, torch.randn(ACTIONS, WIDTH)
    heads = [torch.randn(WIDTH, *size) / WIDTH**0.5 for size in ((ACTIONS,), (), ())]
    return w, e, *heads, torch.randn(ROOTS, WIDTH).tanh()


def our_search(kind, compile, device):
    envs, search = part("canter", "envs"), part("canter", "search")
    w, e, logits, value, reward, states = (x.to(device) for x in model())

    def dynamics(state, action):
        state = torch.addmm(e.index_select(0, action), state, w).tanh()
        return state, state @ reward

    def network(state):
        return state @ logits, state @ value

    learned = search.LearnedModel(lambda state: state, dynamics)
    policy = getattr(search, kind)(learned, network, SIMULATIONS, gamma=GAMMA, compile=compile)

    def run():
        with envs.set_exploration_type(envs.ExplorationType.RANDOM):
            policy(TensorDict(observation=states, batch_size=ROOTS))

    return run


def mctx_search(name, alike, device):
    import jax
    import jax.numpy as jnp
    import mctx

    *weights, states = (jnp.asarray(x.numpy()) for x in model())

    def recurrent(weights, key, action, state):
        w, e, logits, value, reward = weights
        state = jnp.tanh(state @ w + e[action])
        discount = jnp.full(ROOTS, GAMMA)
        out = {"prior_logits": state @ logits, "value": state @ value, "reward": state @ reward}
        return mctx.RecurrentFnOutput(discount=discount, **out), state

    def like_ours(tree, node):
        """An untried action has its node's value. Under mctx's default it has the worst."""
        values = tree.node_values
        q = jnp.where(tree.children_visits[node] > 0, tree.qvalues(node), values[node])
        return q / jnp.maximum(values.max() - values.min(), 1e-8)

    policy = partial(getattr(mctx, name), **({"qtransform": like_ours} if alike else {}))

    @jax.jit
    def search(weights, key, state):
        logits, value = state @ weights[2], state @ weights[3]
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)
        out = policy(weights, key, root, recurrent, num_simulations=SIMULATIONS)
        return out.action, out.action_weights

    key = jax.random.PRNGKey(0)
    return lambda: jax.block_until_ready(search(weights, key, states))


def search_row(name, kind, theirs, target, alike=False):
    sides = {
        "canter, eager": partial(our_search, kind, False),
        "canter, captured": partial(our_search, kind, True),
        "mctx": partial(mctx_search, theirs, alike),
    }
    return Row(name, sides, {"mctx": target}, ROOTS * SIMULATIONS)


FOREST = [
    Row("extend, a step", both(extend), {"TorchRL": 5}, ROLLOUTS * STEPS),
    Row("get_tree", both(get_tree), {"TorchRL": 20}),
]
SEARCH = [
    search_row("PUCT", "PUCTSearch", "muzero_policy", 3),
    search_row("PUCT, alike in depth", "PUCTSearch", "muzero_policy", 3, alike=True),
    search_row("Gumbel", "GumbelSearch", "gumbel_muzero_policy", 1.2),
]
GROUPS = [
    Group("search/forest", "µs", FOREST, rounds=5, seconds=0.05),
    Group("search/simulations", "simulations/s", SEARCH, seconds=0.05),
]

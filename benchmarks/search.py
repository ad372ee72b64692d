"""The forest beside TorchRL's, and the search beside mctx. Run it in the peers' environment.

The process is pinned to one core, since JAX cannot otherwise be held to one thread.
"""

import argparse
import logging
import os
import time
from functools import partial

import numpy as np
import torch
from common import header, race, row, verdict
from tensordict import TensorDict

from canter.data import MCTSForest
from canter.envs import ExplorationType, set_exploration_type
from canter.search import GumbelSearch, LearnedModel, PUCTSearch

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


def forests():
    from torchrl.data import MCTSForest as TheirForest

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    data = rollouts()

    def filled(kind):
        forest = kind()
        for rollout in data:
            forest.extend(rollout)
        return forest

    def whole_tree():
        # A vertex builds its TensorDicts when asked, so ask for them all.
        return [(v.rollout, v.node_data) for v in ours.get_tree(data[0][0]).vertices().values()]

    ours, theirs = filled(MCTSForest), filled(TheirForest)
    assert len(whole_tree()) == theirs.get_tree(data[0][0]).num_vertices()
    tasks = [
        ("`extend`, per step", lambda: filled(MCTSForest), lambda: filled(TheirForest), 5),
        ("`get_tree`", whole_tree, lambda: theirs.get_tree(data[0][0]), 20),
    ]
    header("Forest, microseconds", "canter", "TorchRL", "Ratio", "Target")
    for (label, own, peer, target), per in zip(tasks, (ROLLOUTS * STEPS, 1), strict=True):
        times = race({"canter": own, "peer": peer}, rounds=5)
        cells = (f"{times[name] / per:,.1f}" for name in times)
        row(label, *cells, *verdict(times["peer"] / times["canter"], target))


def searches():
    import jax
    import jax.numpy as jnp
    import mctx

    torch.manual_seed(0)
    # The model: state' = tanh(W state + E[action]), with linear logits, value and reward.
    w, e = torch.randn(WIDTH, WIDTH) / WIDTH**0.5, torch.randn(ACTIONS, WIDTH)
    heads = [torch.randn(WIDTH, *size) / WIDTH**0.5 for size in ((ACTIONS,), (), ())]
    states = torch.randn(ROOTS, WIDTH).tanh()

    def dynamics(state, action):
        state = torch.addmm(e.index_select(0, action), state, w).tanh()
        return state, state @ heads[2]

    def network(state):
        return state @ heads[0], state @ heads[1]

    weights = [jnp.asarray(x.numpy()) for x in (w, e, *heads)]
    embedding, key = jnp.asarray(states.numpy()), jax.random.PRNGKey(0)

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

    def jitted(policy):
        @jax.jit
        def search(weights, key, state):
            logits, value = state @ weights[2], state @ weights[3]
            root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)
            out = policy(weights, key, root, recurrent, num_simulations=SIMULATIONS)
            return out.action, out.action_weights, out.search_tree.parents

        return lambda: jax.block_until_ready(search(weights, key, embedding))

    def depth(parents):
        """The mean depth of a node, which is what a simulation's cost grows with."""
        depths = np.zeros(parents.shape)
        for node in range(1, SIMULATIONS + 1):
            depths[:, node] = depths[np.arange(ROOTS), parents[:, node]] + 1
        return depths[:, 1:].mean()

    model = LearnedModel(lambda state: state, dynamics)
    columns = "Ratio", "Target", "Mean depths", "First call, s"
    header(
        "Simulations/s", "canter", "compiled", "mctx", *columns, packages=("torch", "jax", "mctx")
    )
    for label, kind, policy, target in (
        ("PUCT", PUCTSearch, mctx.muzero_policy, 3),
        ("PUCT, alike in depth", PUCTSearch, partial(mctx.muzero_policy, qtransform=like_ours), 3),
        ("Gumbel", GumbelSearch, mctx.gumbel_muzero_policy, 1.2),
    ):
        both = [kind(model, network, SIMULATIONS, gamma=GAMMA, compile=on) for on in (False, True)]
        eager, compiled = (
            partial(own, TensorDict(observation=states, batch_size=ROOTS)) for own in both
        )
        calls = {"eager": eager, "canter": compiled, "peer": jitted(policy)}
        first = []
        with set_exploration_type(ExplorationType.RANDOM):
            for call in calls.values():
                start = time.perf_counter()
                call()
                first.append(f"{time.perf_counter() - start:.1f}")
            times = race(calls, rounds=15, seconds=0.1)
        parents = both[1]._last.trees.nodes["parent"], np.asarray(calls["peer"]()[2])
        speeds = (f"{ROOTS * SIMULATIONS / times[name] * 1e6:,.0f}" for name in times)
        depths = " / ".join(f"{depth(own):.1f}" for own in parents)
        ratio = verdict(times["peer"] / times["canter"], target)
        row(label, *speeds, *ratio, depths, " / ".join(first))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["forest", "search"])
    only = parser.parse_args().only
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    if only != "search":
        forests()
        print()
    if only != "forest":
        searches()

"""Selection and backup. Each kernel does one simulation's work in every tree."""

import math
from typing import Any

import numpy as np

from canter._jit import kernel
from canter.search._trees import BAD_LOGITS, BAD_REWARD, BAD_VALUE, NO_ACTION, PUCT, UCT

_TINY = 1e-300  # the least prior of a legal action


@kernel
def grow(
    edges: Any,
    nodes: Any,
    roots: Any,
    new: int,
    logits: np.ndarray,
    legal: np.ndarray,
    value: np.ndarray,
    reward: np.ndarray,
    discount: np.ndarray,
    done: np.ndarray,
) -> tuple[int, int]:
    """Add node `new` where each simulation stopped, and back its value up to the root.

    Returns a fault and its tree, or zeros.
    """
    for b in range(len(roots)):
        root, at = roots[b], new
        if new and edges[b, root.parent, root.action].child:  # an end that is already known
            at = edges[b, root.parent, root.action].child
        else:
            node = nodes[b, new]
            node.parent, node.action, node.final = root.parent, root.action, done[b]
            node.reward, node.discount = reward[b], discount[b]
            node.guess = 0.0 if done[b] and not discount[b] else value[b]
            if not math.isfinite(node.reward):
                return BAD_REWARD, b
            if not math.isfinite(node.guess):
                return BAD_VALUE, b
            top, total = -math.inf, 0.0
            for a in range(edges.shape[2]):
                edge = edges[b, new, a]
                edge.prior, edge.value, edge.visits, edge.child = 0.0, 0.0, 0, 0
                if legal[b, a] and not done[b]:
                    if not logits[b, a] < math.inf:
                        return BAD_LOGITS, b
                    top = max(top, logits[b, a])
            if not done[b]:
                if top == -math.inf:
                    return NO_ACTION, b
                for a in range(edges.shape[2]):
                    if legal[b, a] and logits[b, a] > -math.inf:
                        edges[b, new, a].prior = max(math.exp(logits[b, a] - top), _TINY)
                        total += edges[b, new, a].prior
                for a in range(edges.shape[2]):
                    edges[b, new, a].prior *= 1 / total
            if not new:
                root.low = root.high = node.guess
        gain = nodes[b, at].guess
        while True:
            node = nodes[b, at]
            node.visits += 1
            node.total += gain
            if not at:
                break
            gain = node.reward + node.discount * gain
            edge = edges[b, node.parent, node.action]
            edge.visits, edge.child = node.visits, at
            edge.value += (gain - edge.value) / edge.visits
            root.low, root.high = min(root.low, edge.value), max(root.high, edge.value)
            at = node.parent
    return 0, 0


@kernel
def select(
    edges: Any,
    nodes: Any,
    roots: Any,
    scores: np.ndarray,
    rule: int,
    c1: float,
    c2: float,
    rows: np.ndarray,
    actions: np.ndarray,
) -> None:
    """Walk down each tree to an edge that is new or that ends the episode.

    Writes its action, and the row of its parent among states laid out as [nodes * roots].
    """
    weights = np.empty(edges.shape[2])
    for b in range(len(roots)):
        root, at = roots[b], 0
        scale = 1 / (root.high - root.low) if root.high > root.low else 0.0
        while True:
            if rule == UCT:
                action = _uct(edges[b, at], nodes[b, at], c1)
            elif rule == PUCT:
                action = _puct(edges[b, at], nodes[b, at], scale, c1, c2)
            elif at and nodes[b, at].visits == 1:  # the improved policy is still the prior
                action = _uct(edges[b, at], nodes[b, at], 0.0)
            elif at:
                _improve(edges[b, at], nodes[b, at], scale, c1, c2, weights)
                action = _follow(edges[b, at], nodes[b, at], weights)
            else:
                action = _halve(edges[b, 0], root, scores[b], scale, c1, c2, nodes.shape[1] - 1)
            child = edges[b, at, action].child
            if not child or nodes[b, child].final:
                break
            at = child
        root.parent, root.action = at, action
        rows[b], actions[b] = at * len(roots) + b, action


@kernel
def _uct(edges: Any, node: Any, c: float) -> int:
    """UCB1 (Kocsis and Szepesvari 2006). Untried actions come first, by their prior."""
    best, top, untried, log = 0, -math.inf, 0.0, math.log(max(node.visits - 1, 1))
    for a in range(len(edges)):
        edge = edges[a]
        if edge.visits:
            score = edge.value + c * math.sqrt(log / edge.visits)
            if score > top and not untried:
                best, top = a, score
        elif edge.prior > untried:
            best, untried = a, edge.prior
    return best


@kernel
def _puct(edges: Any, node: Any, scale: float, c1: float, c2: float) -> int:
    """Schrittwieser et al. 2020, eq. 2. An untried action has its node's mean value."""
    c = (c1 + math.log((node.visits + c2 + 1) / c2)) * math.sqrt(node.visits)
    best, top, mean = 0, -math.inf, node.total / node.visits
    for a in range(len(edges)):
        edge = edges[a]
        advantage = (edge.value - mean) * scale if edge.visits else 0.0
        score = advantage + c * edge.prior / (1 + edge.visits)
        if edge.prior and score > top:
            best, top = a, score
    return best


@kernel
def _improve(edges: Any, node: Any, scale: float, c1: float, c2: float, out: np.ndarray) -> float:
    """softmax(logits + sigma(completed Q)) into `out` (Danihelka et al. 2022, eq. 8, 11 and 33).

    Returns the value that stands in for the Q of an untried action.
    """
    mass, weighted, most, top, untried = 0.0, 0.0, 0, -math.inf, False
    for a in range(len(edges)):
        edge = edges[a]
        if edge.visits:
            mass += edge.prior
            weighted += edge.prior * edge.value
            most, top = max(most, edge.visits), max(top, edge.value)
        elif edge.prior:
            untried = True
    mixed = (node.guess + (node.visits - 1) * weighted / mass) / node.visits if most else node.guess
    top = max(top, mixed) if untried else top
    sigma, total = (c1 + most) * c2 * scale, 0.0
    shared = math.exp(sigma * (mixed - top)) if mixed < top else 1.0
    for a in range(len(edges)):
        edge = edges[a]
        out[a] = edge.prior if edge.visits else edge.prior * shared
        if edge.visits and edge.value < top:
            out[a] *= math.exp(sigma * (edge.value - top))
        total += out[a]
    for a in range(len(edges)):
        out[a] *= 1 / total
    return mixed


@kernel
def _follow(edges: Any, node: Any, policy: np.ndarray) -> int:
    """The action that brings the shares of visits nearest to `policy` (eq. 14)."""
    best, top, share = 0, -math.inf, 1 / node.visits
    for a in range(len(edges)):
        score = policy[a] - edges[a].visits * share
        if edges[a].prior and score > top:
            best, top = a, score
    return best


@kernel
def _halve(
    edges: Any, root: Any, scores: np.ndarray, scale: float, c1: float, c2: float, budget: int
) -> int:
    """Sequential halving at the root (algorithm 2). The last two share what is left over."""
    while True:
        best, most = -1, 0
        for a in range(len(edges)):
            most = max(most, edges[a].visits)
            if scores[a] > -math.inf and (best < 0 or edges[a].visits < edges[best].visits):
                best = a
        if edges[best].visits < root.quota:
            return best
        sigma = (c1 + most) * c2 * scale
        if root.quota and root.left > 2:
            for _ in range(root.left - max(root.left // 2, 2)):
                worst, bottom = 0, math.inf
                for a in range(len(edges)):
                    score = scores[a] + sigma * edges[a].value
                    if -math.inf < score <= bottom:
                        worst, bottom = a, score
                scores[worst] = -math.inf
                root.left -= 1
        root.quota += max(1, budget // (root.rounds * root.left))


@kernel
def improved(edges: Any, nodes: Any, roots: Any, c1: float, c2: float) -> Any:
    """Gumbel search's policy at each root, and the value of an untried action there."""
    policy, mixed = np.empty((len(roots), edges.shape[2])), np.empty(len(roots))
    for b in range(len(roots)):
        scale = 1 / (roots[b].high - roots[b].low) if roots[b].high > roots[b].low else 0.0
        mixed[b] = _improve(edges[b, 0], nodes[b, 0], scale, c1, c2, policy[b])
    return policy, mixed

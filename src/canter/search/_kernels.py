"""Selection and backup. Each kernel does one simulation's work in every tree."""

import math
from typing import Any, TypeAlias

import numpy as np

from canter._jit import kernel
from canter.search._trees import (
    BAD_LOGITS,
    BAD_REWARD,
    BAD_VALUE,
    ENDED,
    NO_ACTION,
    PARTS,
    PASSES,
    PUCT,
    REWARD,
    TERMINAL,
    UCT,
    VALUE,
)

Records: TypeAlias = (
    Any  # a structured array of `_trees`, or one record; numba reads fields by name
)

_TINY = 1e-300  # the least prior of a legal action


@kernel
def advance(
    edges: Records,
    nodes: Records,
    roots: Records,
    scores: np.ndarray,
    chosen: np.ndarray,
    rule: int,
    c1: float,
    c2: float,
    gamma: float,
    new: int,
    report: np.ndarray,
) -> tuple[int, int]:
    """End simulation `new` of every tree with the model's `report`, and begin the next one.

    Simulation 0 adds the roots, and begins nothing. Returns a fault and its tree, or zeros.
    """
    count, width = len(roots), edges.shape[2]
    parts = report[: PARTS * count].reshape((PARTS, count))
    wide = report[PARTS * count :].reshape((2, count, width))
    for b in range(count):
        root = roots[b]
        at = edges[b, root.parent, root.action].child if new else 0  # an end that is already known
        if not at:
            at, node = new, nodes[b, new]
            node.parent, node.action, node.reward = root.parent, root.action, parts[REWARD, b]
            node.final, node.terminated = parts[ENDED, b] != 0, parts[TERMINAL, b] != 0
            node.discount = 0.0 if node.terminated else -gamma if parts[PASSES, b] else gamma
            node.guess = 0.0 if node.final and not node.discount else parts[VALUE, b]
            fault = _expand(edges[b, new], node, wide[0, b], wide[1, b])
            if fault:
                return fault, b
            if not new:
                root.low = root.high = node.guess
        _back_up(edges[b], nodes[b], root, at)
    if 0 < new < nodes.shape[1] - 1:
        select(edges, nodes, roots, scores, chosen, rule, c1, c2)
    return 0, 0


@kernel
def _expand(edges: Records, node: Records, logits: np.ndarray, legal: np.ndarray) -> int:
    """Give a new node its edges, whose priors are the softmax of the legal logits."""
    if not math.isfinite(node.reward):
        return BAD_REWARD
    if not math.isfinite(node.guess):
        return BAD_VALUE
    top, total = -math.inf, 0.0
    for a in range(len(edges)):
        edge = edges[a]
        edge.prior, edge.value, edge.visits, edge.child = 0.0, 0.0, 0, 0
        if legal[a] and not node.final:
            if not logits[a] < math.inf:
                return BAD_LOGITS
            top = max(top, logits[a])
    if node.final:
        return 0
    if top == -math.inf:
        return NO_ACTION
    for a in range(len(edges)):
        if legal[a] and logits[a] > -math.inf:
            edges[a].prior = max(math.exp(logits[a] - top), _TINY)
            total += edges[a].prior
    for a in range(len(edges)):
        edges[a].prior *= 1 / total
    return 0


@kernel
def _back_up(edges: Records, nodes: Records, root: Records, at: int) -> None:
    """Add the value of node `at` to every step between it and the root."""
    gain = nodes[at].guess
    while True:
        node = nodes[at]
        node.visits += 1
        node.total += gain
        if not at:
            break
        gain = node.reward + node.discount * gain
        edge = edges[node.parent, node.action]
        edge.visits, edge.child = node.visits, at
        edge.value += (gain - edge.value) / edge.visits
        root.low, root.high = min(root.low, edge.value), max(root.high, edge.value)
        at = node.parent


@kernel
def select(
    edges: Records,
    nodes: Records,
    roots: Records,
    scores: np.ndarray,
    chosen: np.ndarray,
    rule: int,
    c1: float,
    c2: float,
) -> None:
    """Walk down each tree to an edge that is new or that ends the episode.

    Into `chosen` go the row of its parent among states laid out as [nodes * roots], and its
    action. The trees take one step each in turn, so that the processor can overlap their work.
    """
    count = len(roots)
    weights, going = np.empty(edges.shape[2]), np.arange(count)
    for b in range(count):
        roots[b].parent = 0
    while count:
        kept = 0
        for i in range(count):
            b = going[i]
            root = roots[b]
            at, scale = root.parent, _scale(root)
            node = nodes[b, at]
            if rule == UCT:
                action = _uct(edges[b, at], node, c1)
            elif rule == PUCT:
                action = _puct(edges[b, at], node, scale, c1, c2)
            elif not at:
                action = _halve(edges[b, 0], root, scores[b], scale, c1, c2, nodes.shape[1] - 1)
            elif node.visits == 1:  # the improved policy is still the prior
                action = _likeliest(edges[b, at])
            else:
                _improve(edges[b, at], node, scale, c1, c2, weights)
                action = _follow(edges[b, at], node, weights)
            child = edges[b, at, action].child
            deeper = (child != 0) & (nodes[b, child].final == 0)
            root.parent, root.action = child if deeper else at, action
            chosen[0, b], chosen[1, b] = at * len(roots) + b, action
            going[kept] = b
            kept += deeper
        count = kept


@kernel
def _scale(root: Records) -> float:
    """One over the range of the values in a tree."""
    return 1 / (root.high - root.low) if root.high > root.low else 0.0


@kernel
def _likeliest(edges: Records) -> int:
    best, top = 0, 0.0
    for a in range(len(edges)):
        if edges[a].prior > top:
            best, top = a, edges[a].prior
    return best


@kernel
def _uct(edges: Records, node: Records, c: float) -> int:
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
def _puct(edges: Records, node: Records, scale: float, c1: float, c2: float) -> int:
    """Schrittwieser et al. 2020, eq. 2. An untried action has its node's mean value."""
    c = (c1 + math.log((node.visits + c2 + 1) / c2)) * math.sqrt(node.visits)
    best, top, mean = 0, -math.inf, node.total / node.visits
    for a in range(len(edges)):
        edge = edges[a]
        advantage = (edge.value - mean) * scale * (edge.visits > 0)
        score = advantage + c * edge.prior / (1 + edge.visits)
        if (edge.prior > 0) & (score > top):  # no branches: they could not be predicted
            best, top = a, score
    return best


@kernel
def _improve(
    edges: Records, node: Records, scale: float, c1: float, c2: float, out: np.ndarray
) -> float:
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
def _follow(edges: Records, node: Records, policy: np.ndarray) -> int:
    """The action that brings the shares of visits nearest to `policy` (eq. 14)."""
    best, top, share = 0, -math.inf, 1 / node.visits
    for a in range(len(edges)):
        score = policy[a] - edges[a].visits * share
        if (edges[a].prior > 0) & (score > top):
            best, top = a, score
    return best


@kernel
def _halve(
    edges: Records,
    root: Records,
    scores: np.ndarray,
    scale: float,
    c1: float,
    c2: float,
    budget: int,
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
def improved(
    edges: Records, nodes: Records, roots: Records, c1: float, c2: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gumbel search's policy at each root, and the value of an untried action there."""
    policy, mixed = np.empty((len(roots), edges.shape[2])), np.empty(len(roots))
    for b in range(len(roots)):
        mixed[b] = _improve(edges[b, 0], nodes[b, 0], _scale(roots[b]), c1, c2, policy[b])
    return policy, mixed

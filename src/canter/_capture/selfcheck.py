"""Holds a compiled step to the eager one, on the same inputs and noise. It changes nothing."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from canter._capture.graph import View
from canter._capture.program import Program
from canter._capture.sandbox import Sandbox
from canter._capture.trace import Results, copies, results_of

_CLOSE = 1e-4  # of a tensor's largest value
_JITTER = 2e-6  # some tens of roundings
_TRIALS = 8
_LONGEST_GAP = 250_000  # calls


def is_due(program: Program) -> bool:
    """After 1, 4, 16, 64 calls and so on, or as soon after those as the caller asks."""
    gap = min(max(3 * program.checked_at, 1), _LONGEST_GAP)
    return program.calls >= program.checked_at + gap


def disagreement(
    program: Program,
    arguments: Sequence[Tensor],
    eager: Results,
    jittered: Callable[[float], Results],
) -> str | None:
    """What the program gets wrong, if anything.

    A step may magnify rounding, as Adam does where a gradient is about 0, or as a tie does. So a
    difference counts only if the eager step moves less when its own rounding is made worse.
    """
    found = _rehearsed(program, arguments)
    gaps = {key: _gap(found[key], x) for key, x in eager.items()}
    gaps = {key: gap for key, gap in gaps.items() if gap > _allowed(eager[key])}
    for _ in range(_TRIALS):
        if not gaps:
            return None
        moved = jittered(_JITTER)
        gaps = {key: gap for key, gap in gaps.items() if gap > 4 * _gap(moved[key], eager[key])}
    return next((f"{_named(key)} is off by {gap:.3g}" for key, gap in gaps.items()), None)


def _rehearsed(program: Program, arguments: Sequence[Tensor]) -> Results:
    trace, own = program.trace, copies(arguments)
    with Sandbox() as sandbox:
        sandbox.keep_generators(trace.generators, trace.devices)
        for view, tensor in trace.captured:
            if view.buffer in trace.written:
                sandbox.keep(tensor)
        outputs = program(own)
        program.calls -= 1
        return results_of(trace, own, outputs)


def _gap(found: Tensor, expected: Tensor) -> float:
    if torch.equal(found, expected):
        return 0.0
    if not (found.is_floating_point() or found.is_complex()):
        return 1.0
    alike = (found == expected) | ~(found.isfinite() | expected.isfinite())
    return float((found - expected).abs().masked_fill(alike, 0).nan_to_num(torch.inf).max())


def _allowed(expected: Tensor) -> float:
    if not (expected.is_floating_point() and expected.numel()):
        return 0.0
    close = max(_CLOSE, 8 * torch.finfo(expected.dtype).eps)
    return close * float(expected.abs().nan_to_num(0, 0, 0).max()) + 1e-7


def _named(key: Hashable) -> str:
    return f"a stored tensor of shape {list(key.shape)}" if isinstance(key, View) else repr(key)

"""Running statistics and sums on the CPU, where torch would spend its time on calls."""

import math

import torch

from canter._llvm import Function, Variable, native, where


@native
def merge_moments() -> Function:
    """`RunningMoments.update` for [rows, size] values in float64. It spoils `chosen`.

    `sums` holds 2 * size zeros.
    """
    f = Function(9)
    rows, size = f.arguments[:2]
    decay, chosen = f.arguments[2].bits_as(torch.float64), f.pointer(f.arguments[3], torch.bool)
    values, centre, count, mean, var = (f.pointer(x, torch.float64) for x in f.arguments[4:])
    spread, counter = centre + size, Variable(f.constant(0, torch.float64))
    with f.range(0, rows) as i:
        with f.range(0, size) as j:
            chosen[i] &= abs(values[i * size + j]) < math.inf
        with f.when(chosen[i]):
            counter.set(counter.get() + 1)
            with f.range(0, size) as j:
                centre[j] += values[i * size + j]
    added = counter.get()
    with f.when(added > 0):
        with f.range(0, size) as j:
            centre[j] /= added
        with f.range(0, rows) as i, f.when(chosen[i]), f.range(0, size) as j:
            gap = values[i * size + j] - centre[j]
            spread[j] += gap * gap
        count[0] = count[0] * decay + added
        share = added / count[0]
        with f.range(0, size) as j:
            delta = centre[j] - mean[j]
            var[j] = (1 - share) * (var[j] + share * (delta * delta)) + share * spread[j] / added
            mean[j] += share * delta
    f.give()
    return f


@native
def sum_episodes() -> Function:
    """Turns [envs, steps, size] values into their discounted sums since each episode's start."""
    f = Function(7)
    envs, steps, size = f.arguments[:3]
    gamma, ended = f.arguments[3].bits_as(torch.float64), f.pointer(f.arguments[4], torch.bool)
    sums, carry = (f.pointer(x, torch.float64) for x in f.arguments[5:])
    with f.range(0, envs) as i, f.range(0, size) as j:
        total = Variable(carry[i * size + j])
        with f.range(0, steps) as t:
            at = (i * steps + t) * size + j
            sums[at] = own = sums[at] + gamma * total.get()
            total.set(where(ended[i * steps + t], 0, own))
        carry[i * size + j] = total.get()
    f.give()
    return f

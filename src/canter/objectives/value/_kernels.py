"""The backward scan on the CPU. Sums are kept in float64."""

import torch

from canter._llvm import Function, Value, Variable, native, where
from canter._llvm.builder import Index


@native
def scan(gae: bool, dtype: torch.dtype, varies: bool) -> Function:
    """GAE, or else the lambda-return, over [outer, steps, inner] arrays of `dtype`.

    `gamma` and `lmbda` are numbers, or if they vary, float64 arrays like the others.
    """
    f = Function(11)
    outer, steps, inner, gamma, lmbda = f.arguments[:5]
    value, next_value, reward, out = (f.pointer(x, dtype) for x in f.arguments[5:9])
    done, terminated = (f.pointer(x, torch.bool) for x in f.arguments[9:])
    wide = torch.float64

    def factor(x: Value, at: Index) -> Value:
        return f.pointer(x, wide)[at] if varies else x.bits_as(wide)

    with f.range(0, outer) as i, f.range(0, inner) as j:
        following = Variable(f.constant(0, wide))
        with f.range(0, steps) as back:
            at = ((i + 1) * steps - 1 - back) * inner + j
            g, lam, after = factor(gamma, at), factor(lmbda, at), next_value[at].to(wide)
            own = reward[at].to(wide) - (value[at].to(wide) if gae else 0)
            ended = terminated[at]
            stops = ended | done[at] | f.as_value(back, torch.int64).eq(0)
            with f.when(~stops):
                mixed = own + (g if gae else g - g * lam) * after
                following.set(mixed + g * lam * following.get())
            with f.when(stops):
                following.set(where(ended, own, own + g * after))
            out[at] = following.get()
    f.give()
    return f

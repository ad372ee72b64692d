"""Every lowering beside torch, on odd shapes, strides, types and values."""

import random
from functools import partial

import pytest
import torch
from graphs import ODD, WIDTHS, assert_same, awkward, both, some_shape
from torch.nn import functional as F

from canter._capture.cpu import lowering, pointwise
from canter._capture.trace import trace
from canter.modules import ConvNet

FLOATS = [torch.float32, torch.float32, torch.float64]
WHOLE = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
EVERY = [*FLOATS, *WHOLE, torch.bool]
NAMES = {"torch": torch, "F": F}


def gradient(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    weights = torch.arange(out.numel(), dtype=out.dtype).remainder(3).view(out.shape) - 0.5
    return [out.detach(), *torch.autograd.grad(out, inputs, weights)]


NAMES["gradient"] = gradient
UNARY = "exp expm1 log log1p log2 log10 tanh sigmoid sqrt rsqrt reciprocal sin cos tan asin acos"
UNARY += " atan atanh erf floor ceil trunc round nan_to_num"
ACTIVATIONS = "F.relu F.elu F.selu F.silu F.gelu F.softplus F.leaky_relu F.hardtanh torch.tanh"
ACTIVATIONS += " torch.sigmoid"
LOSSES = "mse_loss huber_loss smooth_l1_loss binary_cross_entropy_with_logits"

# a, b and c have one shape, and d is one of its dimensions. i holds indices along d.
CASES = {
    "elementwise, floats": (
        FLOATS,
        [f"a.{name}()" for name in UNARY.split()]
        + [f"a ** {power}" for power in (1, 2, 3, 0.5, -0.5, -1, -2, 0, 2.5)]
        + ["a.abs() ** b", "2 ** a", "a / b", "a / 3", "a.div(b, rounding_mode=None)", "a % b"]
        + ["a.fmod(b)", "a.lerp(b, 0.2)", "a.lerp(b, 0.7)", "a.lerp(b, c)", "a.addcdiv(b, c)"]
        + ["a.nan_to_num(1, 2, 3)", "a.sign()", "a.sgn()", "a.isfinite()", "a.clamp(torch.nan)"]
        + ["torch.arange(0.5, 7, 0.3)", "a.clone().add_(b.double())", "a.clone().fill_(b.sum())"],
    ),
    "activations": (
        FLOATS,
        [f"gradient({name}, a.nan_to_num(0, 9, -9))" for name in ACTIVATIONS.split()]
        + [f"{name}(a.nan_to_num(torch.nan, 30, -30))" for name in ACTIVATIONS.split()]
        + ["gradient(lambda x: F.gelu(x, approximate='tanh'), a.nan_to_num(0, 9, -9))"]
        + ["gradient(lambda x: F.elu(x * 1, 0.5, True), a.nan_to_num(0, 9, -9))"],
    ),
    "elementwise, numbers": (
        FLOATS + WHOLE,
        [
            *("a + b", "a - b", "a * b", "a.add(b, alpha=3)", "2 - a", "-a", "a.abs()", "a + 1.5"),
            *("a.maximum(b)", "a.minimum(b)", "torch.max(a, b)", "a.clamp(1, 2)", "a.clamp(b, c)"),
            *("a.clamp_min(1)", "a.clamp_max(b)", "a.relu()", "a.addcmul(b, c, value=2)", "a / 2"),
            *("a + b.flatten()[0].double()", "a.float() + b.double()", "a < 1.5", "a.isinf()"),
        ],
    ),
    "elementwise, whole": (
        WHOLE,
        [
            *("a & b", "a | 5", "a ^ b", "~a", "a << 2", "a >> 1", "a % 3", "a // 3", "a.fmod(3)"),
            *("a.bitwise_left_shift(1)", "a.bitwise_right_shift(2)", "a.sign()", "a.sin()"),
            *(
                "a.div(2, rounding_mode='floor')",
                "a.clone().__irshift__(1)",
                "torch.arange(9, 0, -2)",
            ),
            *(f"a.to({dtype})" for dtype in EVERY),
        ],
    ),
    "elementwise, any": (
        EVERY,
        [f"a {sign} b" for sign in ("==", "!=", "<", "<=", ">", ">=", "+", "*")]
        + [f"a.logical_{name}(b)" for name in ("and", "or", "xor")]
        + [f"torch.{name}_like(a)" for name in ("zeros", "ones")]
        + ["a.logical_not()", "a.isnan()", "a.where(b > 0, c)", "torch.where(a > 0, b, 1)"]
        + ["a.masked_fill(b > 0, 1)", "a.bool()", "a.double()", "torch.full_like(a, 1)"]
        + ["a.new_zeros(3)", "a.new_ones(2)", "a.new_full((2,), 1)", "a.clone().zero_()"]
        + ["torch.zeros(3) + torch.ones(3) * torch.full((3,), 2.5)", "a.clone().copy_(b)"],
    ),
    "reductions": (
        EVERY,
        [f"a.{name}()" for name in ("sum", "max", "min", "any", "all")]
        + [f"a.{name}(d)" for name in ("sum", "amax", "amin", "max", "min")]
        + ["a.bool().any(d, True)", "a.bool().all(d)", "a.sum((0, -1) if a.ndim > 1 else 0, True)"]
        + ["a.double().argmax(d)", "a.float().argmin()", "a.narrow(d, 0, 1).prod(d)"]
        + ["a.movedim(d, 0)[:20].cumsum(0)", "a.movedim(d, -1)[..., :20].sort(stable=True)"]
        + ["a.movedim(d, 0)[:9].sort(dim=0, descending=True, stable=True)"],
    ),
    "moments": (
        FLOATS,
        [
            *("a.mean()", "a.mean(d, True)", "a.var(d, correction=0)", "a.std(correction=0)"),
            *("torch.std_mean(a.nan_to_num(torch.nan, 1, 2), d, correction=0)",),
            # Beside an infinity, torch's mean depends on the order of the elements.
            *("torch.var_mean(torch.stack([a, b]).nan_to_num(torch.nan, 1, 2), 0)",),
            *("a.norm()", "a.norm(1, d)", "a.norm(torch.inf, d)", "a.logsumexp(d)", "a.softmax(d)"),
            *("a.log_softmax(d)", "(a / 9).movedim(d, 0)[:4].prod(0)"),
            *(
                f"gradient(lambda x: x.{f}(d), a.nan_to_num(0, 0, 0))"
                for f in ("softmax", "log_softmax")
            ),
            *(
                f"gradient(lambda x: F.{name}(x, b.nan_to_num(0, 0, 0), reduction={how!r}), "
                "c.nan_to_num(0, 0, 0))"
                for name in LOSSES.split()
                for how in ("none", "mean", "sum")
            ),
        ],
    ),
    "moving": (
        EVERY,
        [
            *("torch.cat([a, b, c.narrow(d, 0, 0)], d)", "torch.stack([a, b], d)", "a.roll(2, d)"),
            *("a.flip(d)", "a.repeat(2, *[3] * a.ndim)", "a[None].tril(1)", "a[None].triu(-1)"),
            *("a.gather(d, i)", "a.index_select(d, i.flatten()[:9])", "a.movedim(d, 0)[-1 - i]"),
            *("a.movedim(d, -1)[None, ..., i.flatten()[:4]]", "a.scatter(d, i, 1)"),
            *("a.scatter(d, i, b)", "a.scatter_add(d, i, b)", "a.clone().scatter_add_(d, i, b)"),
            "a.index_add(d, i.movedim(d, 0).reshape(i.shape[d], -1)[:, 0], b)",
            "a[None, ..., None].movedim(d + 1, 1)[i.flatten()[:2] * 0, ..., i.flatten()[:2] * 0]",
            "a.movedim(d, 0).index_put((i.flatten()[:7],), b.movedim(d, 0)[0], True)",
            "a.movedim(d, 0).index_put((i.flatten()[:1],), b.movedim(d, 0)[0])",
            "F.one_hot(i, 71)",
        ],
    ),
    "moving back": (
        FLOATS,
        [
            "gradient(lambda x: x.movedim(d, 0)[-9::2], a)",
            "gradient(lambda x: x.select(d, -1), a)",
            "gradient(lambda x: x.movedim(d, 0)[i.flatten()[:5]], a)",
            "gradient(lambda x: F.embedding(i[..., :3], x, 0), "
            "a.movedim(d, 0).reshape(a.shape[d], -1))",
        ],
    ),
}


def evaluated(rng, dtypes, formulas):
    shape, dtype = some_shape(rng, 1), rng.choice(dtypes)
    d, odd = rng.randrange(len(shape)), rng.random() < 0.5
    while torch.Size(shape).numel() > 3000:
        shape = [min(n, 17) if k != d else n for k, n in enumerate(shape[:2])]
        d %= len(shape)
    names = {name: awkward(rng, shape, dtype, odd) for name in "abc"}
    names |= {"d": d, "i": awkward(rng, shape, torch.int64).remainder(shape[d])}

    def function():
        out = {}
        for formula in formulas:
            value = eval(formula, NAMES | names)
            values = [value] if isinstance(value, torch.Tensor) else value
            out |= {(formula, k, dtype, tuple(shape)): x for k, x in enumerate(values)}
        return out

    return function


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", CASES)
def test_each_operation_gives_what_torch_gives(name, seed):
    rng = random.Random(f"{name} {seed} {torch.initial_seed()}")
    assert_same(evaluated(rng, *CASES[name]), list(WIDTHS)[seed % 3], tolerance=2e-4)


def layers():
    x, w, b = torch.randn(7, 3, 10), torch.randn(10), torch.randn(10)

    def function():
        out = gradient(lambda x, w, b: F.layer_norm(x, [10], w, b), x, w, b)
        out += gradient(lambda x: F.layer_norm(x, [3, 10]), x)
        out += [x[0] @ w, w @ b, x @ x.mT, torch.baddbmm(x[..., :3], x, x.mT)]
        return dict(enumerate([*out, F.linear(x[0], x[1], b[:3]), x[0] @ x[1].T]))

    return function


def convolutions(rng, count):
    def some(low, high):
        return [rng.randint(low, high) for _ in range(dims)]

    cases = []
    for _ in range(count):
        dims, dtype = rng.choice([1, 2, 2, 2, 3]), rng.choice(FLOATS)
        batch, before, after = (rng.choice([1, 2, 5, 19, 70][: 6 - dims]) for _ in range(3))
        kernel, options = some(1, 5), {"stride": some(1, 4), "padding": some(0, rng.choice([0, 3]))}
        x = awkward(rng, [batch, before, *(k + rng.randint(0, 12 // dims) for k in kernel)], dtype)
        weight = awkward(rng, [after, before, *kernel], dtype) / 9
        bias = [torch.randn(after, dtype=dtype)] * rng.randint(0, 1)
        cases.append((partial(getattr(F, f"conv{dims}d"), **options), x / 9, weight, *bias))
    return lambda: {(i, k): x for i, own in enumerate(cases) for k, x in enumerate(gradient(*own))}


@pytest.mark.parametrize("seed", range(6))
def test_convolutions_give_what_torch_gives(seed):
    rng = random.Random(f"{seed} {torch.initial_seed()}")
    assert_same(convolutions(rng, 6), list(WIDTHS)[seed % 3], tolerance=2e-4)


def test_a_stack_of_convolutions_gives_what_torch_gives_in_any_layout_of_its_own():
    net = ConvNet(4, None, [32, 64, 64], [8, 4, 3], [4, 2, 1], [0, 0, 1], torch.nn.Tanh)
    net.insert(2, torch.nn.GroupNorm(4, 32))
    x = torch.rand(5, 4, 84, 84)

    def function():
        y = net(x)
        return dict(enumerate([y, *torch.autograd.grad(y.square().mean(), [*net.parameters()])]))

    left = [f"aten.native_group_norm{end}.default" for end in ("", "_backward")]
    assert_same(function, in_torch=left)


@pytest.mark.parametrize("width", WIDTHS)
def test_layers_give_what_torch_gives(width):
    assert_same(layers(), width)


def test_the_cases_above_reach_every_lowering():
    functions = [evaluated(random.Random(0), *case) for case in CASES.values()]
    functions += [layers(), convolutions(random.Random(0), 1)]
    called = {lowering.name_of(op) for f in functions for op in trace(f, [])[0].ops}
    tables = [lowering.LOWERINGS, *(x for name, x in vars(pointwise).items() if name.isupper())]
    assert {name for table in tables for name in table} - called == set()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_are_right_for_every_edge_and_layout(width, dtype):
    rng = random.Random(f"{width} {dtype} {torch.initial_seed()}")
    # Whole and partial tiles and panels, outer and dot products, and several blocks of each side.
    sizes = [(1, 1, 1, 1), (1, 9, 2, 16), (2, 13, 300, 23), (1, 2, 40, 19), (1, 700, 520, 3)]
    sizes += [(1, 12, 64, 64), (3, 71, 140, 130), (1, 64, 256, 1), (1, 1, 17, 256)]
    sizes += [(1, *(rng.randint(1, 80) for _ in range(3))) for _ in range(6)]
    pairs = []
    for count, rows, inner, columns in sizes:
        a, b = (torch.randn(count, inner, n, dtype=dtype) for n in (rows, columns))
        pairs += [(a.mT, b), (a.mT.contiguous(), b.mT.contiguous().mT)]
        pairs += [(awkward(rng, a.mT.shape, dtype), awkward(rng, b.shape, dtype))]
    pairs[7][0][1, 5, 7], pairs[7][1][0, 3, 22] = torch.nan, torch.inf
    found, _ = both(lambda: {i: a.bmm(b) for i, (a, b) in enumerate(pairs)}, width)
    for i, (a, b) in enumerate(pairs):
        exact, size = a.double() @ b.double(), (a.abs() @ b.abs()).nan_to_num(0, 0).max().item()
        close = {"atol": 4 * torch.finfo(dtype).eps * size, "rtol": 0, "equal_nan": True}
        torch.testing.assert_close(found[i].double(), exact, **close)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh"])
def test_elementary_functions_are_within_2_units_in_the_last_place(name):
    every = torch.randint(-(2**31), 2**31, (400_000,)).int().view(torch.float32)
    x = torch.cat([ODD, every, torch.linspace(-12, 12, 400_001), torch.linspace(-105, 90, 100_001)])
    found, exact = both(lambda: {0: getattr(x, name)()})[0][0], getattr(x.double(), name)()
    rounded = exact.float()
    ordinary, size = rounded.isfinite(), rounded.abs()
    unit = size.nextafter(torch.tensor(torch.inf)).double() - size
    assert ((found - exact).abs() / unit)[ordinary].max() <= 2
    torch.testing.assert_close(found[~ordinary], rounded[~ordinary], equal_nan=True)
    assert torch.equal(found[:2].signbit(), rounded[:2].signbit())


def test_long_sums_and_constant_spreads_keep_their_precision():
    x = torch.full((3_000_000,), 0.1)
    found, _ = both(lambda: {"sum": x.sum(), "std": x[:1000].std()})
    assert (found["sum"].item(), found["std"].item()) == (pytest.approx(3e5, rel=1e-7), 0)


def test_what_has_no_lowering_runs_in_torch_between_compiled_regions():
    convolution, x = torch.nn.Conv1d(2, 3, 2, dilation=2), torch.randn(4, 2, 8)
    total, whole = torch.zeros(4, 3, 6), torch.arange(1, 5)

    def function():
        y = convolution(x * 2).relu()
        (slope,) = torch.autograd.grad(y.sum(), convolution.weight)
        torch.atan2(y.detach(), total + 1, out=total)
        return {"slope": slope + 1, "half": x.half().float(), "rest": 7 % whole + x[:0].sum()}

    left = "convolution.default convolution_backward.default atan2.out _to_copy.default sum.default"
    left += " remainder.Scalar_Tensor"
    assert_same(function, in_torch=[f"aten.{name}" for name in left.split()])

import random
import shutil

import pytest
import torch

from canter._capture import Capture, compiler, flat

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")


def matrices(count, rows, columns, layout):
    if layout == 1:
        return torch.randn(count, columns, rows).mT
    wide = torch.randn(count, rows, 2 * columns)
    return wide[..., ::2] if layout == 2 else wide[..., :columns]


@pytest.fixture(scope="module")
def arithmetic():
    """One flat library for several tests, since each takes seconds to compile."""
    # Whole and partial tiles, dot products, more than a panel, two threads, and BLAS.
    sizes = [(1, 9, 17, 16), (2, 13, 300, 23), (1, 2, 40, 19), (1, 21, 33, 3), (3, 71, 140, 130)]
    pairs = [
        (matrices(count, rows, inner, left), matrices(count, inner, columns, right))
        for count, rows, inner, columns in sizes
        for left, right in [(0, 1), (1, 0)]
    ]
    pairs += [(matrices(1, 7, 5, 2), matrices(1, 5, 40, 2))]
    pairs += [(matrices(count, 513, 3, 1), matrices(count, 3, 513, 0)) for count in (1, 2)]
    odd = torch.tensor([0, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([odd, torch.linspace(-12, 12, 400_001), torch.logspace(-37, 2, 10_000)])

    def step(index, total):
        products = {i: a[0] @ b[0] if len(a) == 1 else a @ b for i, (a, b) in enumerate(pairs)}
        total = total + torch.rand(3) + torch.randn(3) + torch.randint(2, 9, (3,)) + odd[index]
        return products | {"tanh": x.tanh(), "index": index, "total": total}

    arguments = [torch.zeros(3, dtype=torch.int64), torch.ones(3)]
    torch.set_num_threads(2)
    program = Capture("it").program(step, arguments, None)
    assert isinstance(program._run, flat.Flat)
    return program, arguments, step, pairs, x


def test_tanh_is_within_rounding_error(arithmetic):
    program, arguments, *_, x = arithmetic
    found, exact = program(arguments)["tanh"], x.double().tanh()
    size = exact.float().abs()
    assert ((found - exact).abs() <= 2 * (size.nextafter(size + 1) - size))[4:].all()
    torch.testing.assert_close(found[:4], x[:4].tanh(), equal_nan=True, atol=0, rtol=0)


def test_our_product_is_the_product_for_every_edge_and_layout(arithmetic):
    program, arguments, _, pairs, _ = arithmetic
    out = program(arguments)
    for i, (a, b) in enumerate(pairs):
        exact = (a.double() @ b.double()).float().squeeze(0)
        torch.testing.assert_close(out[i], exact, atol=2e-4, rtol=1e-5)


def test_a_tape_equals_eager_calls_that_feed_each_other(arithmetic):
    program, (index, total), step, *_ = arithmetic
    tape = program.tape([index, total], ["index", "total"], 4)
    torch.manual_seed(1)
    for _ in range(4):
        tape.step()
    with pytest.raises(IndexError, match="full"):
        tape.step()
    torch.manual_seed(1)
    for found in tape.outputs()["total"]:
        torch.testing.assert_close(found, total := step(index, total)["total"])
    torch.testing.assert_close(tape.following(), [index, total])
    assert program.tape([index, total], ["total", "index"], 4) is None


def test_an_index_out_of_range_raises_and_spoils_nothing(arithmetic):
    program, (index, total), *_ = arithmetic
    with pytest.raises(RuntimeError, match="index out of bounds"):
        program([index + 4, total])
    assert program([index, total])["total"].isfinite().all()


def test_a_tensor_that_is_given_other_memory_is_followed(arithmetic):
    program, arguments, _, pairs, _ = arithmetic
    before, b = program(arguments)[0], pairs[0][1]
    kept, b.data = b.data, (2 * b.mT).mT
    try:
        torch.testing.assert_close(program(arguments)[0], 2 * before)
    finally:
        b.data = kept


def test_a_graph_that_needs_torchs_own_operations_is_packaged():
    convolution, x = torch.nn.Conv1d(2, 3, 3), torch.randn(4, 2, 8)
    program = Capture("it").program(lambda x: {"out": convolution(x).relu()}, [x], None)
    assert not isinstance(program._run, flat.Flat)
    torch.testing.assert_close(program([x])["out"], convolution(x).relu())


def test_compiled_code_is_cached_and_holds_no_values(tmp_path, monkeypatch):
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))

    def run(start):
        total, generator = torch.full((3,), start), torch.Generator().manual_seed(1)
        left, right, result = torch.randn(64, 24), torch.randn(32, 24), torch.zeros(64, 32)
        norm = torch.nn.BatchNorm1d(1, momentum=0.5)

        def step(x):
            norm(x[:, None] + 4)
            result.copy_(left @ right.T)
            return {
                "out": total.add_(x.tanh()) * torch.tensor(start)
                + torch.rand(3, generator=generator)
            }

        x = torch.linspace(-2, 2, 6)[::2]
        out = Capture("it").program(step, [x], None)([x])["out"]
        torch.testing.assert_close(result, left @ right.T)
        assert norm.running_mean.item() == pytest.approx(0.5 * (x.mean().item() + 4))
        noise = torch.rand(3, generator=generator.manual_seed(1))
        torch.testing.assert_close(
            (total, out), (start + x.tanh(), (start + x.tanh()) * start + noise)
        )

    run(2.0)
    (library,) = tmp_path.glob("*.so")
    monkeypatch.setattr(compiler, "_build", lambda trace: pytest.fail("compiled again"))
    run(5.0)

    # A damaged file is replaced.
    elsewhere = shutil.copytree(tmp_path, tmp_path / "damaged")
    (elsewhere / library.name).write_bytes(library.read_bytes()[:5000])
    monkeypatch.setenv("CANTER_CACHE_DIR", str(elsewhere))
    monkeypatch.setattr(compiler, "_build", lambda trace: library)
    run(7.0)
    assert (elsewhere / library.name).read_bytes() == library.read_bytes()


def test_writing_one_of_two_views_is_not_captured(interpreted):
    whole = torch.zeros(4)
    part = whole[:2]
    with pytest.warns(UserWarning, match="shares its memory"):
        program = Capture("it").program(lambda: {"out": part.add_(1).sum() + whole}, [], None)
    assert program is None
    assert not whole.any()


def test_stored_tensors_that_come_to_share_memory_or_change_layout_are_noticed(interpreted):
    online, target, capture = torch.randn(3, 3), torch.zeros(3, 3), Capture("it")

    def step():
        return {"out": target.add_(online) + online}

    capture.program(step, [], None)
    online.data = online.data.T
    capture.program(step, [], None)
    assert len(interpreted) == 2
    target.data = online.data.T
    with pytest.warns(UserWarning, match="shares its memory"):
        assert capture.program(step, [], None) is None


def test_a_product_of_shapes_that_only_broadcast_is_not_captured(interpreted):
    a, b = torch.ones(3, 1), torch.ones(3, 2)
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert Capture("it").program(lambda: {"out": a.mm(b)}, [], None) is None


def test_a_step_that_was_captured_in_inference_mode_draws_outside_it(interpreted):
    with torch.inference_mode():
        program = Capture("it").program(lambda: {"out": torch.rand(3)}, [], None)
    torch.manual_seed(0)
    assert torch.equal(program([])["out"], torch.rand(3, generator=torch.manual_seed(0)))


def writes(rng, count):
    """Short programs that copy, shift and swap the buffers a, b and c."""
    views = "{}", "{}", "{}.T", "{}.roll(1, 0)", "{} * 1", "{} @ a", "{}[:1].expand(6, 6)"
    forms = "{}.copy_({})", "{}.add_({})", "{}[1:] = {}[:-1]", "{}[:, 1:] = {}[:, :-1]"

    def write():
        value = rng.choice(views).format(rng.choice("abct"))
        return rng.choice(forms).format(rng.choice("abc"), f"({value}).clone()")

    yield from ("a.copy_(b); b.copy_(t)", "b.copy_(a); a.add_(1)", "a[1:] = a[:-1].clone()")
    for _ in range(count):
        yield "; ".join(write() for _ in range(3))


def test_writes_into_stored_tensors_keep_their_order():
    programs = list(writes(random.Random(0), 12))
    compiled = [{name: torch.randn(6, 6) for name in "abc"} for _ in programs]
    eager = [{name: x.clone() for name, x in own.items()} for own in compiled]

    def step(buffers):
        for program, own in zip(programs, buffers, strict=True):
            exec(f"t = a.clone(); {program}", dict(own))
        return {"out": buffers[0]["c"]}

    Capture("it").program(lambda: step(compiled), [], None)([])
    step(eager)
    torch.testing.assert_close(compiled, eager, atol=1e-4, rtol=1e-4)

import random

import pytest
import torch

from canter._capture import Capture, Queue, Tape, require
from canter._capture.cpu import executable
from canter._errors import UsageError
from canter._llvm import machine

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
TABLE = torch.tensor([0.5, 1.0, 2.0, 4.0])


def noisy(index, total):
    total = total + torch.rand(3) + torch.randn(3) + torch.randint(2, 9, (3,)) + TABLE[index]
    return {"index": index, "total": total}


def uniform(index, total):
    return {"index": index, "total": total + torch.rand(3)}


def two_uniform(index, total):
    return {"index": index, "total": total + torch.rand(3) * torch.rand(5, 3).sum(0)}


def few_normal(index, total):
    return {"index": index, "total": total + torch.randn(3) * torch.randn(5, 3).sum(0)}


def many_normal(index, total):
    return {"index": index, "total": total + torch.randn(16, 3).sum(0)}


def ragged_normal(index, total):
    return {"index": index, "total": total + torch.randn(7, 3).sum(0)}


def with_torch(index, total):
    return {"index": index, "total": total.atan2(torch.rand(3))}


def start():
    return [torch.zeros(3, dtype=torch.int64), torch.ones(3)]


@pytest.mark.parametrize(
    "step", [noisy, uniform, two_uniform, few_normal, many_normal, ragged_normal, with_torch]
)
@pytest.mark.parametrize("singly", [0, 1, 4])
def test_a_tape_equals_eager_calls_that_feed_each_other(step, singly):
    index, total = start()
    program = Capture("it").program(step, start(), None)
    torch.manual_seed(1)
    tape = Tape.of(program, [index, total], ["index", "total"], 4)
    for _ in range(singly):
        tape.step()
    tape.finish()
    torch.manual_seed(1)
    for found in tape.outputs()["total"]:
        torch.testing.assert_close(found, total := step(index, total)["total"])
    torch.testing.assert_close(tape.following(), [index, total])
    assert (tape.taken, program.calls) == (4, 4)
    assert Tape.of(program, [index, total], ["total", "index"], 4) is None
    if program.executable:
        with pytest.raises(IndexError, match="full"):
            tape.step()


def test_a_queue_runs_its_programs_in_order_and_stops_at_the_first_refusal():
    total, x = torch.zeros(()), torch.tensor([1.0, 2.0, 3.0, -100.0, 5.0])
    add, times = (
        Capture("it").program(lambda x, f=f: {"now": f(x), "ok": total > 0}, [x[0]], None)
        for f in (total.add_, total.mul_)
    )
    queue = Queue()
    for i in range(5):
        queue.add(times if i % 2 else add, [x[i].data_ptr()])
    columns = queue.run("ok")
    assert (queue.passed, total.item()) == (3, -500)
    assert (columns[add]["now"][:2].tolist(), columns[times]["now"].tolist()) == ([1, 5], [2, -500])


def test_an_index_out_of_range_raises_and_spoils_nothing():
    index, total = start()
    program = Capture("it").program(noisy, [index, total], None)
    for bad in (4, -5, 2**40):
        with pytest.raises(RuntimeError, match="index out of bounds"):
            program([index + bad, total])
    assert program([index - 4, total])["total"].isfinite().all()


def test_a_requirement_holds_at_every_call():
    def step(x):
        require(x > 0, UsageError("x must be positive"))
        return {"out": x.log()}

    capture = Capture("it")
    for _ in range(3):  # it is the data that is refused, and not the step
        assert capture.program(step, [-torch.ones(3)], None) is None
    program = capture.program(step, [torch.ones(3)], None)
    with pytest.raises(UsageError, match="must be positive"):
        program([torch.tensor([1.0, -1.0, 1.0])])


@pytest.mark.parametrize(
    "draw",
    [
        lambda p: torch.multinomial(p, 1),
        lambda p: torch.multinomial(p, 2),
        lambda p: torch.distributions.Categorical(p).sample(),
        lambda p: torch.normal(p, p),
        lambda p: torch.normal(p, 0.3),
        lambda p: torch.normal(1.0, p),
        lambda p: torch.bernoulli(p),
        lambda p: torch.nn.functional.dropout(p.T),
        lambda p: p[:, torch.randperm(5)],
        lambda p: torch.randint_like(p, 7) + torch.randn_like(p.T).T,
    ],
)
def test_draws_are_those_of_eager_code(draw):
    def step(p):
        return {"first": torch.rand(2), "drawn": draw(p), "last": torch.rand(2)}

    p = torch.rand(7, 5)
    program = Capture("it").program(step, [p], None)
    torch.manual_seed(3)
    found = [program([p]), torch.get_rng_state()]
    torch.manual_seed(3)
    torch.testing.assert_close(found, [step(p), torch.get_rng_state()])


def test_a_tensor_that_is_given_other_memory_is_followed(compiled):
    weight, capture = torch.randn(5, 5), Capture("it")

    def step():
        return {"out": weight @ weight}

    before = capture.program(step, [], None)([])["out"]
    weight.data = 2 * weight
    torch.testing.assert_close(capture.program(step, [], None)([])["out"], 4 * before)
    assert len(compiled) == 1


def test_compiled_code_is_cached_and_holds_no_values(tmp_path, monkeypatch):
    def run(start):
        executable.RECENT.clear()
        total, generator = torch.full((3,), start), torch.Generator().manual_seed(1)
        left, right, result = torch.randn(64, 24), torch.randn(32, 24), torch.zeros(64, 32)
        norm = torch.nn.BatchNorm1d(1, momentum=0.5)

        def step(x):
            norm(x[:, None] + 4)
            result.copy_(left @ right.T)
            noise = torch.rand(3, generator=generator)
            return {"out": total.add_(x.tanh()) * torch.tensor(start) + noise}

        x = torch.linspace(-2, 2, 6)[::2]
        out = Capture("it").program(step, [x], None)([x])["out"]
        torch.testing.assert_close(result, left @ right.T)
        assert norm.running_mean.item() == pytest.approx(0.5 * (x.mean().item() + 4))
        noise = torch.rand(3, generator=generator.manual_seed(1))
        torch.testing.assert_close(
            (total, out), (start + x.tanh(), (start + x.tanh()) * start + noise)
        )

    run(1.0)  # the driver is compiled once in a process
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))
    run(2.0)
    (file,) = tmp_path.iterdir()
    code = file.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(machine, "compile_source", lambda *_: pytest.fail("compiled again"))
        run(5.0)

    for damaged in (code[:500], b"", code[:-9] + bytes(8) + b"\1"):
        file.write_bytes(damaged)
        run(7.0)
        assert file.read_bytes() == code

    monkeypatch.setenv("CANTER_CACHE_DIR", str(file))  # no folder can be made there
    run(8.0)


def test_only_equal_graphs_share_their_code_and_each_has_its_own_tensors():
    def program(weight, shift):
        return Capture("it").program(lambda: {"out": weight * 2 + shift}, [], None)

    programs = [program(torch.full((3,), w), s) for w, s in ((1.0, 1), (5.0, 1), (1.0, 1.5))]
    assert [own([])["out"][0] for own in programs] == [3, 11, 3.5]
    assert len(executable.RECENT) == 2


def test_writing_one_of_two_views_shows_in_the_other():
    whole = torch.zeros(4)
    part = whole[:2]
    program = Capture("it").program(lambda: {"out": part.add_(1).sum() + whole}, [], None)
    assert not whole.any()
    assert (program([])["out"].tolist(), whole.tolist()) == ([3, 3, 2, 2], [1, 1, 0, 0])


def test_an_argument_that_is_written_changes_for_the_caller():
    x = torch.ones(2, 3).T
    Capture("it").program(lambda x: {"out": x.mul_(2)}, [x], None)([x])
    assert (x == 2).all()


@pytest.mark.parametrize("case", ["through numpy", "two arguments", "an argument and a stored one"])
def test_writing_memory_that_the_trace_cannot_see_as_shared_is_not_captured(case):
    x = torch.zeros(4)
    twin = torch.from_numpy(x.numpy())
    step, arguments = {
        "through numpy": (lambda: {"out": x.add_(1) + twin}, []),
        "two arguments": (lambda a, b: {"out": a.add_(1) + b}, [x, x]),
        "an argument and a stored one": (lambda a: {"out": x.add_(1) + a}, [x]),
    }[case]
    with pytest.warns(UserWarning, match="shares its memory"):
        assert Capture("it").program(step, arguments, None) is None
    assert not x.any()


def test_stored_tensors_that_come_to_share_memory_or_change_layout_are_noticed(compiled):
    online, target, capture = torch.randn(3, 3), torch.zeros(3, 3), Capture("it")

    def step():
        return {"out": target.add_(online) + online}

    capture.program(step, [], None)
    online.data = online.data.T
    capture.program(step, [], None)
    assert len(compiled) == 2
    target.data = online.data
    expected = 4 * online
    torch.testing.assert_close(capture.program(step, [], None)([])["out"], expected)
    assert len(compiled) == 3


def test_a_product_of_shapes_that_only_broadcast_is_not_captured(compiled):
    a, b = torch.ones(3, 1), torch.ones(3, 2)
    capture = Capture("it")
    assert capture.program(lambda: {"out": a.mm(b)}, [], None) is None  # for eager code to raise
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert capture.program(lambda: {"out": a.mm(b)}, [], None) is None
    assert not compiled


def test_a_step_that_was_captured_in_inference_mode_draws_outside_it():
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

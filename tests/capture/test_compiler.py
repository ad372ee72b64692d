import shutil
from itertools import starmap

import pytest
import torch

from canter._capture import Capture, compiler
from canter._capture.product import product
from canter._capture.rewrites import tanh
from canter._capture.tracing import processor


def test_tanh_is_within_rounding_error():
    x = torch.cat([torch.linspace(-12, 12, 400_001), torch.logspace(-37, 2, 10_000)])
    exact = x.double().tanh()
    size = exact.float().abs()
    assert ((tanh(x) - exact).abs() <= 2 * (size.nextafter(size + 1) - size)).all()
    odd = torch.tensor([0, torch.inf, -torch.inf, torch.nan])
    torch.testing.assert_close(tanh(odd), odd.tanh(), equal_nan=True)


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.skipif("avx512f" not in processor(), reason="the product is used only with AVX-512")
def test_our_product_is_the_product_for_every_edge_and_layout():
    def matrix(count, rows, columns, layout):
        if layout == 1:
            return torch.randn(count, columns, rows).mT
        wide = torch.randn(count, rows, 2 * columns)
        return [
            wide[..., :columns],
            None,
            wide[..., ::2],
            wide[:1, :, :1].expand(count, -1, columns),
        ][layout]

    sizes = [(1, 1, 1, 1), (1, 9, 17, 16), (2, 13, 300, 23), (1, 19, 32, 40), (3, 70, 80, 130)]
    pairs = [
        (matrix(count, rows, inner, (layout + 1) % 4), matrix(count, inner, columns, layout))
        for count, rows, inner, columns in sizes
        for layout in range(4)
    ]
    torch.set_num_threads(2)
    program = Capture("it").program(lambda: dict(enumerate(starmap(product, pairs))), [], None)
    for found, (a, b) in zip(program([]).values(), pairs, strict=True):
        torch.testing.assert_close(found, (a.double() @ b.double()).float(), atol=2e-4, rtol=1e-5)


@pytest.mark.filterwarnings("error:.*runs eagerly")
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

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    NonTensor,
    OneHot,
    Unbounded,
)
from canter.data._moments import RunningMoments
from canter.data.specs.discrete import MultiOneHot

INF = float("inf")
SPECS = [
    Bounded(-1, torch.tensor([0.0, 5.0])),
    Bounded(torch.tensor([0, -INF, -INF]), torch.tensor([INF, 1, INF])),
    Bounded(-2, 2, (2,), dtype=torch.int8),
    Bounded(-3e38, 3e38, (1,)),
    Unbounded((2, 3), dtype=torch.float64),
    Unbounded(dtype=torch.int64),
    Categorical(4),
    Categorical(2, (1,), dtype=torch.bool),
    Categorical(3, mask=torch.tensor([True, False, True])),
    OneHot(3),
    OneHot(3, mask=torch.tensor([False, True, True])),
    Binary(3),
    MultiCategorical([[2, 3], [4, 5]]),
    MultiOneHot([2, 3]),
    Composite(a=Categorical(3), b=Composite(c=Bounded(0, 1, (2, 4)), shape=(2,))),
]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: type(spec).__name__)
@settings(max_examples=10, derandomize=True, deadline=None)
@given(shape=st.lists(st.integers(1, 3), min_size=1, max_size=2))
def test_samples_fit_their_spec_in_any_batch_shape(spec, shape):
    batched = spec.expand(*shape, *spec.shape)
    for value in (spec.rand(shape), batched.rand()):
        assert value.shape == (*shape, *spec.shape)
        assert spec.is_in(value)
        assert batched.is_in(value)
        assert (spec.project(value) == value).all()
    assert batched.zero().shape == batched.shape
    assert batched[(0,) * len(shape)] == spec == spec.clone()
    assert spec.unsqueeze(0)[0] == spec


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        (Bounded(-1, 2, (), dtype=torch.int64), [-1, 0, 1, 2]),
        (Categorical(4, mask=torch.tensor([True, False, False, True])), [0, 3]),
        (MultiCategorical([3]), [0, 1, 2]),
    ],
)
def test_whole_numbers_are_drawn_evenly(spec, values):
    found, counts = spec.rand((6000,)).unique(return_counts=True)
    assert found.tolist() == values
    assert counts.tolist() == pytest.approx([6000 / len(values)] * len(values), rel=0.08)


@pytest.mark.parametrize(
    ("spec", "value", "projected"),
    [
        (Bounded(0, 1, (2,)), [-1.0, 0.5], [0.0, 0.5]),
        (Categorical(3), 7, 2),
        (Categorical(3, mask=torch.tensor([False, True, False])), 2, 1),
        (OneHot(2, dtype=torch.int64), [1, 1], [1, 0]),
        (Binary(2, dtype=torch.int64), [2, 0], [1, 0]),
    ],
)
def test_values_outside_are_refused_and_projected(spec, value, projected):
    assert not spec.is_in(torch.tensor(value))
    assert spec.project(torch.tensor(value)).tolist() == projected


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.zeros(3), "shape"),
        (torch.zeros(2).double(), "dtype"),
        (torch.full((2,), torch.nan), "range"),
    ],
)
def test_assert_is_in_names_the_cause(value, cause):
    with pytest.raises(AssertionError, match=cause):
        Unbounded((2,)).assert_is_in(value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Bounded(1, 0, (1,)), "low must not be above"),
        (lambda: Bounded(0, 1), "needs a shape"),
        (lambda: Bounded(torch.zeros(3), 1, (2,)), "do not fit"),
        (lambda: Categorical(0), "at least 1"),
        (lambda: OneHot(3, (2,)), "must end in 3"),
        (lambda: OneHot(3)[0], "part of its values"),
        (lambda: Unbounded((2,)).expand(3), "cannot expand"),
        (lambda: Composite(a=Unbounded((2,)), shape=(3,)), "must start with the batch shape"),
    ],
)
def test_bad_specs_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_composite_is_a_nested_mapping():
    spec = Composite({("a", "b"): Unbounded(), "text": NonTensor(example_data="hi")})
    spec["a", "c"] = Categorical(2)
    assert spec.keys(True, True) == [("a", "b"), ("a", "c"), "text"]
    assert spec.expand(2).zero()["text"] == "hi"
    with pytest.raises(KeyError, match='nearest is "text"'):
        spec["test"]
    del spec["a", "b"], spec["a", "c"]
    assert list(spec) == ["text"]


def test_specs_move_between_devices():
    spec = SPECS[-1].to("meta")
    assert spec.zero()["b", "c"].is_meta
    assert spec["b", "c"].low.is_meta
    assert SPECS[-1]["b", "c"].low.is_cpu


@settings(max_examples=25, derandomize=True, deadline=None)
@given(sizes=st.lists(st.integers(1, 5), min_size=1, max_size=5), decay=st.sampled_from([1, 0.7]))
@pytest.mark.parametrize("with_torch", [False, True])
def test_running_moments_equal_weighted_ones(with_torch, sizes, decay):
    batches = [1e6 + torch.randn(size, 2, dtype=torch.float64) for size in sizes]
    moments = RunningMoments(2, decay)
    if with_torch:  # as in a graph, or on a GPU
        moments._with_kernel = moments._with_torch
    for batch in batches:
        values = torch.cat([torch.zeros(1, 2), batch, torch.tensor([[0, torch.nan]])])
        moments.update(values, torch.arange(len(values)) > 0)
        moments.update(values, torch.zeros(len(values), dtype=torch.bool))
    ages = torch.tensor([len(sizes) - 1.0 - i for i, n in enumerate(sizes) for _ in range(n)])
    weights = (decay ** ages.double())[:, None]
    mean = (weights * torch.cat(batches)).sum(0) / weights.sum()
    variance = (weights * (torch.cat(batches) - mean) ** 2).sum(0) / weights.sum()
    torch.testing.assert_close((moments.mean, moments.var), (mean, variance))


def test_running_moments_are_kept_in_buffers_of_any_layout():
    moments, values = RunningMoments((2, 3), 1), torch.randn(5, 2, 3, dtype=torch.float64)
    moments.mean = moments.mean.T.contiguous().T
    moments.update(values)
    torch.testing.assert_close(moments.mean, values.mean(0))

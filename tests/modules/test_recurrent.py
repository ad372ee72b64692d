import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn
from toys import assert_same, counting, seeded

from canter.collectors import Collector
from canter.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from canter.envs import Compose, InitTracker, SerialEnv, TransformedEnv
from canter.modules import Actor, GRUModule, LSTMModule, set_recurrent_mode
from canter.modules.recurrent import scan, state_specs

both = pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
CLOSE = {"atol": 1e-5, "rtol": 1e-5}


def layer(kind, inputs=1, **options):
    return kind(inputs, 4, num_layers=2, in_key="observation", out_key="memory", **options)


def collected(module, steps=12, compile_policy=False, transform=None):
    for weight in module.parameters():  # observations are in the hundreds
        weight.data *= 0.01 if weight.shape[1:] == (1,) else 1
    env = SerialEnv(2, [lambda: counting(3), lambda: counting(5, truncate=True)])
    env = TransformedEnv(env, Compose(module.make_tensordict_primer(), transform or Compose()))
    policy = TensorDictSequential(module, Actor(nn.Linear(4, 1), ["memory"]))
    options = {"frames_per_batch": 2 * steps, "compile_policy": compile_policy}
    with Collector(seeded(env), policy, **options) as collector:
        collector.next()
        return collector.next()


def test_slices_in_one_flat_batch_are_apart():
    x, starts = torch.tensor([[1.0, 2, 5, 6]]), torch.tensor([[True, False, True, False]])
    (h,) = scan(lambda x, s: (s[0] + x,), x, (torch.zeros(1, 4),), starts, None)
    assert h.tolist() == [[1, 3, 5, 11]]


def test_padding_leaves_the_final_state_alone():
    real = torch.tensor([[True, True, False, False], [True] * 4])
    zeros = torch.zeros(2, 4)
    (h,) = scan(lambda x, s: (0.5 * s[0] + x,), zeros + 1, (zeros,), zeros.bool(), real)
    assert h[:, -1].tolist() == [1.5, 1.875]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(1, 80), st.floats(0, 0.5), st.integers(0, 99))
def test_the_scan_equals_a_plain_loop(rows, steps, chance, seed):
    torch.manual_seed(seed)
    x, stored = torch.randn(2, rows, steps)
    starts, real = torch.rand(rows, steps) < chance, torch.rand(rows, steps) < 0.9
    (found,) = scan(lambda x, s: (0.5 * s[0] + x,), x, (stored,), starts, real)
    for row in range(rows):
        h = stored[row, 0]
        for t in range(steps):
            h = stored[row, t] if starts[row, t] else h
            h = 0.5 * h + x[row, t] if real[row, t] else h
            assert found[row, t] == h


@both
@pytest.mark.parametrize("bias", [True, False])
def test_it_equals_torchs_layer_in_value_and_gradient(kind, bias):
    module, x = layer(kind, 3, bias=bias), torch.randn(2, 6, 3)
    (rnn,) = module.children()
    with set_recurrent_mode():
        out = module(TensorDict(observation=x, batch_size=[2, 6]))
    expected, last = rnn(x)
    torch.testing.assert_close(out["memory"], expected)
    last = last if kind is LSTMModule else (last,)
    for key, state in zip(module.out_keys[1:], last, strict=True):
        torch.testing.assert_close(out[key][:, -1], state.transpose(0, 1))
    ours, theirs = (
        torch.autograd.grad(y.square().sum(), list(rnn.parameters()))
        for y in (out["memory"], expected)
    )
    torch.testing.assert_close(ours, theirs)


@both
@pytest.mark.parametrize("flat", [False, True])
def test_a_sequence_pass_equals_the_collectors_single_steps(kind, flat):
    module = layer(kind)
    batch = collected(module, 22)
    for key in state_specs(module):
        first = batch["observation"][..., 0] % 100 == 0
        assert (batch[key].flatten(2).abs().sum(-1) == 0).equal(first)
    batch = batch.reshape(-1) if flat else batch
    with set_recurrent_mode():
        assert_same(module(batch.exclude(*module.out_keys)), batch, **CLOSE)


@both
@pytest.mark.parametrize("layout", ["flat", "batch_time"])
def test_sampled_slices_go_on_from_their_stored_state_now_and_at_the_next_step(kind, layout):
    module = layer(kind)
    sampler = SliceSampler(slice_len=2, output_layout=layout)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99, ndim=2), sampler=sampler)
    buffer.extend(collected(module, transform=InitTracker()))
    batch = buffer.sample(40)
    now, following = (x.select(*module.in_keys, strict=False) for x in (batch, batch["next"]))
    expected = module(following.copy())["memory"]
    with set_recurrent_mode():
        torch.testing.assert_close(module(now)["memory"], batch["memory"], **CLOSE)
        torch.testing.assert_close(module(following)["memory"], expected, **CLOSE)


@both
def test_no_gradient_crosses_a_start_or_comes_from_padding(kind):
    x = torch.tensor([1, 2, 5, 6, torch.nan])[:, None].requires_grad_()
    batch = TensorDict(
        observation=x, is_init=x == 5, collector={"mask": ~x.isnan()}, batch_size=[5]
    )
    batch["next", "done"] = x >= 5  # as n-step returns have it
    module = layer(kind, default_recurrent_mode=True)
    module(batch)["memory"][3:].sum().backward()
    assert (x.grad != 0).flatten().tolist() == [False, False, True, True, False]
    assert all(weight.grad.isfinite().all() for weight in module.parameters())


def test_a_padded_rollout_ends_in_each_envs_final_state():
    module = layer(GRUModule)
    policy = TensorDictSequential(module, Actor(nn.Linear(4, 1), ["memory"]))
    env = SerialEnv(2, [lambda: counting(2), lambda: counting(4)])
    steps = env.rollout(9, policy, break_when_all_done=True)
    with set_recurrent_mode():
        found = module(steps.copy())["next", "recurrent_state"]
    torch.testing.assert_close(found[:, -1], steps["next", "recurrent_state"][[0, 1], [1, 3]])


def test_a_step_that_is_marked_as_first_forgets():
    module, x = layer(GRUModule), torch.ones(2, 1)
    batch = TensorDict(
        observation=x,
        recurrent_state=torch.ones(2, 2, 4),
        is_init=[[True], [False]],
        batch_size=[2],
    )
    fresh = module(TensorDict(observation=x, batch_size=[2]))["memory"]
    out = module(batch)
    assert (out["memory"] == fresh).all(-1).tolist() == [True, False]


def test_a_captured_policy_carries_its_state(compiled):
    batches = []
    for compile_policy in (False, True):
        torch.manual_seed(0)
        batches.append(collected(layer(LSTMModule), compile_policy=compile_policy))
    assert_same(*batches, **CLOSE)
    assert len(compiled) == 1


def test_it_compiles_in_both_modes():
    module = layer(GRUModule)
    compiled = torch.compile(lambda td: module(td)["memory"], fullgraph=True, backend="eager")
    batch = TensorDict(observation=torch.randn(3, 1), batch_size=[3])
    for mode in (False, True):
        with set_recurrent_mode(mode):
            torch.testing.assert_close(compiled(batch.copy()), module(batch.copy())["memory"])


def test_a_copy_has_weights_of_its_own():
    module, batch = layer(LSTMModule), TensorDict(observation=torch.ones(1))
    twin = copy.deepcopy(module).double().float()
    for weight in twin.parameters():
        weight.data.zero_()
    assert not twin(batch.copy())["memory"].any()
    assert module(batch)["memory"].all()


def test_mistakes_are_named():
    module = layer(GRUModule, default_recurrent_mode=True)
    with pytest.raises(KeyError, match="add an InitTracker"):
        module(collected(layer(GRUModule)).select(*module.in_keys, strict=False))
    with pytest.raises(ValueError, match="last dimension is time"):
        module(TensorDict(observation=torch.ones(1)))
    with pytest.raises(ValueError, match=r'"recurrent_state" has shape \[4\], not \[2, 4\]'):
        module(TensorDict(observation=torch.ones(1), recurrent_state=torch.ones(4)))
    with pytest.raises(ValueError, match="bidirectional"):
        GRUModule(gru=nn.GRU(1, 1, bidirectional=True), in_key="x", out_key="y")
    with pytest.raises(TypeError, match="either input_size and hidden_size"):
        LSTMModule(3, in_key="x", out_key="y")

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from data.replay_buffers.steps import SAMPLERS, STORAGES, assert_same, episodes, make
from tensordict import NonTensorStack, TensorDict, lazy_stack

import canter.data as cd
from canter._errors import UsageError


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("storage", STORAGES)
def test_every_storage_works_with_every_sampler(storage, sampler, compact):
    data = episodes(5, 7, 3, 6)
    buffer = make(16, storage, sampler, compact=compact)
    buffer.extend(data[:9])
    buffer.add(data[9])
    assert buffer.extend(data[10:]).tolist() == [10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4]
    assert (len(buffer), buffer.write_count) == (16, 21)
    stored = torch.cat([data[16:], data[5:16]])
    assert_same(buffer[:].exclude("index"), stored)
    sample = buffer.sample(8)
    keys = "code", "observation", ("next", "observation"), ("next", "terminated")
    assert_same(sample.select(*keys), stored[sample["index"]].select(*keys))
    buffer.extend(sample)  # the keys that the sampler added are ignored
    assert set(buffer[0].keys()) == {*data.keys(), "index"}


@pytest.mark.parametrize("storage", STORAGES)
def test_nested_groups_non_tensor_entries_and_every_dtype(storage):
    data = TensorDict(
        {
            "agents": TensorDict(x=torch.randn(4, 3, 30), batch_size=[4, 3]),
            "text": NonTensorStack("a", "b", "c", "d"),
            "nested": {"half": torch.randn(4, 40).bfloat16(), "none": torch.zeros(4, 0)},
            "complex": torch.randn(4, dtype=torch.complex64).conj(),
            "strided": torch.randn(2, 4).T.requires_grad_(),
        },
        [4],
    )
    buffer = make(8, storage)
    buffer.extend(data[:3])
    buffer.add(data[3])
    assert_same(buffer[:].exclude("index"), data.detach())
    sample = buffer.sample(9)
    assert sample["agents"].batch_size == (9, 3)
    assert sample["text"] == ["abcd"[i] for i in sample["index"]]
    assert buffer[2]["text"] == "c"


@pytest.mark.parametrize("storage", STORAGES)
def test_tensors_dicts_and_tuples(storage):
    x, y = torch.randn(5, 20), torch.arange(5)
    plain, nested = (cd.ReplayBuffer(storage=STORAGES[storage](8)) for _ in range(2))
    plain.extend(x[:2])
    plain.extend([x[2], x[3]])
    assert plain.add(x[4]) == 4
    assert_same(plain[:], x)
    nested.extend({"pair": (x, y), "td": TensorDict(y=y, batch_size=[5])})
    sample, info = nested.sample(7, return_info=True)
    assert type(sample["pair"]) is tuple
    assert_same(sample["pair"][0], x[info["index"]])
    assert_same(sample["td"]["y"], info["index"])


def test_a_list_storage_holds_any_object():
    buffer = cd.ReplayBuffer(storage=cd.ListStorage())
    rows = ["text", None, [1, 2], torch.ones(2), object()]
    buffer.extend(rows)
    assert [buffer[i] for i in (0, 1, 2, 4)] == [rows[i] for i in (0, 1, 2, 4)]
    buffer[2].append(3)
    assert buffer[[2]] == [[1, 2]]
    assert len(buffer.sample(7)) == 7


def test_tensordicts_as_objects_come_back_as_they_were(tmp_path):
    agents = TensorDict(x=torch.randn(4, 2, 3).bfloat16(), batch_size=[4, 2, 3])
    data = TensorDict(agents=agents, empty={}, none=torch.ones(4, 2, 0), batch_size=[4, 2])
    saved, buffer = cd.ReplayBuffer(), cd.ReplayBuffer()
    saved.extend(data.refine_names(None, "time"))
    saved.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert_same(buffer[:], data)
    assert_same(buffer[2], data[2])
    assert buffer.sample(3).names == [None, "time"]


def test_ragged_tensordicts_are_stacked_lazily():
    buffer = cd.ReplayBuffer()
    buffer.extend([TensorDict(x=torch.ones(n)) for n in (1, 2)])
    assert [len(row["x"]) for row in buffer[:]] == [1, 2]


@pytest.mark.parametrize(("storage", "given"), [("list", list), ("tensor", torch.Tensor)])
def test_collate_fn_gets_rows_from_a_list_and_a_batch_from_arrays(storage, given):
    buffer = cd.ReplayBuffer(storage=STORAGES[storage](4), collate_fn=lambda b: (type(b), len(b)))
    buffer.extend(torch.arange(4))
    assert buffer.sample(3) == (given, 3)


@pytest.mark.parametrize("kind", [cd.ReplayBuffer, cd.TensorDictReplayBuffer])
@pytest.mark.parametrize("storage", STORAGES)
def test_nothing_that_goes_in_or_comes_out_is_an_alias(storage, kind):
    data, buffer = episodes(4), kind(storage=STORAGES[storage](4))
    buffer.extend(data)
    assert_same(data, episodes(4))
    held = buffer[:]
    for view in data, buffer[0], buffer[:2], buffer.sample(8):
        view["observation"].fill_(-1)
    assert_same(buffer[:].exclude("index"), episodes(4))
    buffer.extend(episodes(4, first=1))
    assert_same(held.exclude("index"), episodes(4))


def test_indexing():
    buffer = make(10)
    buffer.extend(episodes(5))
    assert buffer[-1]["code"] == 4
    assert buffer[::2]["code"].tolist() == buffer[[0, 2, -1]]["code"].tolist() == [0, 2, 4]
    assert buffer[torch.tensor([[1], [3]])].shape == (2, 1)
    assert buffer[np.arange(5) > 2]["index"].tolist() == [3, 4]
    assert buffer["next", "reward"].tolist() == [[1], [2], [3], [4], [5]]
    assert buffer["next"].shape == (5,)
    assert buffer.storage[1]["code"] == 1
    assert len(buffer.storage) == 5
    assert len(buffer[5:]) == 0
    for index in 5, -6, [0, 9], (0, 0):
        with pytest.raises(IndexError):
            buffer[index]
    with pytest.raises(TypeError, match="integers"):
        buffer[torch.tensor([1.5])]


@pytest.mark.parametrize("storage", STORAGES)
def test_rows_can_be_replaced(storage):
    buffer = cd.ReplayBuffer(storage=STORAGES[storage](8))
    buffer.extend(torch.arange(4))
    buffer[1] = torch.tensor(10)
    buffer[2:] = torch.tensor([20, 30])
    with pytest.raises(UsageError):
        buffer[:2] = torch.tensor([1, 2, 3])
    assert buffer[:].tolist() == [0, 10, 20, 30]


def test_rows_cannot_be_replaced_under_an_episode_index():
    buffer = make(8, sampler="slices")
    buffer.extend(episodes(4))
    with pytest.raises(UsageError, match="tracks episodes"):
        buffer[0] = episodes(1)[0]


def test_envs_by_time():
    data = lazy_stack([episodes(7), episodes(3, 4, first=5)])
    buffer = make(9, ndim=2)  # rounded up to 5 steps of 2 envs
    assert buffer.extend(data[:, :3]).tolist() == [[0, 2, 4], [1, 3, 5]]
    assert buffer.add(data[:, 3]).tolist() == [6, 7]
    assert_same(buffer[:].exclude("index"), data[:, :4].contiguous())
    buffer.extend(data[:, 4:])
    assert (len(buffer), buffer.write_count) == (10, 14)
    assert buffer[0]["code"].tolist() == [5, 6, 2, 3, 4]
    assert buffer[:, 2]["code"].tolist() == [2, 502]
    assert buffer[[0, 1], [1, 3]]["code"].tolist() == [6, 600]
    sample = buffer.sample(20)
    assert_same(sample, buffer[sample["index"] % 2, sample["index"] // 2])
    with pytest.raises(UsageError, match="holds 2 envs"):
        buffer.extend(data[:1])


def test_whole_trajectories_as_rows():
    data = episodes(3, 3).reshape(2, 3).refine_names(None, "time")
    buffer = make(4, sampler=cd.PrioritizedSampler(4, 1, 1, eps=0, reduction="mean"))
    buffer.extend(data)
    sample = buffer.sample(50)
    assert (sample.shape, sample.names) == ((50, 3), [None, "time"])
    sample["td_error"] = torch.tensor([[0.0, 1, 2], [4, 4, 4]])[sample["index"][:, 0]]
    buffer.update_tensordict_priority(sample)
    sample = buffer.sample(50)
    assert_same(sample["priority_weight"], torch.tensor([1, 0.25])[sample["index"]])


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda td: td.exclude(("next", "reward")), r'lacks \("next", "reward"\)'),
        (lambda td: td.set("more", td["code"]), 'extra key "more"'),
        (lambda td: td.set("observation", torch.zeros(3, 1)), '"observation" has the wrong shape'),
        (lambda td: td.set("code", td["code"].int()), '"code" has the wrong dtype: int32'),
        (lambda td: td.set("code", "text"), '"code" has the wrong dtype: non-tensor'),
        (lambda td: td[0], "begins with"),
        (lambda td: lazy_stack([td[0], td[1].set("more", 1)]), 'stacked rows have "more"'),
        (lambda td: [td[0], td[1].exclude("code")], 'lacks "code"'),
    ],
)
def test_a_bad_write_is_refused_whole(storage, spoil, message):
    buffer = make(4, storage, "prioritized slices")
    buffer.extend(episodes(4))
    before = buffer.state_dict()
    with pytest.raises(UsageError, match=message):
        buffer.extend(spoil(episodes(3, first=1)))
    assert_same(buffer.state_dict(), before)


def test_a_refused_first_write_does_not_fix_the_layout():
    buffer = make(4, compact=True, frame_stacks={"observation": 2})
    with pytest.raises(UsageError, match="not a stack of 2 frames"):
        buffer.extend(episodes(3).set("more", torch.zeros(3)))
    buffer.extend(TensorDict({"observation": [[0, 1]], ("next", "observation"): [[1, 2]]}, [1]))
    assert len(buffer) == 1


def test_sampling_needs_rows_and_a_batch_size():
    buffer = make(4)
    with pytest.raises(RuntimeError, match="empty"):
        buffer.sample(1)
    buffer.extend(episodes(2))
    with pytest.raises(RuntimeError, match="batch_size"):
        buffer.sample()
    with pytest.raises(UsageError, match="positive"):
        buffer.sample(0)
    buffer.empty(empty_write_count=False)
    assert (len(buffer), buffer.write_count) == (0, 2)
    with pytest.raises(RuntimeError, match="empty"):
        buffer.sample(1)
    assert buffer.extend([]).tolist() == buffer.extend(episodes(2)[:0]).tolist() == []
    assert buffer.extend(episodes(1)).tolist() == [0]
    buffer.empty()
    assert buffer.write_count == 0


@pytest.mark.parametrize(
    ("storage", "sampler", "error", "message"),
    [
        ("tensor", "uniform", UsageError, r"cannot fit: it needs [\d,.]+ GB"),
        ("list", "prioritized", UsageError, "cannot fit"),
        ("compressed", "slices", UsageError, "cannot fit"),
        ("memmap", "uniform", OSError, "No space left on device"),
    ],
)
def test_a_capacity_that_cannot_fit_is_refused(storage, sampler, error, message):
    buffer = make(10**15, storage, sampler)
    with pytest.raises(error, match=message):
        buffer.extend(episodes(2))
    assert len(buffer) == 0


@pytest.mark.parametrize(
    ("construct", "error", "message"),
    [
        (lambda: cd.LazyTensorStorage(0), UsageError, "max_size"),
        (lambda: cd.LazyTensorStorage(2.5), UsageError, "max_size"),
        (lambda: cd.LazyTensorStorage(1e30), UsageError, "cannot fit"),
        (lambda: cd.LazyTensorStorage(4, ndim=3), UsageError, "ndim"),
        (lambda: cd.CompressedListStorage(4, compression_fn=id), UsageError, "both"),
        (lambda: cd.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, typo=1), TypeError, "typo"),
        (lambda: cd.ReplayBuffer(storage=[]), TypeError, "storage"),
        (lambda: cd.ReplayBuffer(prefetch=2), UsageError, "batch_size"),
        (lambda: cd.ReplayBuffer(frame_stacks={"pixels": 4}), UsageError, "compact=True"),
        (lambda: cd.ReplayBuffer(transform=cd.MultiStep(0.9, 3)), UsageError, "multi_step="),
        (lambda: cd.ReplayBuffer(storage=make(4).storage), UsageError, "one buffer"),
        (lambda: make(8, sampler=cd.PrioritizedSampler(4, 1, 1)), UsageError, "max_capacity"),
        (lambda: make(None, "list", "slices"), UsageError, "need a max_size"),
        (lambda: make(4).extend(torch.ones(2)), TypeError, "holds TensorDicts"),
        (lambda: cd.ReplayBuffer().extend("text"), TypeError, "not a batch"),
        (lambda: cd.ReplayBuffer(storage=cd.LazyTensorStorage(4)).add("a"), TypeError, "ListSto"),
        (lambda: make(4).add(TensorDict(x=torch.eye(2).to_sparse())), TypeError, "dense"),
        (lambda: cd.PrioritizedSampler(4, -1, 1), UsageError, "alpha"),
        (lambda: cd.SliceSampler(), TypeError, "num_slices or slice_len"),
    ],
)
def test_bad_arguments(construct, error, message):
    with pytest.raises(error, match=message):
        construct()


def test_transforms_apply_in_order_on_the_way_out_only():
    buffer = cd.ReplayBuffer(storage=cd.LazyTensorStorage(4), transform=lambda x: x.mul_(2))
    buffer.append_transform(lambda x: x + 1).insert_transform(0, lambda x: x.add_(10))
    buffer.add(torch.tensor(1))
    assert buffer.sample(2).tolist() == [23, 23]
    assert (buffer[0], buffer.storage[0]) == (23, 1)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_seed_decides_the_samples(sampler):
    def draws(seed):
        buffer = make(50, sampler=sampler, seed=seed)
        buffer.extend(episodes(20, 30))
        return buffer.sample(20)["index"].tolist()

    assert draws(1) == draws(1) != draws(2)


def test_the_default_generator_is_seeded_from_torchs():
    def draws(seed):
        torch.manual_seed(seed)
        buffer = cd.ReplayBuffer()
        buffer.extend(range(100))
        return buffer.sample(20)

    assert draws(1) == draws(1) != draws(2)


def test_custom_compression():
    storage = cd.CompressedListStorage(
        4,
        compression_fn=lambda tensor: tensor.half(),
        decompression_fn=lambda half, metadata: half.to(metadata["dtype"]),
    )
    buffer = cd.ReplayBuffer(storage=storage)
    buffer.extend(torch.arange(12.0).view(3, 4))
    assert_same(buffer[:], torch.arange(12.0).view(3, 4))
    assert storage.bytes() == 12 * 2


def test_a_memmap_storage_leaves_no_file(tmp_path):
    buffer = cd.ReplayBuffer(storage=cd.LazyMemmapStorage(1e3, scratch_dir=tmp_path / "new"))
    buffer.extend(torch.ones(3, 5))
    assert list((tmp_path / "new").iterdir()) == []


@pytest.mark.parametrize("storage", STORAGES)
def test_a_deep_copy_is_independent(storage):
    buffer = make(8, storage, "prioritized slices", compact=True, batch_size=4)
    buffer.extend(episodes(5))
    twin = copy.deepcopy(buffer)
    assert_same(twin.sample(), buffer.sample())
    twin.extend(episodes(8, first=1))
    assert_same(buffer[:].exclude("index"), episodes(5))


def test_memory_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        buffer = make(8, sampler="prioritized slices", compact=True)
        buffer.extend(episodes(5))
        table = weakref.ref(buffer._table)
        del buffer
        assert table() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("storage", STORAGES)
def test_samples_are_on_the_storages_device(storage):
    buffer = cd.TensorDictReplayBuffer(
        storage=STORAGES[storage](8, device="meta"),
        sampler=SAMPLERS["prioritized slices"](8),
        multi_step=cd.MultiStep(0.9, 2),
        compact=True,
    )
    buffer.extend(episodes(3, 7))
    for batch in buffer.sample(4), buffer[:4]:
        assert {value.device.type for value in batch.values(True, True)} == {"meta"}
        assert batch["observation"].shape == (4, 20)


@pytest.mark.parametrize("sampler", ["uniform", "prioritized", "slices"])
def test_extend_and_sample_inside_torch_compile(sampler):
    def run(wrap):
        buffer = make(16, sampler=sampler, batch_size=4)

        @wrap
        def step(data):
            buffer.extend(data.set("observation", data["observation"] * 2))
            return buffer.sample()["observation"].sum(-1) + len(buffer)

        return torch.stack([step(episodes(5, first=i)) for i in range(6)])

    torch.compiler.reset()
    assert_same(run(torch.compile(backend="aot_eager")), run(lambda function: function))

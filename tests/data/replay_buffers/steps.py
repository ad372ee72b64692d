"""Data and buffers for the replay tests."""

import torch
from tensordict import TensorDict

import canter.data as cd

STORAGES = {
    "tensor": cd.LazyTensorStorage,
    "memmap": cd.LazyMemmapStorage,
    "list": cd.ListStorage,
    "compressed": cd.CompressedListStorage,
}
SAMPLERS = {
    "uniform": lambda size: cd.RandomSampler(),
    "epochs": lambda size: cd.SamplerWithoutReplacement(),
    "prioritized": lambda size: cd.PrioritizedSampler(size, 0.7, 0.5),
    "slices": lambda size: cd.SliceSampler(slice_len=2),
    "prioritized slices": lambda size: cd.PrioritizedSliceSampler(size, 0.7, 0.5, slice_len=2),
}


def make(size, storage="tensor", sampler="uniform", *, ndim=1, seed=0, **options):
    return cd.TensorDictReplayBuffer(
        storage=STORAGES[storage](size, **({"ndim": 2} if ndim == 2 else {})),
        sampler=SAMPLERS[sampler](size) if isinstance(sampler, str) else sampler,
        generator=torch.Generator().manual_seed(seed),
        **options,
    )


def episodes(*lengths, first=0, end="terminated", ids=True, width=20):
    """Consecutive episodes. `code` and every element of `observation` are 100 * episode + t."""
    episode = torch.cat([torch.full((n,), first + e) for e, n in enumerate(lengths)])
    code = 100 * episode + torch.cat([torch.arange(n) for n in lengths])
    done = torch.cat([torch.arange(n) == n - 1 for n in lengths])[:, None] & (end is not None)
    observation = code[:, None].float().repeat(1, width)
    steps = {
        "code": code,
        "observation": observation,
        "next": {
            "observation": observation + 1,
            "reward": (code[:, None] % 100 + 1).float(),
            "done": done,
            "terminated": done & (end == "terminated"),
            "truncated": done & (end == "truncated"),
        },
    }
    if ids:
        steps["collector"] = {"traj_ids": episode}
    return TensorDict(steps, [len(code)])


def assert_same(actual, expected):
    """Equal keys, shapes, dtypes and values, in TensorDicts or nested dicts."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, TensorDict | dict):
        assert set(actual.keys()) == set(expected.keys())
        assert getattr(actual, "shape", None) == getattr(expected, "shape", None)
        for key in expected.keys():  # noqa: SIM118
            assert_same(actual[key], expected[key])
    else:
        assert actual == expected


def slices(sample, length):
    return [tuple(codes) for codes in sample["code"].reshape(-1, length).tolist()]


def assert_whole(rows, sampler=None):
    """No row of `episodes` is torn, and any slices of two are consecutive steps."""
    code = rows["code"][:, None]
    assert (rows["observation"] == code).all()
    assert (rows["next", "observation"] == code + 1).all()
    assert (rows["next", "reward"] == code % 100 + 1).all()
    assert (rows["collector", "traj_ids"] == rows["code"] // 100).all()
    if hasattr(sampler, "slice_len"):
        assert (code[1::2] == code[::2] + 1).all()

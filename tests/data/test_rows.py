"""Rows of other kinds than a TensorDict, and transforms of stored steps."""

from collections import namedtuple

import h5py
import pytest
import torch
from tensordict import TensorDict, tensorclass

from canter._errors import UsageError
from canter.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    D4RLExperienceReplay,
    LazyTensorStorage,
    OneHot,
    ReplayBuffer,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictReplayBuffer,
    TensorStorage,
)
from canter.envs import (
    BurnInTransform,
    CatFrames,
    GymEnv,
    RandomCropTensorDict,
    Reward2GoTransform,
    StepCounter,
)
from canter.modules import GRUModule, set_recurrent_mode

Pair = namedtuple("Pair", "left right")


@tensorclass
class Labelled:
    image: torch.Tensor
    label: torch.Tensor


def test_rows_come_back_in_their_own_class_also_from_a_save(tmp_path):
    count = torch.arange(4)
    for index, rows in enumerate(
        (Labelled(count * 2, count, batch_size=[4]), {7: Pair(count * 2, count)})
    ):
        ReplayBuffer(storage=TensorStorage(rows)).save(tmp_path / str(index))
        buffer = ReplayBuffer(storage=LazyTensorStorage(4))
        buffer.load(tmp_path / str(index))
        sample = buffer.sample(9)
        assert type(sample[7] if index else sample) is (Pair if index else Labelled)
        double, single = sample[7] if index else (sample.image, sample.label)
        assert double.equal(2 * single)


def test_an_epoch_has_one_slice_of_each_episode_that_is_long_enough():
    episodes = torch.arange(8).repeat_interleave(torch.tensor([5, 2, 3, 9, 1, 4, 3, 6]))
    sampler = SliceSamplerWithoutReplacement(slice_len=3, traj_key="episode")
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(30), sampler=sampler, batch_size=6)
    buffer.extend(TensorDict(episode=episodes, batch_size=[33]))  # the first is mostly overwritten
    orders = [
        tuple(torch.cat([x["episode"] for x in buffer]).view(-1, 3).T.tolist()) for _ in range(4)
    ]
    assert all(a == b == c and sorted(a) == [2, 3, 5, 6, 7] for a, b, c in orders)
    assert len({tuple(order[0]) for order in orders}) > 1


def test_frames_that_a_buffer_stacks_are_those_that_the_env_would():
    env = GymEnv("CartPole-v1").append_transform(StepCounter(7))
    env = env.append_transform(CatFrames(3, -1, in_keys=["observation"], out_keys=["wanted"]))
    keys = ["observation", ("next", "observation")]
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(40),
        sampler=SliceSampler(slice_len=4),
        transform=CatFrames(3, -1, in_keys=keys),
    )
    buffer.extend(env.rollout(40, break_when_any_done=False))
    sample = buffer.sample(200)
    known = sample[sample["collector", "mask"]]
    assert 100 < len(known) < 200
    assert known["observation"].equal(known["wanted"])
    assert known["next", "observation"].equal(known["next", "wanted"])


def test_rewards_to_go_are_summed_on_the_way_in_and_only_for_whole_episodes():
    done = torch.tensor([0, 0, 1, 1, 0, 1]).bool()[:, None]
    steps = TensorDict(next={"reward": torch.arange(6.0)[:, None], "done": done}, batch_size=[6])
    transform = Reward2GoTransform(0.5, out_keys=["sum"])
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(9), transform=transform)
    with pytest.raises(UsageError, match="whole episodes"):
        buffer.extend(steps[:5])
    buffer.extend(steps)
    assert buffer[:]["sum"].flatten().tolist() == [1, 2, 2, 3, 6.5, 5]
    assert "sum" not in steps


def test_a_crop_is_consecutive_and_before_the_padding():
    time = torch.arange(6).expand(300, 6)
    steps = TensorDict(time=time, real=time < 4, batch_size=[300, 6])
    crops = RandomCropTensorDict(3, mask_key="real")(steps)["time"].unique(dim=0)
    assert crops.tolist() == [[0, 1, 2], [1, 2, 3]]


@pytest.mark.parametrize("length", [4, 5, 7, 20])
def test_a_burnt_in_state_gives_what_the_whole_sequence_would(length):
    gru = GRUModule(3, 4, in_key="observation", out_key="memory")
    env = GymEnv("Pendulum-v1").append_transform(StepCounter(length))
    steps = env.rollout(10, break_when_any_done=False)
    rest = BurnInTransform(gru, 5)(steps)
    with set_recurrent_mode(True):
        torch.testing.assert_close(gru(rest)["memory"], gru(steps)["memory"][5:])


def test_a_d4rl_step_with_no_known_outcome_is_left_out(tmp_path):
    with h5py.File(tmp_path / "walk_random-v2.hdf5", "w") as file:
        file.update(dict.fromkeys(("observations", "actions", "rewards"), (0.0, 1, 2, 3, 4)))
        file.update(timeouts=[0, 0, 1, 0, 0], terminals=[0, 0, 0, 0, 1])
    steps = D4RLExperienceReplay("walk-random-v2", root=tmp_path)[:]
    assert steps["observation"].tolist() == [0, 1, 3, 4]
    assert steps["next", "observation"][:3].tolist() == [1, 2, 4]
    flags = [steps["next", name].flatten().tolist() for name in ("truncated", "terminated")]
    assert flags == [[0, 1, 0, 0], [0, 0, 0, 1]]


def test_specs_change_shape_with_their_bounds():
    low = torch.arange(6.0).view(2, 1, 3)
    spec = Composite(x=Bounded(low, low + 1), shape=(2, 1))
    assert spec.squeeze(1)["x"].low.equal(low[:, 0])
    assert spec["x"].reshape(3, 2).high.equal(low.view(3, 2) + 1)
    assert spec.unbind(0)[1]["x"].low.equal(low[1])
    assert spec.zeros([4])["x"].shape == (4, 2, 1, 3)
    with pytest.raises(ValueError, match="part of its values"):
        OneHot(3).unbind(0)


def test_a_discrete_spec_lists_its_values():
    assert OneHot(2).enumerate().tolist() == [[1, 0], [0, 1]]
    assert Binary(2).enumerate().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    legal = Categorical(3, mask=torch.tensor([True, False, True]))
    assert Composite(a=legal, b=Categorical(2)).enumerate(True)["a"].tolist() == [0, 0, 2, 2]
    with pytest.raises(ValueError, match="too many"):
        Binary(40).enumerate()

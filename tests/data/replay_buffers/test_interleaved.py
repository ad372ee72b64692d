"""n-step returns where the rows of several envs take turns in one flat stream."""

import pickle

import pytest
import torch
from data.replay_buffers.steps import assert_same, episodes, make

import canter.data as cd
from canter._errors import UsageError
from canter.collectors import Collector
from canter.envs import GymEnv, SerialEnv

FOLD = cd.MultiStep(0.5, 5)
with_and_without_ids = pytest.mark.parametrize("ids", [True, False])


def envs(ids):
    lengths = [(7, 5), (12,), (3, 1, 8)]
    return torch.stack([episodes(*n, first=10 * env, ids=ids) for env, n in enumerate(lengths)])


def flat_buffer(size, **options):
    sampler = cd.SamplerWithoutReplacement(shuffle=False)
    return make(size, sampler=sampler, multi_step=FOLD, **options)


def everything(buffer):
    sample = buffer.sample(len(buffer))
    return sample[sample["index"].argsort()].exclude("index")


def in_turns(data, steps):
    """[envs, time] as writes of `steps` steps of every env."""
    return [part.reshape(-1) for part in data.split(steps, 1)]


@with_and_without_ids
@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.parametrize("how", ["extend", "add", "at once", "compact", "batch"])
def test_envs_that_take_turns_have_the_returns_of_separate_envs(ids, steps, how):
    data, buffer = envs(ids), flat_buffer(36, compact=how == "compact")
    writes = in_turns(data, steps)
    for write in [torch.cat(writes)] if how == "at once" else writes:
        for part in write if how == "add" else [write]:
            (buffer.add if how == "add" else buffer.extend)(part)
    found = FOLD(torch.cat(writes)) if how == "batch" else everything(buffer)
    assert_same(found, torch.cat(in_turns(FOLD(data), steps)))
    assert found[found["code"] == 1000]["next", "reward"].item() == 1 + 1 + 3 / 4 + 4 / 8 + 5 / 16
    assert found[found["code"] == 1000]["steps_to_next_obs"].item() == 5


@pytest.mark.parametrize("single", [False, True])
def test_envs_in_the_same_state_are_told_apart_by_their_turns(single):
    data, buffer = envs(ids=False), flat_buffer(36)
    data["observation"] %= 100
    data["next", "observation"] %= 100
    data["next", "reward"] *= torch.arange(1.0, 4)[:, None, None]
    for write in in_turns(data, 1):
        for part in write.split(1) if single else [write]:
            buffer.extend(part)
    assert_same(everything(buffer), torch.cat(in_turns(FOLD(data), 1)))


@with_and_without_ids
@pytest.mark.parametrize("copy", ["none", "saved", "shared"])
def test_links_survive_the_ring_a_save_and_sharing(ids, copy, tmp_path):
    data, buffer = envs(ids), flat_buffer(20)
    writer = buffer
    for t, write in enumerate(in_turns(data, 1)):
        if t == 8 and copy == "saved":
            buffer.dumps(tmp_path)
            writer = buffer = flat_buffer(20)
            buffer.loads(tmp_path)
        elif t == 8 and copy == "shared":
            writer = pickle.loads(pickle.dumps(buffer.share()))
        writer.extend(write)
    assert_same(
        everything(buffer), torch.cat(in_turns(FOLD(data), 1))[16:][torch.arange(20).roll(16)]
    )


def test_a_save_that_links_only_neighbours_goes_on():
    data, before, buffer = episodes(3, 9), flat_buffer(12), flat_buffer(12)
    before.extend(data[:6])
    state = before.state_dict()
    del state["successors"]
    buffer.load_state_dict(state)
    buffer.extend(data[6:])
    assert_same(everything(buffer), FOLD(data))


def test_nothing_follows_the_rows_of_an_emptied_buffer_or_of_a_failed_write(monkeypatch):
    data, buffer = episodes(8, end=None), flat_buffer(8)
    buffer.extend(data[:4])
    buffer.empty()
    buffer.extend(data[4:6])
    with monkeypatch.context() as patch:
        patch.setattr(buffer.sampler, "_wrote", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            buffer.extend(data[6:])
    buffer.extend(episodes(2, first=1))
    assert everything(buffer)["steps_to_next_obs"].tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize("ndim", [1, 2])
def test_collectors_that_use_the_same_ids_are_not_joined(ndim):
    buffer = flat_buffer(24, ndim=ndim)
    for seed in range(2):
        env = SerialEnv(2, lambda: GymEnv("Pendulum-v1"))
        env.set_seed(10 * seed)
        with Collector(env, frames_per_batch=2, total_frames=12, replay_buffer=buffer) as collector:
            list(collector)
    steps = everything(buffer)["steps_to_next_obs"].reshape(2, 6, 2)
    assert (steps == torch.tensor([5, 5, 4, 3, 2, 1])[:, None]).all()


def test_rows_without_their_next_steps_are_refused():
    rollout = GymEnv("Pendulum-v1").rollout(200)
    with pytest.raises(UsageError, match="not followed by their next step"):
        FOLD(rollout[:30][torch.randperm(30)])
    for ndim, rows in (1, rollout[::2]), (2, rollout[::2].unsqueeze(0)):
        buffer = make(200, ndim=ndim, multi_step=FOLD)
        buffer.extend(rows)
        with pytest.raises(UsageError, match="not followed by their next step"):
            buffer.sample(4)

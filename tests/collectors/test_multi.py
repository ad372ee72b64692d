import os
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from toys import Drift, assert_same, counting, discrete_actor

from canter._errors import UsageError
from canter.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from canter.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from canter.envs import GymEnv, SerialEnv
from canter.envs._core import derive_seed

pytestmark = pytest.mark.processes
IDS, VERSION = ("collector", "traj_ids"), ("collector", "policy_version")
KINDS = pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])


def poles():
    return SerialEnv(2, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True))


def test_each_worker_gives_what_a_collector_with_its_seed_would_and_resumes():
    actor, options = discrete_actor(), {"max_frames_per_traj": 9, "init_random_frames": 1}
    options["compile_policy"] = True
    with MultiSyncCollector([poles] * 2, actor, frames_per_batch=48, **options) as collector:
        collector.set_seed(3)
        batches = [collector.next(), collector.next()]
        state = collector.state_dict()
        third = collector.next()
        collector.load_state_dict(state)
        assert_same(collector.next(), third)
    data = torch.cat([*batches, third], -1)
    assert (data.shape, data.names) == ((2, 2, 36), [None, None, "time"])
    assert not set(data[IDS][0].flatten().tolist()) & set(data[IDS][1].flatten().tolist())
    for index in range(2):
        alone = Collector(poles, actor, frames_per_batch=24, total_frames=72, **options)
        alone.set_seed(seed := derive_seed(3, index))
        torch.manual_seed(seed)
        assert_same(
            data[index].exclude("collector"), torch.cat(list(alone), -1).exclude("collector")
        )


@KINDS
def test_text_and_nested_entries_come_through(kind):
    with kind([Drift], frames_per_batch=9) as collector:
        batches = [collector.next().reshape(-1) for _ in range(2)]
    for batch in batches:
        assert batch.get("say").tolist() == [f"step {int(t)}" for t in batch["t"]]
        torch.testing.assert_close(batch["next", "body", "x"], batch["body", "x"] + batch["action"])


class Sum(torch.nn.Module):
    def __init__(self, parameter=1.0, buffer=10.0):
        super().__init__()
        self.parameter = torch.nn.Parameter(torch.tensor([parameter]))
        self.register_buffer("buffer", torch.tensor([buffer]))
        self.built_in = os.getpid()

    def forward(self, td):
        return td.set("action", self.parameter + self.buffer).set(
            "pid", torch.tensor(self.built_in)
        )


def calling(network):
    return lambda td: network(td)


@pytest.mark.parametrize("wrap", [lambda x: x, calling, lambda x: x.forward])
def test_workers_follow_the_policy_unless_told_not_to(wrap):
    def actions(**options):
        network, seen = Sum(), []
        with MultiSyncCollector([counting], wrap(network), frames_per_batch=2, **options) as own:
            for change in (1, 0, 100):
                network.parameter.data += change
                batch = own.next()
                seen.append((batch["action"].unique().item(), own.policy_version))
        return seen

    assert actions() == [(12, 1), (12, 1), (112, 2)]
    assert actions(update_at_each_batch=False) == [(11, 0)] * 3


@KINDS
def test_every_action_comes_from_the_version_that_it_is_stamped_with(kind):
    options = {"num_workers": 2, "policy_factory": Sum, "frames_per_batch": 200}
    with kind(counting, **options) as collector:
        with pytest.raises(UsageError, match="pass the new weights"):
            collector.update_policy_weights_()
        with pytest.raises(UsageError, match=r'only one of .* has "buffer"'):
            collector.update_policy_weights_({"parameter": torch.zeros(1)})
        batches = []
        for version in range(1, 13):
            batches.append(collector.next().reshape(-1))
            new = Sum(1.0 + version, 10.0 + 10 * version)
            collector.update_policy_weights_(
                [new, new.state_dict(), TensorDict.from_module(new)][version % 3]
            )
        # A batch that was under way may be older. The one after it may not.
        seen = {}
        while min(map(len, seen.values()), default=0) < 2 or len(seen) < 2:
            batches.append(batch := collector.next().reshape(-1))
            for pid in batch["pid"].unique().tolist():
                seen.setdefault(pid, []).append(batch[VERSION][batch["pid"] == pid])
    data = torch.cat(batches)
    assert torch.equal(data["action"].flatten(), 11.0 * (1 + data[VERSION]))
    assert all((versions[1] == 12).all() for versions in seen.values())
    assert os.getpid() not in seen


@KINDS
def test_workers_write_into_one_replay_buffer(kind):
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(999), sampler=SliceSampler(slice_len=4)
    )
    options = {"frames_per_batch": 40, "total_frames": 200, "init_random_frames": 40}
    with kind([counting] * 2, Sum(), replay_buffer=buffer, **options) as collector:
        assert list(collector) == [None] * 5
    assert len(buffer) == 200
    assert (buffer["action"] != 11).sum() == 40
    assert (buffer.sample(400)["observation"].view(100, 4).diff() == 1).all()


def test_per_worker_arguments_joined_batches_and_shutdown():
    policy, lengths = Sum(), [{"length": 2}, {"length": 3}]
    options = {"cat_results": -1, "split_trajs": True, "update_at_each_batch": True}
    collector = MultiSyncCollector(
        [counting] * 2, policy, create_env_kwargs=lengths, frames_per_batch=12, **options
    )
    policy.buffer += 1
    batch = collector.next()
    real = batch["collector", "mask"]
    assert sorted(real.sum(1).tolist()) == [2, 2, 2, 3, 3]
    assert (batch["action"][real] == 12).all()
    processes = [worker.process for worker in collector._pool.workers]
    collector.shutdown()
    assert [process.poll() for process in processes] == [0, 0]
    with pytest.raises(UsageError, match="shut down"):
        collector.next()


def test_an_asynchronous_collector_says_that_it_resumes_with_new_episodes():
    make = partial(GymEnv, "Pendulum-v1")
    with MultiAsyncCollector([make], frames_per_batch=5) as collector:
        first = collector.next()
        with pytest.warns(UserWarning, match="starts new episodes"):
            collector.load_state_dict(collector.state_dict())
        assert collector.frames == 5
        assert (collector.next()[IDS] > first[IDS]).all()

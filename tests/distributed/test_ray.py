"""All that needs a cluster is in this one file, to share it."""

import doctest
import os
import pickle
import re
import signal
import threading

import pytest
import torch
from tensordict import TensorDict
from toys import ROOT, Counting, assert_same, counting, discrete_actor

from canter._errors import UsageError, WorkerError
from canter.collectors import MultiSyncCollector
from canter.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from canter.distributed import RayCollector, RayReplayBuffer
from canter.distributed._limiter import Limiter
from canter.envs import GymEnv, GymWrapper, SerialEnv
from canter.trainers import PPOTrainer, SACTrainer

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]
IDS, VERSION, MASK = (("collector", name) for name in ("traj_ids", "policy_version", "mask"))


def poles():
    return SerialEnv(2, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True))


class Stamp(torch.nn.Module):
    """Acts with its one weight, and says which process it is in."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.zeros(1))

    def forward(self, td):
        return td.set("action", self.weight.clone()).set("pid", torch.tensor(os.getpid()))


def test_synchronous_collection_equals_the_local_one_and_resumes(monkeypatch):
    import ray

    actor = discrete_actor()
    options = {"frames_per_batch": 48, "max_frames_per_traj": 9, "init_random_frames": 1}
    puts, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: puts.append(value) or put(value))
    with (
        RayCollector([poles] * 2, actor, **options) as remote,
        MultiSyncCollector([poles] * 2, actor, restart_workers=1, **options) as local,
    ):
        assert remote.set_seed(3) == local.set_seed(3)
        for version in range(4):
            assert_same(batch := remote.next(), local.next())
            assert batch.shape == (2, 2, 12)
            assert (batch[VERSION] == version).all()
            with torch.no_grad():
                for parameter in actor.parameters():
                    parameter.add_(torch.randn_like(parameter))
            remote.update_policy_weights_()
            local.update_policy_weights_()
        assert len(puts) == 4
        state, expected = remote.state_dict(), local.next()
        with pytest.raises(UsageError, match="only one of the policy and the new weights"):
            remote.update_policy_weights_({"odd": torch.zeros(1)})
        assert_same(remote.next(), expected)
        remote.update_policy_weights_({k: x * 0 for k, x in actor.state_dict().items()})
        remote.load_state_dict(state)
        assert_same(remote.next(), expected)
        assert_same(remote.next(), local.next())
    with pytest.raises(UsageError, match="shut down"):
        remote.next()


class Obedient(Counting):
    """Hangs or raises when its action says so, and needs the main thread."""

    def __init__(self):
        super().__init__(length=1000)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    def step(self, action):
        if action == -1:
            threading.Event().wait()
        if action == -2:
            raise ZeroDivisionError("the simulator broke")
        return super().step(action)


def test_lag_is_bounded_a_hung_worker_is_replaced_and_an_error_is_raised():
    policy = Stamp()

    def act(weight):
        policy.weight.fill_(weight)
        collector.update_policy_weights_()

    options = {"frames_per_batch": 4, "max_lag": 2, "timeout": 3, "cat_results": 0}
    with RayCollector([lambda: GymWrapper(Obedient())], policy, **options) as collector:
        batches = []
        for version in range(1, 7):
            batches.append(collector.next())
            act(version)
        data = torch.cat(batches)
        assert data[VERSION][::4].tolist() == [0, 0, 0, 1, 2, 3]
        assert torch.equal(data["action"].flatten(), data[VERSION].float())
        assert data["observation"].flatten().tolist() == list(range(24))

        act(-1)
        collector.next()
        act(7)
        last = collector.next()[-1]
        with pytest.warns(UserWarning, match=r"(?s)worker 0 timed out.*in step\n.*threading.py"):
            batch = collector.next()
        # The batches that were ordered behind the hung one are dropped with it.
        assert batch[MASK].tolist() == [False, True, True, True]
        assert batch["observation"].flatten().tolist() == [last["next", "observation"], 0, 1, 2]
        assert batch["next", "truncated"].flatten().tolist() == [True, False, False, False]
        assert batch[IDS][0] == last[IDS] != batch[IDS][1]
        assert (batch["action"][1:] == 7).all()

        act(-2)
        collector.next(), collector.next()
        with pytest.raises(WorkerError, match="ZeroDivisionError: the simulator broke"):
            collector.next()
        assert collector.closed


def test_too_few_resources_and_another_address(cluster, reserved):
    wanted = {"CPU": 0, "GPU": 0.5}
    with pytest.raises(UsageError, match=r"2 x 0.5 GPU is needed, and the cluster has 0"):
        RayCollector([counting] * 2, frames_per_batch=2, resources=wanted, start_timeout=0.5)
    with pytest.raises(UsageError, match=f"has joined the Ray at {cluster.address}"):
        RayCollector([counting], frames_per_batch=1, address=reserved[1])


def prioritized():
    storage = LazyTensorStorage(1000)
    return TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage, batch_size=30)


def limited():
    return RayReplayBuffer(prioritized, samples_per_insert=3, tolerance=10, min_size=20)


def within_band(buffer, insert_size):
    return -10 - 30 <= 3 * (buffer.write_count - 20) - buffer.sample_count <= 10 + 3 * insert_size


def test_asynchronous_workers_feed_the_replay_actor_once_each_though_one_is_killed():
    options = {"sync": False, "frames_per_batch": 10, "total_frames": 400}
    policy, stored, envs = Stamp(), prioritized(), [lambda: counting(1000)] * 2
    with (
        limited() as buffer,
        RayCollector(envs, policy, replay_buffer=buffer, **options) as collector,
    ):
        # These two loops would each deadlock, if a side that is ahead merely waited.
        for _ in collector:  # too few samples
            if len(buffer) >= 20:
                victim = int(buffer.sample(1)["pid"])
                assert within_band(buffer, 10)
            if len(buffer) >= 60:
                break
        os.kill(victim, signal.SIGKILL)
        with pytest.warns(UserWarning, match="replacing a worker, because worker . was lost"):  # noqa: PT031
            collector.update_policy_weights_()
            for sample in buffer:  # nothing but samples
                assert sample.shape == (30,)
                assert within_band(buffer, 10)
                policy.weight += 1
                collector.update_policy_weights_()
        assert collector.frames == buffer.write_count == len(buffer) == 400
        with pytest.raises(UsageError, match="the collector has ended"):
            buffer.sample()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(buffer, "_limiter", lambda: Limiter(None, 0, 1))
            with pytest.raises(UsageError, match="iterate over the collector"):
                next(iter(buffer))
        stored.load_state_dict(buffer.state_dict()["buffer"])
    data = stored[:]
    real = data[data[MASK]]
    assert torch.equal(real["action"].flatten(), (real[VERSION] - 1).clamp(min=0).float())
    trajectories = [data[data[IDS] == number] for number in data[IDS].unique()]
    assert len(trajectories) == 3
    for steps in trajectories:
        assert steps["observation"].flatten().tolist() == list(range(len(steps)))
        was_killed = steps["pid"][0] == victim
        assert steps["next", "truncated"].sum() == steps[-1]["next", "truncated"] == was_killed
        assert (~steps[MASK]).sum() == was_killed


def rows(start, count):
    return TensorDict(x=torch.arange(start, start + count), batch_size=[count])


def test_priorities_waits_and_errors_of_the_replay_actor():
    with limited() as buffer:
        writer, buffer.timeout = pickle.loads(pickle.dumps(buffer)), 0.05
        with pytest.raises(TimeoutError, match="cannot sample: 0 rows are inserted"):
            buffer.sample()
        assert buffer.extend(rows(0, 100)).tolist() == list(range(100))
        with pytest.raises(TimeoutError, match=r"cannot insert.*nothing was sampled"):
            buffer.extend(rows(100, 1))
        state, sample = buffer.state_dict(), buffer.sample()
        buffer.load_state_dict(state)
        assert_same(buffer.sample(), sample)
        favourite = sample["x"][0]
        buffer.update_tensordict_priority(sample.set("td_error", (sample["x"] == favourite) * 1e9))
        assert (buffer.sample(200)["x"] == favourite).all()
        with pytest.raises(ValueError, match='"y"'):
            buffer.extend(rows(0, 1).set("y", torch.zeros(1)))
        assert (len(buffer), buffer.write_count, buffer.sample_count) == (100, 100, 230)

        # Both sides move far more at once than the band is wide.
        buffer.timeout = writer.timeout
        thread = threading.Thread(target=lambda: [writer.extend(rows(0, 70)) for _ in range(10)])
        thread.start()
        for _ in range(70):
            buffer.sample()
            assert within_band(buffer, 70)
        thread.join()
        assert (buffer.write_count, buffer.sample_count) == (800, 2330)

        class Feeder:
            def __init__(self, name, batches):
                self.name, self.left = name, batches
                buffer._feed_from(self)

            def _feed(self):
                if not self.left:
                    return False
                self.left -= 1
                turns.append(self.name)
                buffer._extend_now(rows(0, 50))
                return True

        # Several collectors take turns, and the samples end only with the last of them.
        turns, feeders = [], [Feeder("a", 3), Feeder("b", 1)]
        assert len(list(buffer)) > 0
        assert (turns, [own.left for own in feeders]) == (["a", "b", "a", "a"], [0, 0])
    with pytest.raises(WorkerError, match="lost with its rows"):
        len(writer)


def test_the_manual_and_the_docstrings():
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)
    exec(block.replace("num_workers=4", "num_workers=1"), names := {"__name__": "__main__"})
    assert names["collector"].frames == 2000
    for kind in (RayCollector, RayReplayBuffer):  # they are skipped where there is no cluster
        text = kind.__doc__.replace("# doctest: +SKIP", "")
        example = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, "", "", 0)
        assert not doctest.DocTestRunner().run(example).failed


AIM = '''
import gymnasium
import numpy as np


class Aim(gymnasium.Env):
    """Pays up to 1 a step for an action that repeats the observation."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.cue, {}

    def step(self, action):
        reward, self.t = 1 - abs(float(action[0] - self.cue[0])), self.t + 1
        self.cue = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.cue, reward, False, self.t == 10, {}
'''


@pytest.mark.parametrize("recipe", [PPOTrainer, SACTrainer])
def test_a_recipe_learns_on_two_nodes_and_finishes_when_one_is_removed(recipe, cluster, tmp_path):
    import ray

    (file := tmp_path / "aim.py").write_text(AIM)
    env, settings, good = {
        # Random actions get about 22 on the first, and doing nothing 5 on the second.
        PPOTrainer: ("CartPole-v1", {"total_frames": 60 * 1024}, 150),
        SACTrainer: (f"{file}:Aim", {"total_frames": 1024, "alpha": 0.05, "gamma": 0.5}, 8),
    }[recipe]
    if recipe is SACTrainer:
        settings |= {"warmup_frames": 256, "updates_per_frame": 0.5, "minibatch_size": 64}
    settings |= {"num_workers": 2, "ray": {"address": cluster.address, "max_lag": 2}}
    settings["checkpoint_every"] = 0  # by the clock, one could find the loss a batch sooner
    held = ray.util.placement_group([{"CPU": 1}])  # so that the head has room for only one
    assert held.wait(120)
    node, batches = cluster.add_spare(), []
    with recipe(env, out=tmp_path / "run", progress=False, **settings) as trainer:
        ray.util.remove_placement_group(held)
        file.unlink()  # as on another machine

        def remove_halfway(trainer):
            batches.append(trainer.batch["collector"])
            if trainer.frames == trainer.config.total_frames // 2:
                trainer.collector._pool.settle()  # or timing would decide which batches are lost
                cluster.remove_node(node, allow_graceful=False)

        trainer.add_hook("batch", remove_halfway)
        with pytest.warns(UserWarning, match="worker . was lost") as caught:
            frames = trainer.train()["frames"]
        file.write_text(AIM)
        assert trainer.evaluate().mean_return > good
    data = torch.stack(batches)
    assert frames == data.numel() == settings["total_frames"]
    assert sum("was lost" in str(warning.message) for warning in caught) == 1
    assert (~data["mask"]).sum() == trainer.config.num_envs // 2
    lag = torch.arange(len(data))[:, None, None] - data["policy_version"]
    assert lag[data["mask"]].unique().tolist() == [0, 1, 2]

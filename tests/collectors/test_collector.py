import math
from unittest.mock import patch

import pytest
import torch
from tensordict import TensorDict
from toys import (
    Drift,
    Memory,
    assert_same,
    continuous_actor,
    counting,
    discrete_actor,
    faulty,
    seeded,
)

from canter._capture.program import Program
from canter._errors import NonFiniteError, UsageError
from canter._storage.tree import load_tree, save_tree
from canter.collectors import Collector, SyncDataCollector
from canter.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from canter.envs import (
    ExplorationType,
    GymEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNorm,
    set_exploration_type,
)

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
IDS = ("collector", "traj_ids")


def uneven():
    return SerialEnv(2, counting, create_env_kwargs=[{"length": 2}, {"length": 3}])


def poles():
    return SerialEnv(3, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True))


def test_batches_join_into_one_rollout_and_stay_valid():
    actor = discrete_actor()
    collector = SyncDataCollector(seeded(poles()), actor, frames_per_batch=30, total_frames=100)
    batches = list(collector)
    assert len(batches) == len(collector) == 4
    assert collector.next() is None
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        expected = seeded(poles()).rollout(40, actor, break_when_any_done=False)
    assert_same(torch.cat(batches, 1).exclude("collector"), expected)
    assert not batches[0].requires_grad


def test_each_trajectory_has_one_id_across_batches():
    batches = list(Collector(uneven, frames_per_batch=6, total_frames=18))
    assert torch.cat(batches, 1)[IDS].tolist() == [
        [0, 0, 2, 2, 4, 4, 5, 5, 7],
        [1, 1, 1, 3, 3, 3, 6, 6, 6],
    ]


def test_reset_at_each_iter_and_set_truncated():
    options = {"frames_per_batch": 2, "total_frames": 4}
    first, second = Collector(counting, reset_at_each_iter=True, set_truncated=True, **options)
    assert second["observation"].flatten().tolist() == [100, 101]
    assert (first[IDS].tolist(), second[IDS].tolist()) == ([0, 0], [1, 1])
    assert first["next", "truncated"].flatten().tolist() == [False, True]


def test_max_frames_per_traj_truncates_beside_the_envs_own_counter():
    env = TransformedEnv(counting(99), StepCounter())
    batch = Collector(env, frames_per_batch=5, max_frames_per_traj=2).next()
    assert batch["next", "truncated"].flatten().tolist() == [False, True, False, True, False]
    assert batch["step_count"].flatten().tolist() == [0, 1, 0, 1, 0]


def test_split_trajs_then_postproc():
    def lengths(batch):
        return batch.set("length", batch["collector", "mask"].sum(1, True).expand(batch.shape))

    batch = Collector(uneven, frames_per_batch=8, split_trajs=True, postproc=lengths).next()
    assert batch["length"][:, 0].tolist() == [2, 3, 2, 1]
    assert batch["next", "observation"].squeeze(-1).tolist() == [
        [1, 2, 0],
        [1, 2, 3],
        [101, 102, 0],
        [101, 0, 0],
    ]


@pytest.mark.parametrize(
    ("make", "policy", "density"),
    [
        (lambda: GymEnv("Pendulum-v1"), continuous_actor(), 1 / 4),
        (poles, discrete_actor(), 1 / 2),
        (uneven, Memory(), None),
    ],
)
def test_warm_up_batches_have_the_later_keys_and_true_scores(make, policy, density):
    warm, later = Collector(make, policy, frames_per_batch=6, total_frames=12, init_random_frames=1)
    assert {k: (v.shape, v.dtype) for k, v in warm.items(True, True)} == {
        k: (v.shape, v.dtype) for k, v in later.items(True, True)
    }
    if density is None:
        assert warm["action"].abs().max() > 10
    else:
        assert warm["action_log_prob"].flatten().tolist() == pytest.approx([math.log(density)] * 6)
    if "action_pre_tanh" in warm:
        torch.testing.assert_close(2 * warm["action_pre_tanh"].tanh(), warm["action"])


def test_exploration_type_is_the_collectors_own():
    options = {"frames_per_batch": 60, "exploration_type": ExplorationType.DETERMINISTIC}
    with set_exploration_type(ExplorationType.RANDOM):
        batch = Collector(poles, discrete_actor(), **options).next()
    assert torch.equal(batch["action"], batch["logits"].argmax(-1))


def drifting_policy(td):
    return td.set("action", torch.rand(*td.shape, 2) - td["body", "x"].tanh())


@pytest.mark.parametrize(
    ("make", "policy"),
    [(poles, discrete_actor()), (uneven, Memory()), (lambda: Drift((3,)), drifting_policy)],
)
def test_a_captured_policy_gives_the_eager_data(compiled, make, policy):
    def collect(compile):
        options = {"frames_per_batch": 24, "total_frames": 72, "compile_policy": compile}
        return torch.cat(list(Collector(seeded(make()), policy, **options)), 1)

    assert_same(collect(True), collect(False), atol=1e-5, rtol=1e-5)
    assert len(compiled) == 1


@pytest.mark.parametrize("make", [counting, lambda: Drift((1,))])
def test_a_captured_policy_follows_what_it_carries_into_another_dtype(compiled, make):
    def policy(td):
        seen = td.get("seen", None)
        wider = {torch.int32: torch.float32}.get(getattr(seen, "dtype", None), torch.float64)
        td["seen"] = torch.ones(*td.shape, 1).int() if seen is None else (seen * 1.5).to(wider)
        return td.set("action", td["seen"].float().expand(shape) / 100)

    def collect(compile):
        collector = Collector(seeded(make()), policy, frames_per_batch=6, compile_policy=compile)
        return collector.next()

    def checked(program, arguments):
        assert program.takes(arguments)
        return call(program, arguments)

    shape, call = make().action_spec.shape, Program.__call__
    with patch.object(Program, "__call__", checked):
        assert_same(collect(True), collect(False))
    assert len(compiled) >= 2


def test_a_compiled_policy_follows_its_weights():
    def collect(compile):
        env, actor = seeded(poles()), discrete_actor()
        collector = Collector(env, actor, frames_per_batch=150, compile_policy=compile)
        first = collector.next()
        collector.update_policy_weights_(discrete_actor())
        return torch.cat([first, collector.next()], 1)

    assert_same(collect(True), collect(False), atol=1e-5, rtol=1e-5)


def test_a_policy_that_cannot_be_captured_still_collects(compiled):
    def policy(td):
        return td.set("action", torch.full((1,), td["observation"].item()))

    with pytest.warns(UserWarning, match="the policy runs eagerly"):
        batch = Collector(counting, policy, frames_per_batch=4, compile_policy=True).next()
    assert torch.equal(batch["action"], batch["observation"])


@pytest.mark.parametrize(
    ("make", "policy"),
    [(lambda: TransformedEnv(poles(), VecNorm()), discrete_actor()), (uneven, Memory())],
)
def test_a_saved_collector_goes_on_in_mid_episode(make, policy, tmp_path):
    def collector(seed):
        return Collector(seeded(make(), seed), policy, frames_per_batch=6)

    first, second = collector(0), collector(1)
    first.next()
    save_tree(first.state_dict(), tmp_path / "state", "test")
    if make is uneven:  # its observations count resets, which no replay brings back
        second.env.reset()
        second.env._envs[1].unwrapped.resets = 0
    second.load_state_dict(load_tree(tmp_path / "state", "test"))
    later = []
    for own in (first, second):
        torch.manual_seed(5)
        later.append(torch.cat([own.next() for _ in range(9)], 1))
    assert_same(*later)
    assert second.frames == first.frames == 60


def test_an_env_without_state_starts_afresh_and_says_so():
    first, second = (Collector(Drift, frames_per_batch=2) for _ in range(2))
    earlier = first.next()
    with pytest.warns(UserWarning, match="starts new ones"):
        second.load_state_dict(first.state_dict())
    batch = second.next()
    assert batch["t"][0] == 0
    assert batch[IDS][0] > earlier[IDS].max()


def test_an_error_counts_steps_across_batches_and_collection_can_go_on():
    collector = Collector(faulty("nan", at=7), frames_per_batch=3)
    collector.next(), collector.next()
    with pytest.raises(NonFiniteError, match="at step 7 of its episode"):
        collector.next()
    assert collector.next()["observation"][0] == 100


def test_using_the_env_between_batches_starts_new_episodes():
    env = TransformedEnv(counting(99), StepCounter())
    collector = Collector(env, frames_per_batch=2)
    collector.next()
    env.base_env.rollout(7)
    batch = collector.next()
    assert (batch["observation"].flatten().tolist(), batch[IDS].tolist()) == ([200, 201], [1, 1])
    env.append_transform(lambda td: td.set("observation", 0 * td["observation"]))
    assert not collector.next()["observation"].any()


def test_so_does_using_a_transforms_parent():
    env = TransformedEnv(counting(99), StepCounter()).append_transform(lambda td: td)
    collector = Collector(env, frames_per_batch=2)
    collector.next()
    env.transform[1].parent.rollout(7)
    assert collector.next()["observation"].flatten().tolist() == [200, 201]


def test_a_state_loads_into_a_collector_whose_env_has_gained_a_transform():
    first = Collector(TransformedEnv(poles(), StepCounter()), frames_per_batch=6)
    second = Collector(env := TransformedEnv(poles()), frames_per_batch=6)
    env.append_transform(StepCounter())
    first.next()
    second.load_state_dict(first.state_dict())
    assert second.next()["step_count"].min() > 0


def test_nan_logits_are_not_taken_for_action_0():
    actor = discrete_actor()
    actor[0].module[0].bias.data.fill_(torch.nan)
    with pytest.raises(NonFiniteError, match="the policy returned NaN"):
        Collector(poles, actor, frames_per_batch=6).next()


def test_it_writes_into_a_replay_buffer():
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(99), sampler=SliceSampler(slice_len=3)
    )
    options = {"frames_per_batch": 12, "total_frames": 24, "replay_buffer": buffer}
    assert list(Collector(uneven, **options)) == [None, None]
    assert len(buffer) == 24
    assert (buffer.sample(30)["observation"].view(10, 3) % 100 == torch.arange(3)).all()


def test_batches_go_to_the_storing_device():
    batch = Collector(counting, frames_per_batch=2, device="cpu", storing_device="meta").next()
    assert batch["next", "observation"].is_meta


def test_mistakes_are_explained():
    with pytest.warns(UserWarning, match="will have 6 frames"):
        collector = Collector(poles, discrete_actor(), frames_per_batch=5)
    before = TensorDict.from_module(collector.policy).clone()
    with pytest.raises(UsageError, match="has shape"):
        collector.update_policy_weights_(discrete_actor(actions=3))
    assert (TensorDict.from_module(collector.policy) == before).all()
    with collector:
        collector.next()
    assert collector.env.is_closed
    with pytest.raises(UsageError, match="shut down"):
        collector.next()
    with pytest.raises(TypeError, match="reset_when_done"):
        Collector(counting, frames_per_batch=1, reset_when_done=False)
    with pytest.raises(ValueError, match="total_frames"):
        Collector(counting, frames_per_batch=1, total_frames=0)

import gymnasium
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from toys import (
    Drift,
    Memory,
    Squad,
    assert_same,
    continuous_actor,
    counting,
    faulty,
    general,
    seeded,
)

from canter._errors import NonFiniteError, SpecError
from canter.envs import EnvBase, GymEnv, GymWrapper, SerialEnv, step_mdp

PATHS = pytest.mark.parametrize("rollout", [EnvBase.rollout, general], ids=["in place", "general"])
MODES = [{}, {"break_when_all_done": True}, {"break_when_any_done": False}]


def uneven(*lengths):
    return SerialEnv(len(lengths), counting, create_env_kwargs=[{"length": n} for n in lengths])


@PATHS
def test_it_is_what_gymnasium_gives(rollout):
    env = seeded(GymEnv("CartPole-v1", categorical_action_encoding=True), 7)
    data = rollout(env, 100, break_when_any_done=False)
    bare = gymnasium.make("CartPole-v1")
    observation, _ = bare.reset(seed=7)
    for row in data:
        assert row["observation"].tolist() == observation.tolist()
        observation, reward, terminated, truncated, _ = bare.step(int(row["action"]))
        assert row["next", "observation"].tolist() == observation.tolist()
        flags = [row["next", key].item() for key in ("reward", "terminated", "truncated", "done")]
        assert flags == [reward, terminated, truncated, terminated or truncated]
        if terminated:
            observation, _ = bare.reset()
    assert data["next", "done"].sum() > 1
    assert not data["done"].any()
    assert data.names == ["time"]


@PATHS
def test_final_and_reset_observations_have_their_own_slots(rollout):
    data = rollout(counting(2, truncate=True), 4, break_when_any_done=False)
    pairs = torch.cat([data["observation"], data["next", "observation"]], 1)
    assert pairs.tolist() == [[0, 1], [1, 2], [100, 101], [101, 102]]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    steps=st.integers(1, 12),
    mode=st.sampled_from(MODES),
    policy=st.sampled_from([None, continuous_actor(1), Memory()]),
)
def test_both_paths_give_equal_data(lengths, steps, mode, policy):
    fast = seeded(uneven(*lengths)).rollout(steps, policy, **mode)
    assert_same(fast, general(seeded(uneven(*lengths)), steps, policy, **mode))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "make",
    [
        lambda: SerialEnv(2, Drift),
        lambda: SerialEnv(2, lambda: Drift((3,))),
        lambda: SerialEnv(2, Squad, create_env_kwargs=[{"length": 2}, {"length": 5}]),
        lambda: SerialEnv(2, lambda: uneven(2, 3, 4)),
    ],
)
def test_both_paths_agree_on_users_envs(make, mode):
    assert_same(seeded(make()).rollout(9, **mode), general(seeded(make()), 9, **mode))


@PATHS
def test_by_default_it_stops_when_any_env_is_done(rollout):
    assert rollout(uneven(4, 2), 10**9).shape == (2, 2)


@PATHS
def test_break_when_all_done_pads_and_masks(rollout):
    env = uneven(2, 4, 1)
    data = rollout(env, 10, break_when_all_done=True)
    assert data["collector", "mask"].int().tolist() == [[1, 1, 0, 0], [1, 1, 1, 1], [1, 0, 0, 0]]
    assert data["next", "reward"].sum((1, 2)).tolist() == [2, 4, 1]
    assert data["observation"][0].flatten().tolist() == [0, 1, 1, 1]
    assert data["next", "observation"][0].flatten().tolist() == [1, 2, 2, 2]
    assert (data["action"][0, 2:] == data["action"][0, 1]).all()
    assert data["next", "done"][:, -1].all()
    assert (env.steps, env.resets) == ([2, 4, 1], [1, 1, 1])


def test_both_breaks_are_a_type_error():
    with pytest.raises(TypeError, match="cannot both"):
        counting().rollout(3, break_when_any_done=True, break_when_all_done=True)


@PATHS
def test_a_policys_memory_is_carried_and_cleared(rollout):
    data = rollout(uneven(2, 3), 5, Memory(), break_when_any_done=False)
    assert data["action"].squeeze(-1).tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1]]
    assert torch.equal(data["count"], data["action"])


@PATHS
def test_a_policy_can_pause_envs(rollout):
    def policy(td):
        return td.set("action", torch.zeros(2, 1)).set("_step", torch.tensor([True, False]))

    env = uneven(9, 9)
    data = rollout(env, 3, policy)
    assert env.steps == [3, 0]
    assert data["collector", "mask"].tolist() == [[True] * 3, [False] * 3]
    assert data["next", "reward"].sum((1, 2)).tolist() == [3, 0]


@PATHS
def test_data_survives_a_policy_that_reuses_and_changes_tensors(rollout):
    buffer = torch.zeros(1)

    def policy(td):
        td["observation"].zero_()
        return td.set("action", buffer.add_(1))

    data = rollout(counting(), 3, policy)
    assert data["action"].flatten().tolist() == [1, 2, 3]
    assert data["observation"].flatten().tolist() == [0, 1, 2]


@PATHS
def test_gradients_reach_the_policy(rollout):
    policy = torch.nn.Linear(1, 1)
    rollout(counting(), 4, policy)["action"].sum().backward()
    assert policy.weight.grad.item() == 0 + 1 + 2 + 3


@PATHS
def test_a_policy_may_change_its_own_entries_in_place(rollout):
    def policy(td):
        return td.set("action", td.setdefault("t", torch.zeros(1)).add_(1) * 1)

    data = rollout(counting(), 4, policy)
    assert data["action"].flatten().tolist() == data["t"].flatten().tolist() == [1, 2, 3, 4]


def test_gradients_pass_through_a_users_env():
    push = torch.zeros(2, requires_grad=True)
    start = TensorDict({"body": {"x": torch.zeros(2)}, "t": torch.zeros(1, dtype=torch.int64)})
    data = Drift().rollout(3, lambda td: td.set("action", push), auto_reset=False, tensordict=start)
    data["next", "body", "x"][-1].sum().backward()
    assert push.grad.tolist() == [3, 3]


def test_a_rollout_can_go_on_from_another():
    env = counting(9)
    later = env.rollout(2, auto_reset=False, tensordict=step_mdp(env.rollout(3)[-1]))
    assert later["observation"].flatten().tolist() == [3, 4]
    after_the_end = step_mdp(env.rollout(9)[-1])
    assert env.rollout(1, auto_reset=False, tensordict=after_the_end)["observation"] == 200
    with pytest.raises(ValueError, match="needs a tensordict"):
        env.rollout(2, auto_reset=False)


def test_callback_runs_between_steps():
    seen = []
    counting().rollout(3, callback=lambda env, td: seen.append(td["observation"].item()))
    assert seen == [1, 2]


@PATHS
def test_set_truncated_marks_only_open_episodes(rollout):
    last = rollout(uneven(2, 5), 2, set_truncated=True)["next"][:, -1]
    assert last["done"].all()
    assert last["truncated"].flatten().tolist() == [False, True]


@PATHS
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", 'env 1 returned NaN in "observation" at step 3 of its episode'),
        ("huge", 'env 1 returned infinity in "observation" at step 3 '),
        ("reward", 'env 1 returned infinity in "reward" at step 3 '),
    ],
)
def test_a_bad_number_is_blamed_on_its_env_step_and_key(rollout, fault, message):
    kwargs = [{"fault": None}, {"fault": fault, "at": 7, "length": 4}]
    env = SerialEnv(2, faulty, create_env_kwargs=kwargs)
    with pytest.raises(NonFiniteError, match=message):
        rollout(env, 20, torch.nn.Linear(1, 1), break_when_any_done=False)


@PATHS
def test_a_wrong_shape_is_refused_with_its_env(rollout):
    env = SerialEnv(2, faulty, create_env_kwargs=[{"fault": None}, {"fault": "shape"}])
    with pytest.raises(SpecError, match=r'"observation" with shape \[2\]') as caught:
        rollout(env, 5)
    assert caught.value.__notes__ == ["in env 1"]


@PATHS
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (torch.full((2, 1), torch.nan), NonFiniteError, 'the policy returned NaN in "action"'),
        (torch.zeros(2, 3), SpecError, r'"action" has shape \[2, 3\]'),
        (None, SpecError, 'the policy wrote no "action"'),
    ],
)
def test_a_bad_action_is_blamed_on_the_policy(rollout, action, error, message):
    with pytest.raises(error, match=message):
        rollout(uneven(5, 5), 3, lambda td: td if action is None else td.set("action", action))


@PATHS
def test_a_fractional_choice_is_not_rounded(rollout):
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    with pytest.raises(SpecError, match="cannot hold"):
        rollout(env, 3, lambda td: td.set("action", torch.tensor(0.7)))


def test_a_subclass_that_overrides_step_is_obeyed():
    class Generous(GymWrapper):
        def _step(self, tensordict):
            return super()._step(tensordict).set("reward", torch.full((1,), 7.0))

    env = SerialEnv(2, lambda: Generous(gymnasium.make("CartPole-v1")))
    assert (env.rollout(3)["next", "reward"] == 7).all()

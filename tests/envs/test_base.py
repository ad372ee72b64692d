import copy

import pytest
import torch
from tensordict import TensorDict
from toys import Drift, Squad, assert_same, counting, faulty, seeded

from canter._errors import SpecError, UsageError
from canter.data import Bounded, Composite, Unbounded
from canter.envs import EnvBase, EnvCreator, GymEnv, SerialEnv, check_env_specs


class Scripted(EnvBase):
    """Returns what it is told to."""

    def __init__(self, **entries):
        super().__init__()
        self.observation_spec = Bounded(-1, 1, (2,))
        self.action_spec = Unbounded()
        self.entries = {"observation": torch.zeros(2), "reward": torch.zeros(1)} | entries

    def _reset(self, tensordict):
        return TensorDict(observation=torch.zeros(2))

    def _step(self, tensordict):
        return TensorDict({key: x for key, x in self.entries.items() if x is not None})


YES, NO = torch.tensor([True]), torch.tensor([False])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [False, False, False]),
        ({"done": YES}, [True, True, False]),
        ({"truncated": YES}, [True, False, True]),
        ({"done": YES, "truncated": YES}, [True, False, True]),
        ({"done": YES, "terminated": NO}, [True, False, True]),
        ({"done": NO, "terminated": torch.tensor(True)}, [True, True, False]),
    ],
)
def test_missing_flags_are_filled_in(given, expected):
    out = Scripted(**given).rand_step()["next"]
    assert [out[name].tolist() for name in ("done", "terminated", "truncated")] == [
        [flag] for flag in expected
    ]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (
            {"observation": torch.zeros(1)},
            r'"observation" with shape \[1\], but its spec says \[2\]',
        ),
        ({"observation": None}, 'no "observation"'),
        ({"reward": None}, 'no "reward"'),
        ({"done": torch.tensor([0.5])}, '"done" as torch.float32'),
    ],
)
def test_a_step_that_breaks_its_specs_is_refused(entries, message):
    with pytest.raises(SpecError, match=message):
        Scripted(**entries).rollout(2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Scripted(observation=torch.full((2,), 3.0)), '"observation" is out of range'),
        (lambda: Scripted(observation=torch.zeros(2).double()), "as torch.float64"),
        (lambda: Scripted(extra=torch.zeros(1)), '"extra" at step 1, which no spec lists'),
        (lambda: Scripted(done=YES, terminated=NO, truncated=NO), "not terminated | truncated"),
        (lambda: faulty("nan", at=60), 'NaN or infinity in "observation" at step 60'),
    ],
)
def test_check_env_specs_names_the_fault(make, message):
    with pytest.raises(AssertionError, match=message):
        check_env_specs(make())


@pytest.mark.parametrize("make", [Drift, Squad, lambda: Drift((2,)), lambda: SerialEnv(2, Drift)])
def test_good_envs_pass_and_look_like_their_fake_step(make):
    env, before = make(), torch.get_rng_state()
    check_env_specs(env, seed=1)
    assert torch.equal(before, torch.get_rng_state())
    real, fake = env.rand_step(env.reset()), env.fake_tensordict()
    assert {k: (v.shape, getattr(v, "dtype", 0)) for k, v in real.items(True, True)} == {
        k: (v.shape, getattr(v, "dtype", 0)) for k, v in fake.items(True, True)
    }


def test_what_an_env_returned_stays_valid():
    env = Scripted()
    first = env.rand_step()
    env.entries["observation"] += 1
    assert first["next", "observation"].tolist() == [0, 0]


def test_step_and_maybe_reset_keeps_the_final_observation():
    env = SerialEnv(2, counting, create_env_kwargs=[{"length": 1}, {"length": 2}])
    step, root = env.step_and_maybe_reset(env.rand_action(env.reset()))
    assert step["next", "observation"].flatten().tolist() == [1, 1]
    assert root["observation"].flatten().tolist() == [100, 1]
    assert set(root.keys()) == {"observation", "done", "terminated", "truncated"}
    assert not root["done"].any()


def test_a_batched_env_that_ignores_masks_still_keeps_the_other_rows():
    env = Drift((3,))
    root, rows = env.reset(), torch.tensor([False, True, False])
    out = env.step(env.rand_action(root.copy()).set("_step", rows))["next"]
    assert out["t"].flatten().tolist() == [0, 1, 0]
    assert (out["reward"].flatten() != 0).tolist() == rows.tolist()
    again = env.reset(root.set("_reset", rows))
    assert (again["body", "x"] != root["body", "x"]).any(-1).tolist() == rows.tolist()


def test_a_reset_gets_the_users_input_but_never_the_old_episode():
    class Startable(Scripted):
        def _reset(self, tensordict):
            given = None if tensordict is None else tensordict.get("observation", None)
            return TensorDict(observation=torch.zeros(2) if given is None else given)

    def make():
        return Startable(observation=torch.ones(2), done=YES)

    assert not make().rollout(3, break_when_any_done=False)["observation"].any()
    env, start = SerialEnv(2, make), torch.rand(2, 2)
    data = env.rollout(2, tensordict=TensorDict(observation=start), break_when_any_done=False)
    assert torch.equal(data["observation"], torch.stack([start, 0 * start], 1))


def test_when_one_agent_ends_the_env_the_others_are_truncated():
    class Uneven(Squad):
        def _step(self, tensordict):
            out = super()._step(tensordict)
            out["agents", "done"][1:] = False
            return out

    env = Uneven()
    last = env.rollout(9)["next", "agents"][-1]
    assert last["terminated"].flatten().tolist() == [True, False, False]
    assert last["truncated"].flatten().tolist() == [False, True, True]
    with pytest.raises(SpecError, match="only some agents"):
        env.reset(TensorDict({("agents", "_reset"): last["terminated"]}))


def test_a_spec_in_use_cannot_change_unseen():
    env = Scripted()
    env.full_action_spec["action"] = Bounded(3, 4, (1,))
    assert env.rand_action()["action"] >= 3
    with pytest.raises(RuntimeError, match="would miss the change"):
        env.full_action_spec["action"] = Unbounded()
    env.action_spec = env.full_action_spec.clone().set("action", Bounded(-2, -1, (1,)))
    assert env.rand_action()["action"] < 0


def test_a_stateless_env_takes_any_batch_size():
    class Stateless(Scripted):
        batch_locked = False

        def _reset(self, tensordict):
            return TensorDict(
                observation=torch.zeros(*tensordict.shape, 2), batch_size=tensordict.shape
            )

        def _step(self, td):
            return TensorDict(
                observation=td["observation"], reward=td["action"], batch_size=td.shape
            )

    data = Stateless().rollout(4, tensordict=TensorDict(batch_size=[7]))
    assert data.shape == (7, 4)
    assert len(data["next", "reward"].unique()) == 28


def test_specs_can_be_read_in_every_form():
    env = SerialEnv(2, Squad)
    assert (env.action_key, env.reward_key) == (("agents", "action"), ("agents", "reward"))
    assert env.done_key == ("agents", "done")
    assert (env.action_spec.shape, env.action_spec_unbatched.shape) == ((2,), ())
    assert env.action_spec[env.action_key].shape == (2, 3)
    assert env.input_spec["full_action_spec"] == env.full_action_spec
    with pytest.raises(SpecError, match="must start with the batch shape"):
        env.observation_spec = Composite(x=Unbounded((3,)))


def test_neighbouring_seeds_share_no_stream():
    env = SerialEnv(4, lambda: GymEnv("CartPole-v1"))
    starts = [seeded(env, seed).reset()["observation"] for seed in (0, 1, 0)]
    assert torch.equal(starts[0], starts[2])
    assert len(torch.cat(starts[:2]).unique(dim=0)) == 8
    env.set_seed(3, static_seed=True)
    assert len(env.reset()["observation"].unique(dim=0)) == 1


def test_a_copy_is_independent():
    env = seeded(GymEnv("Pendulum-v1"))
    env.reset()
    twin = copy.deepcopy(env)
    assert_same(seeded(env).rollout(3), seeded(twin).rollout(3))
    assert env.unwrapped is not twin.unwrapped


def test_envs_of_a_batch_may_differ_only_in_bounds():
    class Wide(Scripted):
        def __init__(self):
            super().__init__()
            self.observation_spec = Bounded(-5, 5, (2,))

    assert SerialEnv(2, [Scripted, Wide]).observation_spec["observation"].high[:, 0].tolist() == [
        1,
        5,
    ]
    with pytest.raises(SpecError, match="in env 1, but"):
        SerialEnv(2, [Scripted, counting])


def test_misuse_is_explained():
    env = counting()
    with pytest.raises(ValueError, match="same env twice"):
        SerialEnv(2, lambda: env)
    with pytest.raises(TypeError, match="function that makes an env"):
        EnvCreator(env)
    with pytest.raises(ValueError, match="from 1 to 65,536"):
        SerialEnv(10**9, counting)
    with pytest.raises(ValueError, match="a seed is a whole number"):
        env.set_seed(-1)
    with pytest.raises(UsageError, match="closed"):
        env.reset()
    with pytest.raises(UsageError, match="closed"):
        env.rollout(1)
    with pytest.raises(SpecError, match="batch size"):
        SerialEnv(2, counting).step(TensorDict(action=torch.zeros(3, 1), batch_size=[3]))

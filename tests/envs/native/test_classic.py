import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from canter._capture import Capture
from canter._errors import NonFiniteError, SpecError, UsageError
from canter.collectors import Collector
from canter.envs import (
    CatFrames,
    Compose,
    InitTracker,
    RewardSum,
    SerialEnv,
    StepCounter,
    VecNorm,
    check_env_specs,
)
from canter.envs._acting import Acting
from canter.envs._stream import Stream
from canter.envs.native import CartPole, Pendulum

both = pytest.mark.parametrize("kind", [CartPole, Pendulum])
paths = pytest.mark.parametrize("callback", [None, lambda env, td: None], ids=["numpy", "torch"])


def seeded(env, seed=0):
    env.set_seed(seed)
    torch.manual_seed(seed)
    return env


def assert_close(a, b, **tolerance):
    torch.testing.assert_close(a.to_dict(), b.to_dict(), **tolerance)


def balance(td):
    return td.set("action", (td["observation"] @ torch.tensor([0.1, 0.5, 10, 2]) > 0).long())


@paths
@pytest.mark.parametrize(
    ("kind", "name", "policy", "length"),
    [
        (CartPole, "CartPole-v1", None, None),
        (CartPole, "CartPole-v1", balance, 500),
        (Pendulum, "Pendulum-v1", lambda td: td.set("action", 3 * torch.randn(3, 1)), 200),
    ],
)
def test_whole_episodes_match_gymnasium(kind, name, policy, length, callback):
    env = seeded(kind(3))
    env.reset()
    starts = env.state.numpy().copy()
    data = seeded(env).rollout(600, policy, callback, break_when_all_done=True)
    for start, row in zip(starts, data, strict=True):
        row = row[row["collector", "mask"]]
        assert length in (None, len(row))
        raw = gymnasium.make(name, disable_env_checker=True)
        raw.reset()
        raw.unwrapped.state = start
        steps = []
        for time, action in enumerate(row["action"].numpy()):
            # An upright pole doubles any rounding error in 9 steps, and `raw` has no feedback.
            if kind is CartPole and time % 40 == 39:
                raw.unwrapped.state = row["observation"][time].double().numpy()
            steps.append(raw.step(action)[:4])
        observations, rewards, terminated, truncated = map(np.array, zip(*steps, strict=True))
        np.testing.assert_allclose(row["next", "observation"], observations, atol=1e-5)
        np.testing.assert_allclose(row["next", "reward"][:, 0], rewards, atol=1e-5)
        assert row["next", "terminated"][:, 0].tolist() == terminated.tolist()
        assert row["next", "truncated"][:, 0].tolist() == truncated.tolist()
        assert terminated[-1] or truncated[-1]


def test_a_cart_that_leaves_the_track_terminates():
    env = CartPole(2)
    root = env.reset()
    env.state.copy_(torch.tensor([[2.39, 1, 0, 0], [2.37, 1, 0, 0]]))
    assert env.rand_step(root)["next", "terminated"].flatten().tolist() == [True, False]


@both
def test_specs_are_gymnasiums(kind):
    raw, env = gymnasium.make(f"{kind.__name__}-v1"), kind(None)
    np.testing.assert_allclose(env.observation_spec["observation"].high, raw.observation_space.high)
    assert env.max_episode_steps == raw.spec.max_episode_steps
    check_env_specs(env)
    check_env_specs(kind(2))


@both
@pytest.mark.parametrize("count", [None, 1, 5])
def test_numpy_and_torch_give_the_same_data(kind, count):
    fast, general = (
        seeded(kind(count, max_episode_steps=15)).rollout(60, None, c, break_when_any_done=False)
        for c in (None, lambda env, td: None)
    )
    assert fast["next", "done"].sum() >= 4
    assert_close(fast, general, atol=1e-6, rtol=1e-6)


@both
def test_a_batch_is_its_envs_side_by_side(kind):
    batch, serial = (
        seeded(env, 3).rollout(250, break_when_any_done=False)
        for env in (kind(3), SerialEnv(3, lambda: kind(None)))
    )
    assert_close(batch, serial)


def test_starts_are_uniform_and_unrelated():
    first, other = seeded(Pendulum(2000), 0), seeded(Pendulum(2000), 1)
    draws = []
    for env in (first, first, first, other):
        env.reset()
        draws.append(env.state / torch.tensor([np.pi, 1]))
    draws = torch.cat(draws, -1)  # [envs, 4 resets of 2 parts]
    assert draws.unique().numel() >= draws.numel() - 1
    quantiles = torch.linspace(-1, 1, 2000).unsqueeze(-1)
    assert (draws.sort(0).values - quantiles).abs().max() < 0.1
    assert (torch.corrcoef(draws.T) - torch.eye(8)).abs().max() < 0.1
    assert not torch.equal(Pendulum(2).reset()["observation"], Pendulum(2).reset()["observation"])


@both
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_partial_steps_and_resets_leave_the_other_envs_alone(kind, shape):
    env = seeded(kind(3))
    rows = torch.tensor([False, True, False])
    root = env.reset()
    before = env.state_dict()
    stepped = env.step(env.rand_action(root).set("_step", rows.reshape(shape)))["next"]
    assert (env.state != before["state"]).any(-1).tolist() == rows.tolist()
    assert env.elapsed.tolist() == [0, 1, 0]
    assert (stepped["reward"] != 0).flatten().tolist() == rows.tolist()
    moved = env.state.clone()
    fresh = env.reset(TensorDict(_reset=~rows.reshape(shape), batch_size=[3]))
    assert (env.state != moved).any(-1).tolist() == (~rows).tolist()
    assert (env.elapsed.tolist(), env.episodes.tolist()) == ([0, 1, 0], [2, 1, 2])
    assert torch.equal(fresh["observation"][1], stepped["observation"][1])


@both
def test_a_saved_env_goes_on_as_the_original(kind):
    env, twin = seeded(kind(3, max_episode_steps=9)), kind(3, max_episode_steps=9)
    root = env.maybe_reset(env.step_mdp(env.rollout(5)[:, -1]))
    state, runs = env.state_dict(), []
    for each in (env, twin):
        if each is twin:
            twin.load_state_dict(state)
        torch.manual_seed(1)
        runs.append(each.rollout(30, auto_reset=False, tensordict=root, break_when_any_done=False))
    assert twin._restored
    assert_close(*runs, atol=0, rtol=0)
    with pytest.raises(SpecError, match=r"saved state has shape \[3"):
        kind(4).load_state_dict(state)


@both
def test_no_tensor_is_left_on_the_cpu(kind):
    env = kind(3, device="meta")
    stepped = env.step(env.reset().set("action", env.action_spec.zero()))
    assert {value.device.type for value in stepped.values(True, True)} == {"meta"}


@paths
@pytest.mark.parametrize("action", [2, -1])
def test_an_action_that_is_not_0_or_1_is_refused(action, callback):
    with pytest.raises(SpecError, match="must be 0 or 1"):
        CartPole(2).rollout(3, lambda td: td.set("action", torch.tensor([0, action])), callback)


def test_misuse_is_refused():
    with pytest.raises(UsageError, match="reset it before"):
        CartPole(2).rand_step()
    with pytest.raises(ValueError, match="num_envs"):
        CartPole(0)
    env = Pendulum(2)
    with pytest.raises(SpecError, match=r"shape \[2, 2\]"):
        env.step(env.reset().set("action", torch.zeros(2, 2)))


class Remembering(nn.Module):
    """Samples a push from the observation and from a memory that each episode must clear."""

    in_keys = ("observation",)

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)

    def forward(self, td):
        logit = self.linear(td["observation"])
        memory = td.get("memory", torch.zeros_like(logit))
        td["logit"], td["next", "memory"] = logit, memory + 1
        return td.set(
            "action", (torch.rand_like(logit) < (logit + memory / 9).sigmoid())[:, 0].long()
        )


def collected(make_env, policy, captured, plan):
    """A batch for each of `plan`'s (steps, whether the policy acts, until), and the last state."""
    env = seeded(make_env())
    capture = Capture("the policy", policy, env) if captured else None
    stream, acting, batches = Stream(env, capture=capture), Acting(env, policy, None), []
    with torch.no_grad():
        stream.restart()
        for steps, acts, until in plan:
            if until:
                stream.restart()
            batches.append(stream.tensordict(stream.run(steps, acting if acts else None, until)))
            if captured and acts and steps > 1:
                assert capture.reason is None
                # A tape holds whole steps, and a program only the policy.
                assert (stream.path.tape is not None) == (until is None)
                assert (stream.path.program is not None) == (until is not None)
    return batches, env.state_dict()


def assert_capture_changes_nothing(make_env, policy, plan):
    eager, captured = (collected(make_env, policy, captured, plan) for captured in (False, True))
    assert sum(batch["next", "done"].sum() for batch in eager[0]) > 3
    for a, b in zip(eager[0], captured[0], strict=True):
        assert_close(a, b)
    torch.testing.assert_close(eager[1], captured[1], atol=1e-5, rtol=1e-5)


def tracked_cartpole():
    return CartPole(4).append_transform(Compose(StepCounter(12), RewardSum(), InitTracker()))


def test_a_batch_of_them_does_not_step_before_a_reset():
    env = SerialEnv(2, lambda: CartPole(None))
    with pytest.raises(UsageError, match="no running episode"):
        env.step(env.rand_action())


def test_one_compiled_graph_gives_the_eager_data():
    plan = [(12, True, None), (1, True, None), (30, True, None)]
    assert_capture_changes_nothing(tracked_cartpole, Remembering(), plan)


@pytest.mark.parametrize(
    "plan",
    [
        [(12, False, None), (12, True, None), (12, True, None)],
        [(40, True, "all"), (40, True, "any"), (20, True, None)],
    ],
    ids=["after random actions", "until done"],
)
def test_capture_follows_each_way_of_running(plan):
    assert_capture_changes_nothing(tracked_cartpole, Remembering(), plan)


@pytest.mark.parametrize("count", [None, 3])
def test_capture_carries_the_state_of_transforms(count):
    def make_env():
        transforms = Compose(VecNorm(["observation"]), CatFrames(2, -1, ["observation"]))
        return Pendulum(count, max_episode_steps=5).append_transform(transforms)

    policy = TensorDictModule(nn.Linear(6, 1), ["observation"], ["action"])
    assert_capture_changes_nothing(make_env, policy, [(10, True, None), (13, True, None)])


def test_a_bad_action_in_a_graph_is_not_silent():
    def policy(td):
        return td.set("action", td["step_count"][:, 0])

    with pytest.raises(NonFiniteError, match="at step 3"):
        collected(tracked_cartpole, policy, True, [(5, True, None)])


def test_a_capturing_collector_resumes_exactly():
    policy = Remembering()
    first, second = (
        Collector(tracked_cartpole(), policy, frames_per_batch=48, compile_policy=True)
        for _ in range(2)
    )
    first.set_seed(0)
    assert next(iter(first))["next", "done"][:, -1].any()
    second.load_state_dict(first.state_dict())
    batches = []
    for collector in (first, second):
        torch.manual_seed(1)
        batches.append(next(iter(collector)))
        assert collector._stream.path.tape is not None
    assert_close(*batches, atol=0, rtol=0)
    assert (batches[1]["memory"] == batches[1]["step_count"]).all()

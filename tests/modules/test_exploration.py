import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn
from toys import assert_same

from canter.collectors import Collector
from canter.data import Binary, Bounded, Categorical, Composite, OneHot, Unbounded
from canter.envs import ExplorationType, GymEnv, SerialEnv, set_exploration_type
from canter.modules import (
    Actor,
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
    QValueActor,
    TanhModule,
)

NOISES = [EGreedyModule, AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule]
MANY = 20_000


def zeros(*shape, dtype=torch.float32):
    return TensorDict(action=torch.zeros(shape, dtype=dtype), batch_size=shape[:1])


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(("dtype", "key"), [(torch.bool, None), (torch.int8, ("info", "legal"))])
def test_epsilon_greedy_draws_legal_actions_at_its_rate(one_hot, dtype, key):
    spec = OneHot(4) if one_hot else Categorical(4)
    explore = EGreedyModule(spec, eps_init=0.3, action_mask_key=key)
    batch = TensorDict(action=spec.encode(torch.zeros(MANY)).long(), batch_size=[MANY])
    batch[key or "action_mask"] = torch.tensor([1, 0, 1, 1], dtype=dtype).expand(MANY, 4)
    action = explore(batch)["action"]
    assert action.dtype == torch.long
    shares = (action.argmax(-1) if one_hot else action).bincount() / MANY
    assert shares[1] == 0
    assert shares.tolist() == pytest.approx([0.8, 0, 0.1, 0.1], abs=0.01)


@pytest.mark.parametrize("spec", [Bounded(1, 3, (2,)), Unbounded(2), Binary(2)])
def test_epsilon_greedy_replaces_whole_actions(spec):
    action = EGreedyModule(spec, eps_init=0.5)(zeros(1000, 2).apply(lambda x: x - 99))["action"]
    kept = action == -99
    assert (kept[:, 0] == kept[:, 1]).all()
    assert 400 < kept[:, 0].sum() < 600
    assert spec.is_in(action[~kept[:, 0]].to(spec.dtype))


def test_each_agent_decides_for_itself():
    spec = Composite(team=Composite(action=Categorical(9, (3,)), shape=(3,)))
    team = TensorDict(action=torch.full((500, 3), -1), batch_size=[500, 3])
    explore = EGreedyModule(spec, eps_init=0.5, action_key=("team", "action"))
    kept = explore(TensorDict(team=team, batch_size=[500]))["team", "action"] < 0
    assert set(kept.sum(1).tolist()) == {0, 1, 2, 3}


def test_gaussian_noise_has_its_moments_and_keeps_to_the_bounds():
    action = AdditiveGaussianModule(sigma_init=0.5, mean=2, std=3)(zeros(MANY, 1))["action"]
    assert [action.mean(), action.std()] == pytest.approx([1, 1.5], abs=0.03)
    spec = Bounded(torch.tensor([-1.0, 0]), torch.tensor([0.5, 2]))
    action = AdditiveGaussianModule(spec)(zeros(MANY, 2))["action"]
    assert (action.amin(0).tolist(), action.amax(0).tolist()) == ([-1, 0], [0.5, 2])


def test_ornstein_uhlenbeck_noise_follows_its_equation():
    options = {"theta": 0.5, "mu": 1.0, "sigma": 2.0, "dt": 0.25, "x0": 3.0}
    explore = OrnsteinUhlenbeckProcessModule(
        None, 0.5, sigma_min=1.0, n_steps_annealing=2, **options
    )
    state, noise, age = {}, torch.zeros(2, 1), torch.zeros(2, 1)
    for step, first in enumerate([[1, 1], [0, 0], [0, 1], [0, 0], [1, 0]]):
        first = torch.tensor(first).bool()[:, None]
        torch.manual_seed(step)
        out = explore(zeros(2, 1).update(state).set("is_init", first))
        torch.manual_seed(step)
        noise, age = noise.masked_fill(first, 3), age.masked_fill(first, 0)
        noise += 0.125 * (1 - noise) + (2 - age.clamp(max=2) / 2) * 0.5 * torch.randn(2, 1)
        torch.testing.assert_close(out["action"], 0.5 * noise)
        state, age = out["next"], age + 1


def test_ornstein_uhlenbeck_noise_restarts_with_each_episode_without_a_tracker():
    env = GymEnv("Pendulum-v1", max_episode_steps=3)
    explore = OrnsteinUhlenbeckProcessModule(env.action_spec)
    policy = TensorDictSequential(Actor(nn.Linear(3, 1)), explore)
    collector = Collector(env, policy, frames_per_batch=4, total_frames=12, init_random_frames=4)
    first, *rest = collector
    assert set(first.keys(True, True)) == set(rest[0].keys(True, True))
    data = torch.cat(rest)
    assert data["_ou_steps"].flatten().tolist()[2:] == [0, 1, 2, 0, 1, 2]
    assert torch.equal(data["_ou_prev_noise"][3:5], data["next", "_ou_prev_noise"][2:4])


@pytest.mark.parametrize("kind", NOISES)
def test_the_schedule_is_linear_saved_and_exact_over_tiny_steps(kind):
    explore = kind(Bounded(-1, 1, (1,)), 1.0, 0.2, 10**9)
    name = "sigma" if kind is AdditiveGaussianModule else "eps"
    held = getattr(explore, name)
    explore.step(10**9 // 2)
    assert held.item() == pytest.approx(0.6)
    for _ in range(500):
        explore.step()  # each far below float32's resolution
    assert held.item() < 0.6 - 2e-7
    loaded = kind(Bounded(-1, 1, (1,)), 1.0, 0.2, 10**9)
    loaded.load_state_dict(explore.state_dict())
    loaded.step(10**9 // 2)
    assert getattr(loaded, name).item() == pytest.approx(0.2)


@pytest.mark.parametrize("kind", NOISES)
def test_only_the_random_exploration_type_explores(kind):
    explore = kind(Bounded(1, 2, (2,)))
    for mode in ExplorationType:
        with set_exploration_type(mode):
            out = explore(zeros(3, 2).set("action_pre_tanh", torch.zeros(3, 2)))
        assert out["action"].any() == (mode is ExplorationType.RANDOM)
        assert ("action_pre_tanh" in out) == (mode is not ExplorationType.RANDOM)


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("kind", NOISES)
def test_a_captured_policy_explores_as_an_eager_one(kind, compiled):
    name = "CartPole-v1" if kind is EGreedyModule else "Pendulum-v1"
    spec = GymEnv(name).action_spec
    if kind is EGreedyModule:
        steps = [QValueActor(nn.Linear(4, 2), spec=spec)]
    else:
        steps = [Actor(nn.Linear(3, 1)), TanhModule("action", spec=spec)]
    policy, runs = TensorDictSequential(*steps, kind(spec, annealing_num_steps=20)), []
    for compile in (False, True):
        own, env = copy.deepcopy(policy), SerialEnv(2, lambda: GymEnv(name, max_episode_steps=4))
        collector = Collector(
            env, own, frames_per_batch=12, total_frames=36, compile_policy=compile
        )
        collector.set_seed(0)
        torch.manual_seed(0)
        runs.append(torch.cat([(own[-1].step(12), batch)[1] for batch in collector], -1))
    assert 1 <= len(compiled) <= 2  # the first step has no state to read
    assert_same(*runs, rtol=1e-4, atol=1e-5)


def test_mistakes():
    with pytest.raises(ValueError, match="eps_end <= eps_init"):
        EGreedyModule(Categorical(2), eps_init=0.05)
    with pytest.raises(ValueError, match="use EGreedyModule"):
        AdditiveGaussianModule(Categorical(2))
    with pytest.raises(ValueError, match="a mask needs"):
        EGreedyModule(Unbounded(2), action_mask_key="legal")
    with pytest.raises(ValueError, match="does not end in the spec's"):
        AdditiveGaussianModule(Bounded(-1, 1, (2,)))(zeros(2, 1))
    with pytest.raises(ValueError, match="a mask of shape"):
        EGreedyModule(Categorical(2), action_mask_key="m")(zeros(2).set("m", torch.ones(2)))


def test_a_number_that_is_assigned_goes_into_the_same_tensor():
    module = EGreedyModule(Categorical(3))
    level = module.eps
    module.eps = 0.25
    assert module.eps is level
    assert level == 0.25

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.autograd import forward_ad
from toys import critic

from canter.envs import GymEnv, SerialEnv
from canter.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator
from canter.objectives.value import functional as F

BACKENDS = pytest.mark.parametrize("gradient", [False, True], ids=["numba", "torch"])
ESTIMATORS = {
    "gae": lambda **kwargs: GAE(lmbda=0.5, **kwargs),
    "td0": TD0Estimator,
    "td1": TD1Estimator,
    "td_lambda": lambda **kwargs: TDLambdaEstimator(lmbda=0.5, **kwargs),
}
EACH = pytest.mark.parametrize("name", ESTIMATORS)


def column(values, gradient=False):
    return torch.tensor(values).unsqueeze(-1).requires_grad_(gradient)


def forward_view(gamma, lmbda, value, next_value, reward, done, terminated):
    """GAE as a sum of TD errors, and the lambda-return as a mix of n-step returns."""
    advantages, returns = [], []
    for start in range(len(reward)):
        advantage = mix = rewards = 0
        discount = trace = 1
        for t in range(start, len(reward)):
            later = 0 if terminated[t] else gamma[t] * next_value[t]
            advantage = advantage + discount * trace * (reward[t] + later - value[t])
            rewards = rewards + discount * reward[t]
            last = done[t] or t == len(reward) - 1
            mix = mix + trace * (1 if last else 1 - lmbda) * (rewards + discount * later)
            if last:
                break
            discount, trace = discount * gamma[t], trace * lmbda
        advantages.append(advantage)
        returns.append(mix)
    return torch.stack(advantages), torch.stack(returns)


@BACKENDS
@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    time=st.integers(-3, 2),
    lmbda=st.sampled_from([0.0, 0.7, 1.0]),
    tensor_gamma=st.booleans(),
)
def test_scans_equal_the_forward_view(gradient, shape, time, lmbda, tensor_gamma):
    time = time % len(shape) - len(shape) * (time < 0)
    inputs = [torch.rand(shape, dtype=torch.float64, requires_grad=gradient) for _ in range(4)]
    gammas, value, next_value, reward = inputs
    gammas = gammas if tensor_gamma else torch.full_like(reward, 0.9)
    gamma = gammas if tensor_gamma else 0.9
    terminated = torch.rand(shape) < 0.2
    done = terminated | (torch.rand(shape) < 0.2)
    rest = (next_value, reward, done, terminated)

    def slow(lmbda):
        rows = [x.movedim(time, -1).reshape(-1, shape[time]) for x in (gammas, value, *rest)]
        found = [forward_view(row[0], lmbda, *row[1:]) for row in zip(*rows, strict=True)]
        moved = reward.movedim(time, -1).shape
        return [torch.stack(x).reshape(moved).movedim(-1, time) for x in zip(*found, strict=True)]

    advantage, target = F.generalized_advantage_estimate(gamma, lmbda, value, *rest, time_dim=time)
    ours = [
        advantage,
        target - value,
        F.td_lambda_return_estimate(gamma, lmbda, *rest, time_dim=time),
        F.td1_return_estimate(gamma, *rest, time_dim=time),
        F.td0_return_estimate(gamma, next_value, reward, terminated),
    ]
    expected = [slow(lmbda)[0], *slow(lmbda), slow(1)[1], slow(0)[1]]
    torch.testing.assert_close(ours, expected)
    if gradient:
        weights = torch.randn(5, *shape, dtype=torch.float64)
        torch.testing.assert_close(
            *(
                torch.autograd.grad(
                    (torch.stack(x) * weights).sum(), inputs, materialize_grads=True
                )
                for x in (ours, expected)
            )
        )


@EACH
@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_only_a_truncation_bootstraps_and_from_the_final_state(name, terminated, truncated, target):
    following = {
        "state_value": column([10.0, 7.0]),
        "reward": column([1.0, 0.0]),
        "done": column([True, False]),
        "terminated": column([terminated, False]),
        "truncated": column([truncated, False]),
    }
    batch = TensorDict(state_value=column([0.0, 100.0]), next=following, batch_size=[2])
    out = ESTIMATORS[name](gamma=0.9, value_network=None)(batch)
    assert out["value_target"][0].item() == pytest.approx(target)


@BACKENDS
@pytest.mark.parametrize("gamma", [0.9, torch.tensor(0.9), torch.full((3, 1), 0.9)])
@pytest.mark.parametrize("behind", [0.0, torch.nan])
def test_known_advantages_whatever_lies_behind_a_termination(gamma, gradient, behind):
    next_value = column([0.0, 10.0, behind], gradient)
    done, terminated = column([False, True, True]), column([False, False, True])
    advantage, _ = F.vec_generalized_advantage_estimate(
        gamma, 0.5, torch.zeros(3, 1), next_value, torch.ones(3, 1), done, terminated
    )
    assert advantage.flatten().tolist() == pytest.approx([5.5, 10, 1])
    if gradient:
        assert torch.autograd.grad(advantage.sum(), next_value)[0].isfinite().all()


def rollout():
    env = SerialEnv(3, lambda: GymEnv("CartPole-v1", max_episode_steps=7))
    data = env.rollout(10, break_when_any_done=False)
    return data.set(
        ("collector", "traj_ids"), torch.arange(3)[:, None] * 9 + (torch.arange(10) > 6)
    )


@EACH
def test_flattened_envs_are_kept_apart_by_their_ids(name):
    estimator, data = ESTIMATORS[name](gamma=0.9, value_network=critic()), rollout()
    flat = estimator(data.reshape(-1).clone())["advantage"]
    torch.testing.assert_close(flat, estimator(data)["advantage"].reshape(-1, 1))


@EACH
def test_time_is_found_by_its_name(name):
    estimator, data = ESTIMATORS[name](gamma=0.9, value_network=critic()), rollout()
    turned = estimator(data.permute(1, 0).clone())["advantage"]
    torch.testing.assert_close(turned, estimator(data)["advantage"].transpose(0, 1))


@EACH
@pytest.mark.parametrize("junk", [0, 1e9, torch.nan])
def test_padding_changes_nothing(name, junk):
    estimator, data = ESTIMATORS[name](gamma=0.9, value_network=critic()), rollout()
    short = estimator(data[:, :4].clone())
    data["collector", "mask"] = (torch.arange(10) < 4).expand(3, 10)
    for key in ("observation", ("next", "observation"), ("next", "reward")):
        data[key][:, 4:] = junk
    estimator(data)
    for key in ("advantage", "value_target"):
        torch.testing.assert_close(data[key][:, :4], short[key])
        assert not data[key][:, 4:].any()


def test_keys_agents_and_n_step_discounts():
    ones = torch.ones(2, 3, 1)
    agents = {"v": 8 * ones, "r": ones}
    batch = TensorDict(
        {
            ("agents", "v"): 0 * ones,
            "steps_to_next_obs": torch.tensor([1, 3]),
            "next": {"agents": agents, "done": column([False, False])},
        },
        [2],
    )
    estimator = TD0Estimator(gamma=0.5, value_network=None)
    estimator.set_keys(value=("agents", "v"), reward=("agents", "r"), advantage=("agents", "a"))
    assert estimator(batch)["agents", "a"].squeeze(-1).tolist() == [[5] * 3, [2] * 3]
    with pytest.raises(ValueError, match="already summed"):
        TD1Estimator(gamma=0.5, value_network=None).set_keys(value=("agents", "v"))(batch)
    with pytest.raises(TypeError, match='nearest is "reward"'):
        estimator.set_keys(rewards="r")


def test_gradients_are_optional_and_advantages_can_be_standardised():
    options = {"gamma": 0.9, "lmbda": 0.9, "value_network": critic()}
    plain = GAE(**options, average_gae=True)(rollout())["advantage"]
    assert not plain.requires_grad
    assert [plain.mean().item(), plain.std().item()] == pytest.approx([0, 1], abs=1e-5)
    assert GAE(**options, differentiable=True)(rollout())["advantage"].requires_grad


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"next_state_value": torch.zeros(3)}, r"next_state_value has shape \[3\]"),
        ({"done": torch.zeros(3, dtype=torch.bool)}, r"done has shape \[3\]"),
        ({"gamma": torch.ones(3)}, r"gamma has shape \[3\]"),
        ({"gamma": 99}, "gamma must be from 0 to 1"),
        ({"time_dim": 2}, "time_dim is 2"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    zeros = torch.zeros(3, 1)
    good = {"gamma": 0.9, "next_state_value": zeros, "reward": zeros, "done": zeros.bool()}
    with pytest.raises(ValueError, match=message):
        F.td1_return_estimate(**good | changes)


def test_other_devices_dtypes_and_vmap_take_the_torch_path():
    def estimate(x):
        return F.td1_return_estimate(0.5, x, x, torch.zeros_like(x, dtype=torch.bool))

    ones = torch.ones(2, 3, 1)
    assert estimate(ones.to("meta")).is_meta
    for out in (estimate(ones.bfloat16()), torch.vmap(estimate)(ones), estimate(ones)):
        assert out[1].flatten().tolist() == [1.875, 1.75, 1.5]


def test_a_plain_network_as_the_critic_is_told_what_it_needs():
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=torch.nn.Linear(4, 1))
    with pytest.raises(TypeError, match="wrap it in a ValueOperator"):
        gae(GymEnv("CartPole-v1").rollout(3))


@pytest.mark.parametrize("gamma", [0.0, 0.99, 1])
def test_td0_of_a_large_batch_equals_that_of_its_rows(gamma):
    next_value, reward = torch.randn(2, 1000, 40, 1).transpose(1, 2)
    next_value[:, ::3], next_value[:, 1::7], reward[:, ::5] = torch.nan, torch.inf, -torch.inf
    terminated, before = torch.rand(1, 1000, 1) < 0.5, next_value.clone()
    whole = F.td0_return_estimate(gamma, next_value, reward, terminated)
    pairs = zip(next_value, reward, strict=True)
    rows = [F.td0_return_estimate(gamma, *pair, terminated[0]) for pair in pairs]
    torch.testing.assert_close(whole, torch.stack(rows), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(next_value, before, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(whole[:, terminated[0]], reward[:, terminated[0]])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # forward mode, as it loads
def test_td0_of_a_large_batch_keeps_derivatives_and_can_be_mapped():
    value, reward = torch.randn(2, 40_000, 1)
    terminated = torch.rand(40_000, 1) < 0.5

    def td0(value):
        return F.td0_return_estimate(0.5, value, reward, terminated)

    assert torch.equal(torch.vmap(td0)(value[None])[0], td0(value))
    with forward_ad.dual_level():
        out = td0(forward_ad.make_dual(value, torch.ones_like(value)))
        assert torch.equal(forward_ad.unpack_dual(out).tangent, 0.5 * ~terminated)
    td0(value.requires_grad_()).sum().backward()
    assert torch.equal(value.grad, 0.5 * ~terminated)

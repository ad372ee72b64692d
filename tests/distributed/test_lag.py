"""The on-policy recipes' correction for lag, and the settings that turn it on."""

import pytest
import torch
from tensordict import TensorDict
from toys import discrete_actor

from canter._errors import UsageError
from canter.objectives.value import GAE
from canter.objectives.value._lagged import LaggedGAE, truncated_ratio
from canter.objectives.value.functional import vtrace_advantage_estimate
from canter.trainers import PPOConfig, PPOTrainer, Trainer, load_policy, resume


def steps():
    done, shape = torch.rand(3, 20, 1) < 0.2, (3, 20, 1)
    after = {"reward": torch.randn(shape), "state_value": torch.randn(shape), "done": done}
    after["terminated"] = done & (torch.rand(shape) < 0.5)
    return TensorDict(state_value=torch.randn(shape), next=after, batch_size=shape[:2])


def estimate(batch, lmbda, rho, has_ratio=False):
    lagged = LaggedGAE(0.9, lmbda, has_ratio)
    lagged.rho = rho
    return lagged(batch.clone()).select("advantage", "value_target")


def test_it_is_vtrace_at_lambda_1_and_gae_without_lag():
    batch, log_ratio = steps(), torch.randn(3, 20, 1)
    after = [batch["next", key] for key in ("state_value", "reward", "done", "terminated")]
    advantage, target = vtrace_advantage_estimate(
        0.9, log_ratio, log_ratio * 0, batch["state_value"], *after
    )
    rho = log_ratio.exp().clamp(max=1)
    for has_ratio, weight in [(False, 1), (True, rho)]:
        got = estimate(batch, 1.0, rho, has_ratio)
        torch.testing.assert_close(got["advantage"] * weight, advantage)
        torch.testing.assert_close(got["value_target"], target)
    expected = GAE(gamma=0.9, lmbda=0.7, value_network=None)(batch.clone())
    for key, value in estimate(batch, 0.7, torch.ones(3, 20, 1)).items():
        torch.testing.assert_close(value, expected[key])


@torch.no_grad()
def test_rho_compares_the_present_policy_with_the_one_that_acted():
    old, new = discrete_actor(), discrete_actor()
    batch = old(TensorDict(observation=torch.randn(3, 20, 4) * 5, batch_size=[3, 20]))
    then, now = batch["action_log_prob"], new.get_dist(batch.clone()).log_prob(batch["action"])
    rho = truncated_ratio(new, batch, torch.Size([3, 20, 1]))
    torch.testing.assert_close(rho[..., 0], (now - then).exp().clamp(max=1))
    assert rho.min() < 0.8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ray": {"address": "auto"}}, "needs num_workers"),
        ({"ray": {"max_lag": 1}}, "give ray.address"),
        ({"ray": {"address": "local"}}, "ray.address cannot be 'local'.*HOST:PORT"),
        ({"ray": {"resources": {"gpu": 1}}}, 'calls that resource "GPU"'),
        ({"ray": {"adress": "auto"}}, 'the nearest is "address"'),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(UsageError, match=message):
        PPOConfig(**settings)


@pytest.mark.parametrize(
    ("name", "env"), [("iql", "Pendulum-v1"), ("alphazero", "native/TicTacToe")]
)
def test_what_has_no_use_for_ray_refuses_it(name, env):
    with pytest.raises(UsageError, match=r"takes no num_workers|does not run on Ray"):
        Trainer(name, env, num_workers=1, ray={"address": "auto"})


def test_a_run_joins_the_cluster_that_it_names_only_if_trusted(tmp_path, reserved):
    address, run = reserved[1], tmp_path / "run"
    PPOTrainer("CartPole-v1", total_frames=32, frames_per_batch=32, out=run).train()
    text = (run / "config.yaml").read_text().replace("num_workers: 0", "num_workers: 1")
    (run / "config.yaml").write_text(text.replace("address: null", f"address: '{address}'"))
    load_policy(run)
    with pytest.raises(UsageError, match=f"would join the Ray cluster at {address}"):
        resume(run)
    for consent in ({"trust_code": True}, {"ray": {"address": address}}):
        with pytest.raises(UsageError, match=f"no Ray cluster at {address}"):
            resume(run, **consent)

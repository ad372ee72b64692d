import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from objectives.zoo import batch_for, call, make
from torch.testing import assert_close

from canter.objectives import ValueEstimators
from canter.objectives.value import GAE, VTrace
from canter.objectives.value.functional import vtrace_advantage_estimate


def slow(gamma, ratio, value, later, reward, done, terminated, rho_bar, c_bar):
    """The sum of equation 1, term by term."""
    steps, rho = len(reward), ratio.clamp(max=rho_bar)
    later = [0 if terminated[t] else later[t] for t in range(steps)]
    targets = []
    for start in range(steps):
        total, trace = value[start], 1
        for t in range(start, steps):
            total = total + trace * rho[t] * (reward[t] + gamma * later[t] - value[t])
            trace = trace * gamma * min(ratio[t], c_bar)
            if done[t]:
                break
        targets.append(total)
    ahead = [later[t] if done[t] or t == steps - 1 else targets[t + 1] for t in range(steps)]
    gains = [rho[t] * (reward[t] + gamma * ahead[t] - value[t]) for t in range(steps)]
    return torch.stack(gains), torch.stack(targets)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=7), st.floats(0.5, 2), st.floats(0.5, 2))
def test_it_equals_the_papers_sum(ends, rho_bar, c_bar):
    ends = torch.tensor(ends)[:, None]
    done, terminated = ends >= 3, ends == 4
    log_pi, log_mu, value, final, reward = torch.randn(5, *ends.shape).double()
    later = torch.cat([value[1:], final[-1:]]).where(~done, final).where(~terminated, torch.nan)
    data = (value, later, reward, done, terminated, rho_bar, c_bar)
    expected = slow(0.9, (log_pi - log_mu).exp(), *data)
    assert_close(vtrace_advantage_estimate(0.9, log_pi, log_mu, *data), expected)


@pytest.mark.parametrize("lag", [0, 1])
def test_the_module_scores_the_stored_actions(lag):
    loss = make("A2C").make_value_estimator(ValueEstimators.VTrace, gamma=0.9)
    batch = batch_for("A2C", (2, 5)).exclude("advantage").refine_names(None, "time")
    networks = {"actor_network": loss.actor_network, "value_network": loss.critic_network}
    now = loss.actor_network.log_prob(batch).detach()
    batch["action_log_prob"] = now + lag * torch.randn(2, 5)
    out = VTrace(gamma=0.9, **networks)(batch.copy())
    if lag:
        after = [out["next", key] for key in ("state_value", "reward", "done", "terminated")]
        logs = now[..., None], batch["action_log_prob"][..., None]
        expected = vtrace_advantage_estimate(0.9, *logs, out["state_value"], *after)
    else:
        plain = GAE(gamma=0.9, lmbda=1, value_network=loss.critic_network)(batch.copy())
        expected = plain["advantage"], plain["value_target"]
    assert_close((out["advantage"], out["value_target"]), expected)
    assert_close(dict(call(loss, batch)), dict(call(loss, out)))

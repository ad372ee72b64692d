import pytest
import torch
import vmas
from toys import assert_same

from canter.envs import VmasEnv, check_env_specs


def test_steps_are_vmass_own_and_the_limit_truncates():
    env, raw = VmasEnv("balance", num_envs=2, max_steps=3), vmas.make_env("balance", 2)
    check_env_specs(env)
    env.set_seed(5)
    steps = env.rollout(9)
    raw.reset(seed=5)
    for step in steps.unbind(1):
        seen, rewards, *_ = raw.step(list(step["agents", "action"].unbind(1)))
        assert step["next", "agents", "observation"].equal(torch.stack(seen, 1))
        assert step["next", "agents", "reward"][..., 0].equal(torch.stack(rewards, 1))
    assert steps["next", "truncated"].flatten().tolist() == [False, False, True] * 2
    assert not steps["next", "terminated"].any()


@pytest.mark.parametrize("scenario", ["navigation", "discovery", "simple_reference", "flocking"])
def test_a_state_goes_on_alike_in_another_env(scenario):
    first, second = (VmasEnv(scenario, num_envs=2, max_steps=4, seed=seed) for seed in (1, 2))
    action = first.full_action_spec.rand()

    def run(env, step):
        act = lambda td: td.update(action)  # noqa: E731
        return env.rollout(
            6, act, auto_reset=False, tensordict=step.clone(), break_when_any_done=False
        )

    step = first.step_mdp(run(first, first.reset())[:, -1])
    second.load_state_dict(first.state_dict())
    assert_same(run(first, step), run(second, step))

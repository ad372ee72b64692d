import numpy as np
import pytest
import torch
from adapter_checks import assert_paths_agree, assert_restores, needs_opengl, run

from canter._errors import UsageError
from canter.envs import DMControlEnv, check_env_specs
from canter.envs.libs.dm_control import _suite

SHORT = {"time_limit": 0.25}  # 10 of the walker's steps


def walker(**kwargs):
    return DMControlEnv("walker", "walk", task_kwargs=SHORT, **kwargs)


def test_a_task_matches_dm_control_and_its_time_limit_truncates():
    data = assert_paths_agree(walker, 25)
    raw = _suite().load("walker", "walk", SHORT | {"random": 0})
    seen = raw.reset()
    for step in data:
        np.testing.assert_array_equal(step["velocity"], seen.observation["velocity"])
        seen = raw.step(step["action"].numpy())
        for name, value in seen.observation.items():
            assert step["next", name].tolist() == np.atleast_1d(value).tolist()
        assert step["next", "reward"].item() == seen.reward
        seen = raw.reset() if seen.last() else seen
    assert data["next", "truncated"].flatten().nonzero().flatten().tolist() == [9, 19]
    assert not data["next", "terminated"].any()
    check_env_specs(walker())


def test_a_discount_of_zero_terminates_and_no_step_follows():
    env = walker()
    env.task.get_termination = lambda physics: 0.0
    data = env.rollout(5)
    assert (len(data), data["next", "terminated"], data["next", "truncated"]) == (1, True, False)
    with pytest.raises(UsageError, match="reset it before"):
        env.rand_step()


def test_a_task_restores():
    assert_restores(walker, 14, 20)


@needs_opengl
def test_pixels_come_from_the_camera():
    with walker(from_pixels=True, frame_skip=5, render_kwargs={"height": 48, "width": 64}) as env:
        data = run(env, 2)
        np.testing.assert_array_equal(data["next", "pixels"][-1], env.physics.render(48, 64, 0))
    assert not torch.equal(data["pixels"][0], data["pixels"][1])
    assert data["next", "done"].flatten().tolist() == [False, True]
    assert "velocity" in data


def test_an_unknown_task_names_the_nearest():
    with pytest.raises(UsageError, match='nearest is "cheetah-run"'):
        DMControlEnv("cheetah", "walk")

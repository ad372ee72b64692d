import cv2
import gymnasium
import numpy as np
import pytest
import torch
from adapter_checks import assert_restores, run

from canter.envs import GymEnv


@pytest.mark.parametrize(("kwargs", "frames"), [({}, 1), ({"frame_skip": 2}, 2)])
def test_a_game_gives_its_screen_and_skips_frames_once(kwargs, frames):
    env = GymEnv("ALE/Pong-v5", info_keys=["episode_frame_number"], **kwargs)
    data = env.rollout(3)
    assert data["next", "episode_frame_number"].tolist() == [frames, 2 * frames, 3 * frames]
    np.testing.assert_array_equal(data["next", "pixels"][-1], env.ale.getScreenRGB())


def test_preprocessing_matches_a_plain_version_and_leaves_rewards_alone():
    name = "ALE/SpaceInvaders-v5"
    kwargs = {"categorical_action_encoding": True, "info_keys": ["episode_frame_number"]}
    data = run(GymEnv(name, atari_preprocessing=True, **kwargs), 150)
    assert (data["pixels"].shape, data["pixels"].dtype) == ((150, 4, 84, 84), torch.uint8)
    assert data["next", "reward"].max() > 1

    def small(screen):
        return cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)

    raw = gymnasium.make(name, frameskip=1, obs_type="grayscale")
    noops = data["episode_frame_number"][0] - raw.reset(seed=0)[1]["episode_frame_number"]
    assert 1 <= noops <= 30
    stack = [small([raw.step(0)[0] for _ in range(noops)][-1])] * 4
    for step in data:
        np.testing.assert_array_equal(step["pixels"], stack[-4:])
        screens, rewards, *_ = zip(
            *(raw.step(step["action"].item()) for _ in range(4)), strict=True
        )
        stack.append(small(np.maximum(screens[2], screens[3])))
        assert step["next", "reward"] == sum(rewards)


@pytest.mark.parametrize("preprocessing", [False, True])
def test_a_game_with_sticky_actions_restores(preprocessing):
    # The limit counts the emulator's steps, which are single frames under the preprocessing.
    kwargs = {
        "atari_preprocessing": preprocessing,
        "max_episode_steps": 120 if preprocessing else 30,
    }
    assert_restores(lambda: GymEnv("ALE/Breakout-v5", frame_skip=4, **kwargs), 40, 45)


def test_two_frame_skips_are_refused():
    with pytest.raises(TypeError, match="frame_skip alone"):
        GymEnv("ALE/Pong-v5", atari_preprocessing=True, frameskip=4)

import sys

import pytest
import torch
from adapter_checks import assert_same, run

from canter._errors import MissingExtraError, UsageError
from canter.data import Categorical
from canter.envs import SerialEnv
from canter.envs.libs.registry import make_batched, make_env


@pytest.mark.parametrize(
    ("name", "keys", "batches"),
    [
        ("CartPole-v1", ["observation"], False),
        ("Taxi-v4", ["observation", "action_mask"], False),
        ("ALE/Pong-v5", ["pixels"], False),
        ("native/CartPole-v1", ["observation"], True),
        ("native/Pendulum-v1", ["observation"], True),
        ("dmc/cheetah-run", ["position", "velocity"], False),
        ("envpool/Pong-v5", ["pixels"], True),
        ("pettingzoo/mpe2.simple_spread_v4", [("agent", "observation"), ("agent", "mask")], False),
    ],
)
def test_every_family_of_names(name, keys, batches):
    env, batch = make_env(name), make_batched(name, 2)
    data = run(env, 3)
    assert (env.observation_keys, data.shape) == (keys, (3,))
    action = env.full_action_spec[env.action_key]
    assert isinstance(action, Categorical) or action.dtype.is_floating_point
    if keys == ["pixels"]:
        assert (data["pixels"].shape, data["pixels"].dtype) == ((3, 4, 84, 84), torch.uint8)
    assert (batch is not None) == batches
    if batches:
        assert run(batch, 3).shape == (2, 3)
        assert batch.observation_spec_unbatched == env.observation_spec


@pytest.mark.parametrize("family", ["", "native/", "envpool/"])
def test_keywords_reach_the_simulator(family):
    def make():
        return make_env(f"{family}Pendulum-v1", max_episode_steps=4)

    assert len(make().rollout(9)) == 4
    assert_same(run(SerialEnv(2, make), 9), run(SerialEnv(2, make), 9, general=True))
    with pytest.raises(TypeError, match="gravty"):
        make_env(f"{family}Pendulum-v1", gravty=1)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("cartpole-v1", "CartPole-v1"),
        ("ALE/Pog-v5", "ALE/Pong-v5"),
        ("native/CartPole", "native/CartPole-v1"),
        ("nativ/CartPole-v1", "native/CartPole-v1"),
        ("dmc/cheetah_run", "dmc/cheetah-run"),
        ("dm_control/cheetah-run", "dmc/cheetah-run"),
        ("envpool/Pong", "envpool/Pong-v5"),
        ("pettingzoo/mpe2.simple_spread_v3", "pettingzoo/mpe2.simple_spread_v4"),
    ],
)
def test_an_unknown_name_gets_one_line_with_the_nearest(name, nearest):
    with pytest.raises(UsageError) as error:
        make_env(name)
    assert str(error.value) == f'unknown env "{name}"; the nearest is "{nearest}"'


def test_a_pettingzoo_name_imports_no_other_module(tmp_path, monkeypatch):
    (tmp_path / "planted_v0.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match="unknown env"):
        make_env("pettingzoo/planted_v0")
    assert "planted_v0" not in sys.modules


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("ALE/Pong-v5", "cv2", "atari"),
        ("dmc/cheetah-run", "dm_control.suite", "dm-control"),
        ("envpool/Pong-v5", "envpool", "envpool"),
        ("pettingzoo/mpe2.simple_v3", "mpe2", "pettingzoo"),
    ],
)
def test_a_missing_extra_is_named(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"\[{extra}\]"):
        make_env(name)

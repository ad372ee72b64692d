import os
import threading

import gymnasium
import pytest
import torch
from toys import Counting, Drift, assert_same, counting, general, seeded

from canter._errors import UsageError
from canter._workers.pool import usable_cores
from canter.envs import (
    GymEnv,
    GymWrapper,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNorm,
    check_env_specs,
)

pytestmark = pytest.mark.processes


def pendulum(g):
    return TransformedEnv(GymEnv("Pendulum-v1", g=g), StepCounter(int(g))).append_transform(
        VecNorm()
    )


@pytest.mark.parametrize(
    ("make", "arguments"), [(pendulum, [{"g": g} for g in (3.0, 5.0, 9.0)]), (Drift, None)]
)
def test_it_gives_the_data_of_a_serial_env(make, arguments):
    serial = SerialEnv(3, make, create_env_kwargs=arguments)
    with ParallelEnv(3, make, create_env_kwargs=arguments) as parallel:
        for mode in ({}, {"break_when_any_done": False}, {"break_when_all_done": True}):
            for run in (type(serial).rollout, general):
                assert_same(run(seeded(parallel), 20, **mode), run(seeded(serial), 20, **mode))
        for env in (serial, parallel):
            env.eval()
        assert_same(seeded(parallel).rollout(20), seeded(serial).rollout(20))
        assert parallel.training is False
        check_env_specs(parallel)
        parallel.load_state_dict(serial.state_dict())
        assert_same(parallel.reset(), serial.reset())


def test_local_classes_and_registrations_work_and_calls_are_forwarded():
    class Local(Counting):
        @property
        def pid(self):
            return os.getpid()

    gymnasium.register("Local-v0", lambda: Local(2))
    try:
        env = ParallelEnv(4, [lambda: GymWrapper(Local(2)), lambda: GymEnv("Local-v0")] * 2)
    finally:
        del gymnasium.registry["Local-v0"]
    with env:
        assert len(set(env.pid) - {os.getpid()}) == min(4, usable_cores())
        assert env.set_length(length=3) == env.length == [3] * 4
        assert not hasattr(env, "nothing")
        with pytest.raises(TypeError, match="set_length"):
            env.set_length()
        data = env.rollout(9)
    assert data["next", "observation"][3].flatten().tolist() == [1, 2, 3]
    with pytest.raises(UsageError, match="closed"):
        env.reset()


def test_an_ordinary_step_pickles_nothing(monkeypatch):
    with ParallelEnv(2, counting, num_processes=1) as env:
        monkeypatch.setattr(
            "canter._workers.channel.Channel.send", lambda *_: pytest.fail("pickled")
        )
        data = env.rollout(12, break_when_any_done=False)
    assert torch.equal(data["next", "done"].sum((1, 2)), torch.tensor([2, 2]))


def test_what_cannot_be_sent_is_explained():
    lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot send this to a worker"):
        ParallelEnv(1, lambda: lock)

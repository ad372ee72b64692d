"""TorchRL's module paths and keywords, as scripts use them."""

import importlib
import re

import pytest
import torch
from toys import ROOT, critic

import canter.data
from canter._errors import UsageError
from canter._torchrl.keywords import TUNING
from canter._torchrl.paths import PATHS
from canter.collectors import Collector
from canter.envs import GymEnv, SerialEnv, set_gym_backend
from canter.objectives.value import GAE
from canter.record.loggers import generate_exp_name, get_logger


def test_every_path_leads_to_canters_own_objects():
    for path, homes in PATHS.items():
        view, home = importlib.import_module(path), importlib.import_module(homes[0])
        names = [name for name in getattr(home, "__all__", ()) if name in vars(view)]
        assert all(getattr(view, name) is getattr(home, name) for name in names)
    from canter._utils import timeit
    from canter.data.tensor_specs import Bounded

    assert (Bounded, timeit) == (canter.data.Bounded, canter.record.timeit)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("canter.data.tensor_spec")


def test_the_manual_lists_the_ignored_keywords():
    page = (
        (ROOT / "docs/torchrl.md").read_text("utf-8").partition("### Keywords that are ignored")[2]
    )
    rows = re.findall(r"(?m)^\| (.+) \| (`.+) \|$", page.partition("\n#")[0])
    assert {owner: " ".join(re.findall(r"`(\w+)`", names)) for owner, names in rows} == TUNING


def test_a_keyword_that_tunes_changes_nothing_and_any_other_is_refused():
    env = SerialEnv(2, lambda: GymEnv("CartPole-v1"), serial_for_single=True, use_buffers=False)
    batch, net = Collector(env, frames_per_batch=40, trust_policy=True).next(), critic()
    plain, tuned = (
        GAE(gamma=0.9, lmbda=0.5, value_network=net, **options)(batch.copy())["advantage"]
        for options in ({}, {"shifted": True, "vectorized": False})
    )
    assert plain.equal(tuned)
    with pytest.raises(TypeError, match="average_rewards"):
        GAE(gamma=0.9, lmbda=0.5, value_network=net, average_rewards=True)
    with pytest.raises(TypeError, match="shifted"):
        Collector(GymEnv("CartPole-v1"), frames_per_batch=40, shifted=True)


def test_only_gymnasium_is_a_backend():
    assert set_gym_backend("gym")(lambda: GymEnv("CartPole-v1"))().action_spec.n == 2
    with pytest.raises(UsageError, match="gymnasium"):
        set_gym_backend("brax")


def test_a_logger_by_name_goes_on_with_its_log(tmp_path):
    assert generate_exp_name("a", "b") != generate_exp_name("a", "b")
    assert get_logger("", tmp_path, "trial") is None
    logger = get_logger("csv", tmp_path, "trial")
    metrics = {"return": torch.tensor([1.0, 4]), "length": torch.empty(0), "loss": None}
    logger.with_prefix("train").log_metrics(metrics, 10)
    logger.flush()
    later = get_logger("csv", "elsewhere", "other", state_dict=logger.state_dict())
    later.log_scalar("train/return", 3, 20)
    later.flush()
    assert later.experiment.log_dir == str(tmp_path / "trial")
    (file,) = tmp_path.rglob("*.csv")
    assert file.read_text().split() == ["10,2.5", "20,3"]
    with pytest.raises(UsageError, match='nearest is "tensorboard"'):
        get_logger("tensorbord", tmp_path, "trial")

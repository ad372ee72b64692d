import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from toys import ROOT

from canter._errors import UsageError
from canter.checkpoint import (
    Checkpoint,
    GlobalRNGState,
    RunCheckpointer,
    resolve_checkpoint_path,
    resume_config,
)
from canter.collectors import Collector
from canter.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from canter.envs import GymEnv

SAVED = ROOT / "tests/fixtures/checkpoint-v1"


def script(folder, batches, resume=None):
    """Returns its network, which fits the reward to the observation."""
    torch.manual_seed(0)
    net, progress = nn.Linear(3, 1), {"batches": 0}
    collector = Collector(GymEnv("Pendulum-v1"), frames_per_batch=10)
    collector.set_seed(0)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(25), batch_size=4)
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    parts = {"net": net, "optimizer": optimizer, "collector": collector, "replay_buffer": buffer}
    checkpoint = Checkpoint(**parts, progress=progress, rng=GlobalRNGState())
    saver = RunCheckpointer(checkpoint, directory=folder, interval=1, resume_path=resume)
    assert saver.restore() == bool(resume)
    while progress["batches"] < batches:
        buffer.extend(collector.next())
        rows = buffer.sample()
        (
            net(rows["observation"]) - rows["next", "reward"] + torch.randn(())
        ).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
        progress["batches"] += 1
        saver.save(progress["batches"])
    return net


def test_a_script_goes_on_to_the_same_weights(tmp_path):
    script(folder := tmp_path / "b", 3)
    (folder / "checkpoint-000000000009").mkdir()  # a kill came before its file
    assert resolve_checkpoint_path(folder).name == "checkpoint-000000000003"
    with pytest.raises(UsageError, match="resume from that"):
        script(folder, 6)
    assert script(folder, 6, resume=folder).weight.equal(script(tmp_path / "a", 6).weight)
    assert sorted(x.name[-1] for x in (tmp_path / "a").iterdir()) == ["5", "6"]


def test_what_a_save_lacks_is_named_and_nothing_is_half_loaded(tmp_path):
    Checkpoint(progress={"frames": 1}).save(tmp_path)
    progress = {"frames": 2}
    with pytest.raises(UsageError, match="lacks net; it has progress"):
        Checkpoint(progress=progress, net=nn.Linear(1, 1)).load(tmp_path)
    assert progress == {"frames": 2}
    with pytest.raises(TypeError, match="could not be restored"):
        Checkpoint(frames=3)


def test_a_saved_config_wins_but_for_the_commands_overrides(tmp_path):
    Checkpoint(config={"optim": {"lr": 0.1, "batch": 8}}).save(tmp_path)
    given = OmegaConf.create({"optim": {"lr": 0.5, "batch": 64}})
    assert resume_config(given, tmp_path, overrides=["optim.lr=0.5"]).optim == {
        "lr": 0.5,
        "batch": 8,
    }


def test_a_checkpoint_of_version_1_opens():
    net, progress, buffer = nn.Linear(2, 1), {}, ReplayBuffer(storage=LazyTensorStorage(4))
    Checkpoint(net=net, progress=progress, buffer=buffer).load(SAVED)
    assert (net.weight.tolist(), progress, buffer[:].tolist()) == (
        [[1, 2]],
        {"frames": 7},
        [0, 1, 2],
    )

import pytest
from toys import ROOT

from canter.experiments import _progress, sweep

pytestmark = pytest.mark.ray


def test_trials_come_home_from_a_cluster_that_loses_a_node(cluster, tmp_path, monkeypatch):
    nodes, started = [cluster.add_spare()], _progress.Progress.started

    def start(progress, trial):
        started(progress, trial)
        if len(progress._running) == 3 and nodes:
            cluster.remove_node(nodes.pop())

    env, seeds = f"{ROOT}/examples/my_env.py:MyEnv", [0, 1, 2, 3]
    options = {
        "total_frames": 256,
        "num_envs": 2,
        "hidden": 4,
        "eval_episodes": 1,
        "progress": False,
    }
    here = sweep("ppo", env, seeds=seeds, out=tmp_path / "a", workers=1, **options)
    monkeypatch.setattr(_progress.Progress, "started", start)
    there = sweep(
        "ppo", env, seeds=seeds, out=tmp_path / "b", ray=cluster.address, workers=3, **options
    )
    assert not nodes
    for name in ("policy.safetensors", "config.yaml", "evaluation.json"):
        files = [[(own.folder / name).read_bytes() for own in results] for results in (here, there)]
        assert files[0] == files[1]

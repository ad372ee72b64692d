import os
import subprocess
import sys
from pathlib import Path

import pytest
from toys import ROOT

from canter._errors import UsageError
from canter.trainers import load_policy, resume


def test_two_ranks(tmp_path):
    """The checks are in on_each_rank.py, so that they share one start of the processes."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    loopback["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        f"--rdzv-endpoint={tmp_path / 'rendezvous'}",
        *(Path(__file__).with_name("on_each_rank.py"), tmp_path),
    ]
    env = os.environ | loopback | {"PYTHONPATH": path}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("trained for 256 frames") == done.stdout.count("mean return") == 1
    (run,) = (tmp_path / "runs").iterdir()
    assert load_policy(run) is not None
    with pytest.raises(UsageError, match="under torchrun with 2 processes"):
        resume(run)

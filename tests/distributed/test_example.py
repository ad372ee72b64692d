import os
import subprocess
import sys

import pytest
from toys import ROOT


@pytest.mark.ray
def test_the_example_starts_its_own_ray_and_trains():
    command = [sys.executable, ROOT / "examples/cluster.py", "--workers=1", "--frames=128"]
    env = os.environ | {"RAY_worker_niceness": "0"}  # or the other tests starve its worker
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > 8  # no episode is shorter

import subprocess
import sys

import pytest
from toys import ROOT, TRAINERS


@pytest.mark.processes
def test_every_algorithm_trains_resumes_and_loads_on_a_device_without_float64(tmp_path):
    command = [sys.executable, ROOT / "tests/simulated_device.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {name.partition("-")[0] for name in done.stdout.split()[1::2]} == TRAINERS.keys()

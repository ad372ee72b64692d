import os
import secrets
import signal
import socket
import tempfile
from pathlib import Path

import pytest

# Without these, and the file in HOME below, Ray contacts a public DNS server, cloud metadata
# addresses and its makers' statistics server. It reads the first as it is imported.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = ""
collect_ignore = ["on_each_rank.py"]  # a script for torchrun
TOKEN = secrets.token_hex(32)  # Ray reads it once in a process
NODE = {
    "node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "dashboard_agent_listen_port": 0,
}


@pytest.fixture(scope="module")
def scratch_home():
    # pytest's own folders have paths too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        for name, value in {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_TOKEN": TOKEN}.items():
            patch.setenv(name, value)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield home


@pytest.fixture
def reserved(scratch_home):
    """A loopback socket of our own, and its address."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        yield server, f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture(scope="module")
def cluster(scratch_home):
    """A head with two CPUs. Its folder and ports are its own, so several can run at once."""
    import ray
    from ray.cluster_utils import Cluster

    from canter._workers.cluster import join

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "ray was imported too early"
    # By default Ray lowers the priority of its workers, which the other tests would then starve.
    quick = {"health_check_period_ms": 500, "enable_worker_prestart": False, "worker_niceness": 0}
    cluster, on_sigterm = Cluster(), signal.getsignal(signal.SIGTERM)
    try:
        cluster.add_node(num_cpus=2, no_monitor=True, _system_config=quick, **NODE)
        cluster.add_spare = lambda: cluster.add_node(num_cpus=1, **NODE)
        join(cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
        signal.signal(signal.SIGTERM, on_sigterm)  # each node has put its own there

"""The pool alone, whose workers start at once because they import no torch."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from canter._errors import WorkerError
from canter._workers import pool as pools
from canter._workers.pool import Pool

pytestmark = [
    pytest.mark.processes,
    pytest.mark.skipif(sys.platform != "linux", reason="these tests use Linux's signals"),
]


def pool_of(*actions):
    """A worker for each action, which it takes at a ping."""

    class Server:
        def __init__(self, host, action):
            self.ping, self.close = lambda: action(host), lambda: None

    return closing(Pool(Server, lambda index: (actions[index],), [[]] * len(actions), 300, 0))


@pytest.mark.parametrize("spins", [True, False])
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda host: 1 / 0, r"(?s)worker 1 raised.*ZeroDivisionError"),
        (lambda host: os._exit(3), "worker 1 exited with status 3"),
        (lambda host: signal.raise_signal(signal.SIGRTMIN + 1), r"killed by signal \d+"),
    ],
)
def test_a_failed_ping_is_reported_whether_the_parent_spins_or_sleeps(
    action, message, spins, monkeypatch
):
    monkeypatch.setattr(pools, "SPIN_SECONDS", 300)  # so the failure comes during the spin
    with pool_of(lambda host: None, action) as pool:
        pool._spin_for_pings = spins
        with pytest.raises(WorkerError, match=message):
            pool.results(pool.ping(pool.workers))


def test_a_ping_to_a_worker_that_is_gone_fails_each_time():
    with pool_of(lambda host: None) as pool:
        pool.workers[0].process.kill()
        pool.workers[0].process.wait()
        for _ in range(2):
            pool.wait(tickets := pool.ping(pool.workers))
            assert "SIGKILL" in str(tickets[0].error)


def test_a_timeout_names_the_limit_that_applied(monkeypatch):
    with pool_of(lambda host: threading.Event().wait()) as pool:
        monkeypatch.setattr(pools, "PATIENT_TIMEOUT", 0.2)
        pool.workers[0].timeout, pool.workers[0].started = 0.1, False
        with pytest.raises(WorkerError, match=r"within 0\.2 s"):
            pool.results(pool.ping(pool.workers))


ON_A_TERMINAL = """
import fcntl, termios
from canter._workers.pool import Pool

fcntl.ioctl(1, termios.TIOCSCTTY, 0)
settings = termios.tcgetattr(1)
settings[3] |= termios.TOSTOP
termios.tcsetattr(1, termios.TCSANOW, settings)
Pool(lambda host: print("hello", flush=True), lambda index: (), [[]], 300, 0)
"""


def test_a_terminal_that_stops_background_jobs_lets_a_worker_print():
    ours, theirs = os.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb", 0) as terminal:
        command = [sys.executable, "-c", ON_A_TERMINAL]
        subprocess.run(command, stdout=terminal, start_new_session=True, check=True, timeout=120)
        assert screen.readline().strip() == b"hello"

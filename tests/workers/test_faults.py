"""Real processes that raise, die and hang."""

import ctypes
import gc
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import ROOT, faulty

from canter._errors import WorkerError
from canter.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from canter.envs import ParallelEnv

pytestmark = [
    pytest.mark.processes,
    pytest.mark.skipif(sys.platform != "linux", reason="these tests read /proc"),
]
PIDFD_OPEN = 434  # the system call's number; conda's Python has no `os.pidfd_open`
FAULTS = {
    "raise": r"(?s)worker 1 raised.*toys.py.*ZeroDivisionError: the simulator broke",
    "die": "worker 1 was killed by SIGKILL",
    "hang": r"(?s)worker 1 timed out.*toys.py\", line \d+ in step",
    "shape": r'(?s)worker 1 raised.*"observation" with shape \[2\]',
}


def start(kind, fault, at, marker=None, **options):
    """A collector of 4 steps a batch, whose second env goes wrong, and its pool."""
    options |= {
        "create_env_kwargs": [{"fault": None}, {"fault": fault, "at": at, "marker": marker}]
    }
    options |= {"timeout": 3} if fault == "hang" else {}
    if kind == "env":
        env = ParallelEnv(2, faulty, num_processes=2, **options)
        return Collector(env, frames_per_batch=8), env._pool
    make, frames = (MultiSyncCollector, 8) if kind == "sync" else (MultiAsyncCollector, 4)
    collector = make([faulty] * 2, frames_per_batch=frames, **options)
    return collector, collector._pool


def shared_files():
    gc.collect()
    links = (os.path.realpath(file) for file in Path("/proc/self/fd").iterdir())
    return sum("memfd:canter" in link for link in links)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [*(("env", fault) for fault in FAULTS), ("sync", "raise"), ("sync", "die"), ("async", "hang")],
)
def test_the_parent_raises_and_nothing_is_left(kind, fault):
    collector, pool = start(kind, fault, at=6)
    processes = [worker.process for worker in pool.workers]
    with pytest.raises(WorkerError, match=FAULTS[fault]):
        list(map(len, collector))
    assert pool.closed
    assert None not in [process.poll() for process in processes]


@pytest.mark.parametrize(("kind", "fault"), [("env", "die"), ("sync", "hang"), ("async", "raise")])
def test_a_replaced_worker_truncates_its_episode_and_collection_goes_on(kind, fault, tmp_path):
    collector, _ = start(kind, fault, at=5, marker=tmp_path / "broke", restart_workers=1)
    rows = []

    def collect():
        # Until the replacement has given a whole batch more.
        while sum(not row["collector", "mask"].all() for row in rows) < 1:
            rows.append(collector.next().reshape(-1))
        newest = max(row["collector", "traj_ids"].max() for row in rows[-1:])
        while (batch := collector.next().reshape(-1))["collector", "traj_ids"].max() < newest:
            rows.append(batch)
        rows.append(batch)

    with collector, pytest.warns(UserWarning, match="replacing a worker, because worker 1"):
        collect()
    data = torch.cat(rows)
    real, ids = data["collector", "mask"], data["collector", "traj_ids"]
    lost = data[ids == ids[~real]]
    assert lost["observation"].flatten().tolist() == [0, 1, 2, 3, 4]
    assert lost["next", "reward"].flatten().tolist() == [1, 1, 1, 1, 0]
    assert lost["next", "truncated"].flatten().tolist() == [False] * 4 + [True]
    assert not lost["next", "terminated"].any()
    assert (data["next", "observation"] - data["observation"])[real].eq(1).all()
    for own in ids.unique():
        assert data[ids == own]["observation"].flatten().diff().eq(1).all()
    assert (ids > ids[~real]).any()


@pytest.mark.parametrize("kind", ["env", "sync"])
def test_a_worker_that_died_while_idle_does_not_fail_a_save(kind):
    collector, pool = start(kind, None, at=0, restart_workers=1)
    with collector:
        collector.next()
        pool.workers[1].process.kill()
        with pytest.warns(UserWarning, match="replacing"):
            collector.state_dict()
        batch = collector.next()
    assert batch["collector", "mask"].tolist() == [[True] * 4, [False, True, True, True]]
    assert batch["observation"][1, 0] == 4


def test_restarts_run_out():
    collector, pool = start("env", "raise", at=2, restart_workers=1)
    with pytest.warns(UserWarning, match="replacing"), pytest.raises(WorkerError, match="broke"):
        collector.next()
    assert pool.closed


def test_a_long_batch_of_quick_steps_is_no_hang():
    def slow(td):
        select.select([], [], [], 0.05)
        return td.set("action", torch.zeros(1))

    with MultiSyncCollector(
        [lambda: faulty(None)], slow, frames_per_batch=80, timeout=3
    ) as collector:
        assert collector.next().shape == (1, 80)


SCRIPT = """
from toys import faulty
from canter.collectors import MultiAsyncCollector
from canter.envs import ParallelEnv

class Unguarded:  # defined in the main script, which has no guard
    def __call__(self):
        return faulty("hang", at=1)

source = {}
print(*(worker.process.pid for worker in source._pool.workers), flush=True)
source.rollout(9) if hasattr(source, "rollout") else source.next()
"""
SOURCES = {
    "env": "ParallelEnv(2, Unguarded(), num_processes=2)",
    "async": "MultiAsyncCollector([Unguarded()] * 2, frames_per_batch=4)",
}


def run_script(folder, text):
    (folder / "script.py").write_text(text)
    return subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.parametrize(("kind", "how"), [("env", signal.SIGKILL), ("async", signal.SIGINT)])
def test_stuck_workers_end_with_their_parent(tmp_path, kind, how):
    with run_script(tmp_path, SCRIPT.format(SOURCES[kind])) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        handles = [ctypes.CDLL(None).syscall(PIDFD_OPEN, pid, 0) for pid in pids]
        maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
        assert "hanging" in parent.stdout.readline()
        parent.send_signal(how)
        for handle in handles:
            assert select.select([handle], [], [], 60)[0] == [handle]
            os.close(handle)
        assert parent.wait() == -how
    # Memory without a name cannot outlive the processes that hold it.
    assert len(pids) == 2
    assert "/memfd:canter (deleted)" in maps
    assert "/dev/shm" not in maps


def test_a_module_that_starts_workers_on_import_is_told_what_to_add(tmp_path):
    (tmp_path / "eager.py").write_text(
        "from toys import counting\nfrom canter.envs import ParallelEnv\n"
        "def make():\n    return counting()\nParallelEnv(1, make)\n"
    )
    with run_script(tmp_path, "import eager") as parent:
        assert 'if __name__ == "__main__"' in parent.communicate()[1]
    assert parent.returncode == 1


def test_ctrl_c_in_a_step_leaves_a_usable_env_and_closing_frees_its_memory(monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    before = shared_files()
    with ParallelEnv(2, lambda: faulty(None), num_processes=1) as env:
        # While the parent spins, and while it sleeps.
        for spins, place, first in [
            (True, (os, "sched_yield"), 101),
            (False, (env._pool, "wait"), 301),
        ]:
            root, env._pool._spin_for_pings = env.reset(), spins
            monkeypatch.setattr(*place, interrupt)
            with pytest.raises(KeyboardInterrupt):
                env.rand_step(root)
            seen = env.rollout(3)["next", "observation"][0].flatten().tolist()
            assert seen == [first, first + 1, first + 2]
        assert shared_files() > before
    assert shared_files() <= before

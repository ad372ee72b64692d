"""Jobs that the tests run in real subprocesses. Arguments arrive pickled on standard input."""

import contextlib
import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
from pathlib import Path

import cloudpickle
import torch
from data.replay_buffers.steps import assert_same, assert_whole, episodes, make

import canter.data as cd


@contextlib.contextmanager
def running(job, *arguments):
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__, job.__name__], env=environment, **pipes) as p:
        try:
            cloudpickle.dump(arguments, p.stdin)
            p.stdin.flush()
            yield p
        finally:
            p.kill()


def count_calls(function, die_at=None):
    """Run `function`, and count its calls and returns. At number `die_at`, SIGKILL strikes."""
    counter = itertools.count()

    def hook(*event):
        if next(counter) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(hook)
    function()
    sys.setprofile(None)
    return next(counter)


def die_during(function, moment):
    if (pid := os.fork()) == 0:
        try:
            count_calls(function, moment)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


def write(buffers, first, count):
    print("ready", flush=True)
    sys.stdin.readline()
    for episode in range(first, first + count):
        for buffer in buffers:
            buffer.extend(episodes(5, first=episode))


def kill_writers(buffers):
    for buffer in buffers:
        print(*sorted(lengths_after_kills(buffer)))


def lengths_after_kills(buffer, stride=7):
    """Kill a writer at moments all through a write, and check the buffer after each."""
    lengths = set()
    for turn in itertools.count():
        for episode in range(4):  # fills the ring, and any gap in it
            buffer.extend(episodes(5, first=5 * turn + episode))
        data = episodes(5, first=5 * turn + 4)
        if not die_during(lambda data=data: buffer.extend(data), turn * stride):
            break
        lengths.add(len(buffer))
        assert_whole(buffer.sample(200), buffer.sampler)
        assert_whole(buffer[:])
    return lengths


def kill_savers(folder):
    """Kill 20 saves over an older one. Print which of the two each left."""
    buffers = {name: make(300, sampler="prioritized") for name in ("old", "new")}
    buffers["old"].extend(episodes(200, width=4000))
    buffers["new"].extend(episodes(200, 200, first=1, width=4000))
    states = {name: buffer.state_dict() for name, buffer in buffers.items()}
    calls = [count_calls(lambda: buffers["new"].dumps(folder)) for _ in range(2)][-1]
    rng = random.Random(0)
    # The rename comes near the end, so some of the moments are drawn from there.
    for moment in rng.sample(range(calls - 60), 14) + rng.sample(range(calls - 60, calls - 5), 6):
        buffers["old"].dumps(folder)
        assert len(os.listdir(folder)) == 1  # what the killed save left is gone
        assert die_during(lambda: buffers["new"].dumps(folder), moment)
        loaded = make(300, sampler="prioritized")
        loaded.loads(folder)
        name = "old" if len(loaded) == 200 else "new"
        assert_same(loaded.state_dict(), states[name])
        print(name)


def peak_of_a_save(folder):
    """Print the growth in peak resident memory during a save, over the rows' size."""

    def status(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    data = episodes(100, width=10_000)
    for buffer in make(1000), cd.ReplayBuffer():
        for _ in range(10):
            buffer.extend(data)
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        buffer.dumps(folder)
        print((status("VmHWM") - before) / (10 * data.bytes()))


def own_buffers(scratch):
    """Share two buffers, and wait to be killed."""
    storages = cd.LazyTensorStorage(9), cd.LazyMemmapStorage(9, scratch_dir=scratch)
    buffers = [cd.ReplayBuffer(storage=storage).share(torch.ones(2)) for storage in storages]
    print(cloudpickle.dumps(buffers).hex(), flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    globals()[sys.argv[1]](*pickle.load(sys.stdin.buffer))

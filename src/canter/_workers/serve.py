"""A worker's own program: it builds one object, and calls its methods as the parent asks."""

import contextlib
import faulthandler
import gc
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
from typing import Any

from canter._workers.channel import PING, Channel, wait_readable
from canter._workers.memory import Shared

LOADING = "CANTER_WORKER_LOADING"  # set while a worker imports the user's modules


class Host:
    """What the object in a worker gets from it."""

    def __init__(self, channel: Channel, memories: list[Shared], pulse: Shared) -> None:
        self.memories = memories
        self.server: Any = None
        self._channel, self._poller = channel, select.poll()
        self._poller.register(channel.descriptor, select.POLLIN)
        self._pulse = memoryview(pulse.view(8)).cast("q")

    def beat(self) -> None:
        """Show that a long call is getting on, and answer any call that has come meanwhile."""
        self._pulse[0] = abs(self._pulse[0]) + 1
        if self._poller.poll(0):
            self._answer()

    def be_patient(self, patient: bool) -> None:
        """Say that something slow, such as compiling, starts or ends. It is no hang."""
        self._pulse[0] = (abs(self._pulse[0]) + 1) * (-1 if patient else 1)

    def serve(self) -> None:
        while True:
            wait_readable(self._poller, None)
            self._answer()

    def _answer(self) -> None:
        channel = self._channel
        try:
            channel.read()
        except EOFError:
            raise SystemExit from None
        for data in channel.messages():
            number = None
            try:
                if data is PING:
                    self.server.ping()
                    channel.ping()
                    continue
                number, call = pickle.loads(data)
                channel.send((number, True, self._call(call)))
            except Exception as error:
                channel.send((number, False, (portable(error), traceback.format_exc())))

    def _call(self, call: bytes) -> object:
        os.environ[LOADING] = "1"
        try:
            target, arguments = pickle.loads(call)
        finally:
            del os.environ[LOADING]
            if self.server is None:  # what has been imported stays, so it need never be searched
                gc.freeze()
                gc.enable()
        if isinstance(target, str):
            return getattr(self.server, target)(*arguments)
        self.server = target(self, *arguments)
        return None


def portable(error: Exception) -> Exception | None:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return None


def _die_with_parent(lifeline: int) -> None:
    """End this process, and any that it started, when the parent's end of the pipe closes."""
    if sys.platform == "linux":  # the kernel does it, even while a simulator holds the GIL
        import fcntl

        signal.signal(signal.SIGIO, signal.SIG_DFL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    gc.disable()  # until the first call has imported torch, which is quicker so
    descriptors = [int(argument) for argument in sys.argv[1:]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    connection, lifeline, log, pulse, *memories = descriptors
    _die_with_parent(lifeline)
    for stop in (signal.SIGTTIN, signal.SIGTTOU):  # to a terminal, this is a background job
        signal.signal(stop, signal.SIG_IGN)
    faulthandler.enable(log, all_threads=False)
    faulthandler.register(signal.SIGUSR1, log, all_threads=True)
    channel = Channel(socket.socket(fileno=connection))
    host = Host(channel, [Shared(descriptor) for descriptor in memories], Shared(pulse))
    try:
        with contextlib.suppress(SystemExit, ConnectionError):
            host.serve()
    finally:
        if host.server is not None:
            host.server.close()
    # Tearing down torch takes longer than all the rest.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)

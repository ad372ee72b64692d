"""Messages between the parent and one worker."""

import os
import pickle
import select
import socket
import struct
import time
from collections.abc import Iterator

import cloudpickle

PING = b"p"  # a whole message: "take a step", or "I have"
_MESSAGE = b"m"
_LENGTH = struct.Struct("<Q")
SPIN_SECONDS = 500e-6  # waking a sleeping process takes longer than most simulators' steps


class Channel:
    """One end of a socket pair. A half-read message survives Ctrl-C."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.descriptor = connection, connection.fileno()
        self._unread = bytearray()

    def ping(self) -> None:
        try:  # noqa: SIM105, since `suppress` would cost more than the call
            self.connection.send(PING)
        except OSError:  # the other end has gone, as `read` will find
            pass

    def take_ping(self) -> bool:
        """Whether the message that has begun to arrive is PING. Any other is left for `read`."""
        try:
            first = self.connection.recv(1)
        except OSError:
            return False
        if first == PING:
            return True
        self._unread += first
        return False

    def send(self, message: object) -> None:
        data = cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.connection.sendall(_MESSAGE + _LENGTH.pack(len(data)) + data)

    def read(self) -> None:
        """Take in what has arrived. Raises EOFError if the other end has gone."""
        try:
            data = os.read(self.descriptor, 65_536)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._unread += data

    def messages(self) -> Iterator[bytes]:
        """Each whole message that has been taken in: PING, or a pickle."""
        unread, start = self._unread, 1 + _LENGTH.size
        while unread:
            if unread[0] == PING[0]:
                del unread[0]
                yield PING
            elif len(unread) >= start and len(unread) >= (
                end := start + _LENGTH.unpack_from(unread, 1)[0]
            ):
                data = bytes(unread[start:end])
                del unread[:end]
                yield data
            else:
                return


def wait_readable(
    poller: "select.poll", seconds: float | None, spin: bool = True
) -> list[tuple[int, int]]:
    """Spin briefly, giving way to any process that has work, and then sleep."""
    until = time.perf_counter() + SPIN_SECONDS
    while spin and time.perf_counter() < until:
        os.sched_yield()
        if ready := poller.poll(0):
            return ready
    return poller.poll(None if seconds is None else seconds * 1000)

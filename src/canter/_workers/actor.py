"""A worker's program as a Ray actor. It has one thread, as a simulator may need the main one."""

import faulthandler
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Literal

import cloudpickle
import numpy as np

import canter
from canter._errors import UsageError
from canter._workers.pool import PATIENT_TIMEOUT
from canter._workers.serve import portable

Message = tuple[bytes, np.ndarray | None]  # a pickled call, and the tensors that go with it
Answer = tuple[Literal["done", "raised", "hung"], bytes, np.ndarray]

_GRACE = 10.0  # seconds that a hung call gets to return to Python, before its process ends
_LONGEST = 1e6  # that the timers take


class Flat:
    """Tensors as one array of bytes, which Ray moves without pickling it."""

    def __init__(self, array: np.ndarray | None = None) -> None:
        # What comes out of Ray's object store is read-only, and holds room there.
        self.array = np.zeros(1, np.uint8) if array is None else np.array(array)

    def view(self, size: int) -> np.ndarray:
        if len(self.array) < size:
            self.array = np.zeros(size, np.uint8)
        return self.array


class _Hung(BaseException):
    """No `except Exception` in an env swallows it."""


class Actor:
    """Builds one object and calls its methods. It is also that object's `Host`."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self.server = timeout, None
        self.memories: list[Flat] = []  # the answer's tensors, and the call's
        self._beat_due = 0.0
        signal.signal(signal.SIGALRM, _interrupt)

    def call(self, *messages: Message) -> Answer:
        """Make the calls in turn, and answer for the last, or for the first that fails."""
        try:
            self.be_patient(self.server is None)
            try:
                for data, given in messages:
                    self.memories = [Flat(), Flat(given)]
                    value = self._call(*pickle.loads(data))
                return "done", cloudpickle.dumps(value), self.memories[0].array
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
                faulthandler.cancel_dump_traceback_later()
        except _Hung as error:
            place = "".join(traceback.format_tb(error.__traceback__)[:-1])
            return "hung", pickle.dumps(place), Flat().array
        except Exception as error:
            return "raised", pickle.dumps((portable(error), traceback.format_exc())), Flat().array

    def _call(self, target: str | Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if target == "greet":
            return _greet(*arguments)
        if isinstance(target, str):
            return getattr(self.server, target)(*arguments)
        self.server = target(self, *arguments)
        return None

    def beat(self) -> None:
        """Show that a long call is getting on."""
        if time.monotonic() > self._beat_due:
            self.be_patient(False)

    def be_patient(self, patient: bool) -> None:
        """Start the time limit afresh. It is longer for something slow, such as compiling."""
        slack = min(self.timeout / 10, 1)  # setting the timers costs more than many a step
        limit = min(max(self.timeout, PATIENT_TIMEOUT * patient) + slack, _LONGEST)
        self._beat_due = time.monotonic() + slack
        signal.setitimer(signal.ITIMER_REAL, limit)
        faulthandler.dump_traceback_later(limit + _GRACE, exit=True, file=2)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise _Hung


def _greet(version: str, search_path: Sequence[str]) -> None:
    if version != canter.__version__:
        raise UsageError(f"this node has canter {canter.__version__}, but the driver has {version}")
    sys.path.extend(folder for folder in search_path if folder not in sys.path)

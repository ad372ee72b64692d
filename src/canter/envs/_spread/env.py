"""A `SerialEnv` that lends some of its envs to idle cores while that pays."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from canter._capture.guards import environment
from canter._errors import WorkerError
from canter._trees import State
from canter._workers.load import LoadMeter
from canter.data import NonTensor
from canter.envs import EnvBase, SerialEnv
from canter.envs._frame import Arrays, Rows, Stepper, widen
from canter.envs._spread.helpers import Helpers
from canter.envs._spread.transfer import ByValue, Transfer
from canter.envs.batched import _call, _get, _state_dict, bind_rows
from canter.envs.parallel import RESET, STEP

_LOG = logging.getLogger("canter.spread")

_WINDOW = 0.25  # seconds of stepping between decisions
_MEETING, _PER_WORKER = 30e-6, 5e-6  # the seconds that having workers adds to a step
_WORKER_START = 3.0  # seconds, mostly to import torch
_FIRST_PAUSE = 2.0  # seconds after workers did not pay; it doubles each time
_LEAST_GAIN = 0.15  # the share of a step that workers must promise to save
_NEGLIGIBLE_LOAD = 0.35  # cores; a busy program that shares one with us still gets half of it
_CROWDED_LIMIT = 0.6  # without idle cores, the share of its old time that a step may take
_TRIAL_CALLS = 4  # after each handover, both sides take these and must agree


class SpreadEnv(SerialEnv):
    """Its data and its state are a `SerialEnv`'s to the last bit, wherever the envs are stepped.

    Only for that reason may a clock decide where. It times its own steps, starts workers in the
    background if the remaining `frames` would repay them, and then hands over exact copies of the
    running envs. It takes them back while that is no quicker, and for good after any sign that
    they need this process.
    """

    def __init__(
        self,
        first: EnvBase,
        make: Callable[[], EnvBase],
        count: int,
        transfer: Callable[[EnvBase], Transfer],
        *,
        cores: int,
        frames: int,
    ) -> None:
        self._helpers: Helpers | None = None
        self._is_lent = False  # whether the last of `_envs` are stale, because workers have them
        self._transfer: Transfer | None = None  # None once the envs must stay
        try:
            self._transfer = transfer(first)
        except Exception as error:
            self._stay(error)
        super().__init__(count, [lambda: first, *[make] * (count - 1)])
        self._cores, self._steps_left = cores, frames // count
        self._moves = 0  # by which a stepper sees that it must bind anew
        self._trials_left = 0
        self._serial_step = self._last_step = math.inf  # seconds, in this process alone
        self._slow_windows, self._pause, self._lend_at = 0, _FIRST_PAUSE, 0.0
        self._window = _Window()
        layout = self._step_layout
        specs = (layout.carried | layout.actions | layout.rewards).values()
        if any(isinstance(spec, NonTensor) for spec in specs) or len(self.batch_size) > 1:
            self._stay("not all of its entries fit in shared memory")
        elif isinstance(self._transfer, ByValue):
            try:
                self._transfer.check_made()
            except Exception as error:
                self._stay(error)

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        calls: Any = None
        bound_at, window = -1, self._window

        def run(command: int, rows: Rows) -> None:
            nonlocal calls, bound_at
            if window.seconds > _WINDOW:
                self._decide()
            began = perf_counter()
            if self._is_lent:
                self._check_loan()
            if bound_at != self._moves:
                bind = self._bind_lent if self._is_lent else partial(bind_rows, self._envs)
                calls, bound_at = bind(now, next), self._moves
            calls[command](rows)
            window.seconds += perf_counter() - began
            window.steps += command == STEP

        return Stepper(partial(run, STEP), partial(run, RESET))

    def _bind_lent(self, now: Arrays, next: Arrays) -> Stepper:
        helpers, layout = self._helpers, self._step_layout
        assert helpers is not None
        kept, frame = helpers.kept, helpers.board.frame
        own = bind_rows(self._envs[:kept], now, next)
        given = [now[path] for path in layout.actions | layout.states]
        inputs = list(zip(helpers.inputs, given, strict=True))
        outputs = {
            command: [(ours[path][kept:], theirs[path][kept:]) for path in paths]
            for command, ours, theirs, paths in (
                (STEP, next, frame.next, frame.next),
                (RESET, now, frame.now, layout.carried),
            )
        }

        def run(command: int, rows: Rows) -> None:
            first, last = (None, None) if rows is None else (rows[:kept], rows[kept:])
            if command == STEP:
                for shared, array in inputs:
                    shared[...] = array
            is_done = helpers.run(command, rows, partial(own[command], first))
            if is_done and not self._trials_left:
                for array, shared in outputs[command]:
                    if last is None:
                        array[...] = shared
                    else:
                        np.copyto(array, shared, where=widen(last, array))
                return
            if not is_done:
                self._stay(helpers.failure)
            bind_rows(self._envs[kept:], now, next, kept)[command](last)
            if is_done:
                self._end_trial_call(outputs[command], slice(None) if last is None else last)

        return Stepper(partial(run, STEP), partial(run, RESET))

    def _end_trial_call(self, outputs: Sequence[tuple[np.ndarray, np.ndarray]], rows: Any) -> None:
        assert self._helpers is not None
        self._helpers.rebase(None)  # the envs here have taken the call too
        self._trials_left -= 1
        if any(ours[rows].tobytes() != theirs[rows].tobytes() for ours, theirs in outputs):
            self._stay("they gave other data in a worker")

    def _check_loan(self) -> None:
        helpers = self._helpers
        assert helpers is not None
        if not helpers.is_sound or not helpers.transfer.is_unchanged():
            self._stay("a call was interrupted, or state that the envs share has changed")
        elif helpers.variables != environment():
            self._recall()

    def _decide(self) -> None:
        """End a window of timing, and move the envs to where they are quicker."""
        window, helpers = self._window, self._helpers
        step = window.seconds / max(window.steps, 1)
        self._steps_left -= window.steps
        if self._is_lent:
            self._review_loan(step)
        elif self._transfer is not None and window.steps and perf_counter() >= self._lend_at:
            # A worker that is starting may have slowed down one window.
            self._serial_step, self._last_step = min(step, self._last_step), step
            idle = self._idle_cores()
            try:
                if helpers is None:
                    if count := self._workers_that_pay(step, idle):
                        self._start(count)
                elif helpers.have_started() and idle > 0:
                    self._lend()
            except Exception as error:
                self._stay(error)
        self._restart_window()

    def _restart_window(self) -> None:
        workers = self._helpers.pool.workers if self._helpers is not None else []
        self._window.restart([worker.process.pid for worker in workers])

    def _idle_cores(self) -> int:
        """How many cores other programs left to workers, in the window that is ending."""
        return int(self._cores - 1 - self._window.load.busy_cores() + _NEGLIGIBLE_LOAD)

    def _workers_that_pay(self, step: float, idle: int) -> int:
        """How many to start for steps of `step` seconds: the fewest that near the best time."""
        assert self._transfer is not None
        envs, meeting = len(self), _MEETING + self._transfer.guard_seconds
        best, best_step = 0, step
        for count in range(1, min(idle, envs - 1) + 1):
            spread = step * -(-envs // (count + 1)) / envs + meeting + count * _PER_WORKER
            saved = best_step - spread
            if saved > _LEAST_GAIN * best_step and saved * self._steps_left > _WORKER_START:
                best, best_step = count, spread
        return best

    def _review_loan(self, step: float) -> None:
        helpers, began = self._helpers, perf_counter()
        assert helpers is not None
        # Beside other work the workers also slow down the policy and the updates, unseen here.
        is_crowded = self._idle_cores() < len(helpers.parts)
        limit = self._serial_step * (_CROWDED_LIMIT if is_crowded else 1)
        self._slow_windows = self._slow_windows + 1 if step > limit else 0
        if self._slow_windows > 1 or step > 1.5 * self._serial_step:
            self._recall()
            self._lend_at = perf_counter() + max(self._pause, 100 * (perf_counter() - began))
            self._pause *= 2
        elif helpers.is_sound and began > helpers.snapshot_at:
            try:
                helpers.take_snapshot()
            except WorkerError as error:
                self._stay(error)

    def _start(self, count: int) -> None:
        assert self._transfer is not None
        self._helpers = Helpers(self._transfer, self._envs, self._step_layout, count)

    def _lend(self) -> None:
        assert self._helpers is not None
        self._helpers.take(self._envs)
        self._is_lent, self._trials_left, self._slow_windows = True, _TRIAL_CALLS, 0
        self._moves += 1
        _LOG.info("%d of %d envs go to workers", len(self) - self._helpers.kept, len(self))

    def _recall(self) -> None:
        """Have all the envs in this process."""
        if self._is_lent:
            assert self._helpers is not None
            self._envs = self._helpers.give_back(self._envs)
            self._is_lent = False
            self._moves += 1
            _LOG.info("the envs are back in one process")
            if not self._helpers.can_answer:
                self._end_workers()
            self._restart_window()

    def _stay(self, reason: object) -> None:
        """Have all the envs in this process, for good."""
        self._recall()
        _LOG.info("the envs stay in one process: %s", reason)
        self._end_workers()

    def _end_workers(self) -> None:
        if self._helpers is not None:
            self._helpers.pool.close()
        self._helpers = self._transfer = None

    def _each(
        self, function: Callable[..., object], arguments: Sequence[object] | None = None
    ) -> list[object]:
        helpers = self._helpers
        if function is _state_dict and self._is_lent and helpers is not None and helpers.can_answer:
            try:
                theirs = [state for states in helpers.ask("state_dicts") for state in states]
                return [*map(_state_dict, self._envs[: helpers.kept]), *theirs]
            except WorkerError as error:
                self._stay(error)
        self._recall()
        values = super()._each(function, arguments)
        if function is _call or (function is _get and not all(map(np.isscalar, values))):
            self._stay("other code may now hold a part of an env")
        return values

    def close(self) -> None:
        helpers = self._helpers
        if self._is_lent and helpers is not None and not isinstance(helpers.transfer, ByValue):
            # Playing episodes again takes time, so that waits until someone asks for the state.
            helpers.close()
        else:
            self._recall()
            self._end_workers()
        super().close()

    def __getstate__(self) -> State:
        self._recall()
        return super().__getstate__() | {"_helpers": None, "_transfer": None}


class _Window:
    """The time spent in the envs since the last decision."""

    def __init__(self) -> None:
        self.restart([])

    def restart(self, workers: Sequence[int]) -> None:
        self.seconds, self.steps, self.load = 0.0, 0, LoadMeter(workers)

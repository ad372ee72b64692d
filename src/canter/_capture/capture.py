"""Decides when a compiled graph may stand in for a step, and falls back when none may."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from tensordict.nn import interaction_type
from torch import Tensor

from canter._capture import program as programs
from canter._capture import selfcheck
from canter._capture.graph import Trace
from canter._capture.guards import Guards, environment
from canter._capture.program import Program
from canter._capture.trace import Results, Step, trace
from canter._capture.tracing import MODES, CannotCapture
from canter._clock import counted_as
from canter._errors import NonFiniteError, UsageError

MAX_GRAPHS = 8  # for one step: each costs a compilation
MAX_PYTHON_STATES = 2  # a number that changes more often than this is a schedule


class _StepFailed(Exception):
    """The step raised an error of its own while it was traced."""


class Capture:
    """Compiled versions of one step, which depends on the Python state behind `roots`."""

    def __init__(self, name: str, *roots: object, quiet: bool = False) -> None:
        """`quiet` is for a capture that nobody asked for: it falls back without a warning."""
        self.name, self._roots, self._quiet = name, roots, quiet
        self.reason: str | None = None  # why the step runs eagerly from now on
        self._programs: dict[Hashable, Program] = {}
        self._guards: Guards | None = None
        self._state = 0  # numbers the Python states seen so far
        self._states: dict[Hashable, int] = {}
        self._numbers: set[Hashable] = set()
        self._traces = 0
        self._failed = False  # whether the step raised in its last trace
        self._variables = environment().copy()
        self.on_compiling: Callable[[bool], object] = bool  # told when compiling starts and ends

    def program(self, function: Step, arguments: Sequence[object], key: Hashable) -> Program | None:
        """`function` compiled for such arguments and the present state, or None to run it eagerly.

        `key` tells apart functions, and whatever else they depend on. The program is good until
        code other than the step itself has run: ask again after that.
        """
        if self.reason is not None:
            return None
        try:
            program, self._failed = self._program(function, arguments, key), False
        except Exception as error:
            is_refusal = any(isinstance(x, UsageError | NonFiniteError) for x in _causes(error))
            if isinstance(error, _StepFailed) and (is_refusal or not self._failed):
                self._failed = not is_refusal  # most likely the eager step now raises the same
                return None
            self.reason = _one_line(error)
            self._programs.clear()
            if not self._quiet:
                warnings.warn(f"{self.name} runs eagerly, because {self.reason}", stacklevel=3)
            return None
        return program

    def _program(self, function: Step, arguments: Sequence[Any], key: Hashable) -> Program:
        if not all(isinstance(x, Tensor) for x in arguments):
            raise CannotCapture("it carries an entry that is not a tensor")
        if any(x.requires_grad for x in arguments):
            raise CannotCapture("its batch carries gradients; detach it if they are not meant")
        if self._guards is None or not self._guards.untouched():
            self._guards = Guards(self._roots)
            self._state = self._states.setdefault(self._guards.fingerprint(), len(self._states))
            self._numbers.add(self._guards.numbers())
        if self._variables != environment():  # the step may read any of them
            self._variables = environment().copy()
            for known in self._programs.values():
                known.checked_at = -1
        modes: tuple[Hashable, ...] = (interaction_type(), torch.is_grad_enabled(), MODES.recurrent)
        modes += (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"))
        modes += (torch.get_num_threads(), torch.get_default_dtype())
        key = (key, self._state, modes, *[(x.shape, x.dtype, x.device) for x in arguments])
        program = self._programs.get(key)
        if program is None or not program.still_fits():
            self.on_compiling(True)
            try:
                program = self._programs[key] = self._compile(function, arguments, self._guards)
            finally:
                self.on_compiling(False)
        elif selfcheck.is_due(program):
            self._check(program, function, arguments, self._guards)
        program.check_aliases(arguments)
        program.guards = self._guards
        return program

    @counted_as("compiling")
    def _compile(self, function: Step, arguments: Sequence[Tensor], guards: Guards) -> Program:
        if len(self._numbers) > MAX_PYTHON_STATES:
            raise CannotCapture("a Python number in it keeps changing; hold that in a tensor")
        if self._traces == MAX_GRAPHS:
            raise CannotCapture(f"its shapes or its modules have changed {MAX_GRAPHS} times")
        (first, _), (second, eager) = (self._trace(function, arguments, guards) for _ in range(2))
        if not first.same_as(second):
            raise CannotCapture("two traces of it differ")
        programs.written_spans(first)
        self._traces += 1
        program = Program(first, programs.compile_trace(first, arguments), guards)
        self._compare(program, function, arguments, guards, eager)
        return program

    @counted_as("checking")
    def _check(
        self, program: Program, function: Step, arguments: Sequence[Tensor], guards: Guards
    ) -> None:
        again, eager = self._trace(function, arguments, guards)
        if not again.same_as(program.trace):
            raise CannotCapture(
                "it depends on something that has changed and that a graph cannot follow, such as "
                f"a file or an object written in C{_suspects(program)}; hold that in a tensor"
            )
        self._compare(program, function, arguments, guards, eager)

    def _compare(
        self,
        program: Program,
        function: Step,
        arguments: Sequence[Tensor],
        guards: Guards,
        eager: Results,
    ) -> None:
        def jittered(share: float) -> Results:
            return self._trace(function, arguments, guards, share)[1]

        if fault := selfcheck.disagreement(program, arguments, eager, jittered):
            raise CannotCapture(
                f"its compiled code disagrees with torch: {fault}{_suspects(program)}. "
                "That is a fault in canter"
            )
        program.checked_at = program.calls

    def _trace(
        self, function: Step, arguments: Sequence[Tensor], guards: Guards, jitter: float = 0
    ) -> tuple[Trace, Results]:
        before = guards.random_states()
        try:
            try:
                out = trace(function, arguments, jitter)
            except Exception as error:
                if any(isinstance(cause, CannotCapture) for cause in _causes(error)):
                    raise
                raise _StepFailed from error
            if not guards.untouched() and Guards(self._roots).fingerprint() != guards.fingerprint():
                raise CannotCapture("it changes Python state, such as a counter, when it is called")
            if not guards.has_random_states(before):
                raise CannotCapture("it draws random numbers outside torch")
        finally:
            if not guards.untouched():
                guards.restore()
            guards.set_random_states(before)
        return out


def _suspects(program: Program) -> str:
    """The calls since the last check."""
    unchecked = program.calls - program.checked_at - 1 if program.checked_at >= 0 else 0
    return f" (up to {unchecked} of its last calls may have been wrong)" * (unchecked > 0)


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes


def _one_line(error: BaseException) -> str:
    """The root cause. tensordict and Inductor wrap it in errors of their own."""
    causes = _causes(error)
    for cause in causes:
        if isinstance(cause, CannotCapture):
            return str(cause)
    first = next(iter(str(causes[-1]).strip().splitlines()), "")
    return f"capturing it failed with {type(causes[-1]).__name__}: {first:.200}"

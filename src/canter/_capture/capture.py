"""Decides when a compiled graph may stand in for a step, and falls back when none may."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from tensordict.nn import interaction_type
from torch import Tensor

from canter._capture.program import Program
from canter._capture.tracing import MODES, CannotCapture
from canter._capture.watch import Watch
from canter._clock import counted_as

MAX_GRAPHS = 8  # for one step: each costs a compilation
MAX_PYTHON_STATES = 2  # a number that changes more often than this is a schedule


class Capture:
    """Compiled versions of one step, which depends on the Python state behind `roots`."""

    def __init__(self, name: str, *roots: Any) -> None:
        self.name, self._roots = name, roots
        self.reason: str | None = None  # why the step runs eagerly from now on
        self._programs: dict[Hashable, Program] = {}
        self._watch: Watch | None = None
        self._state = 0  # numbers the Python states seen so far
        self._states: dict[Hashable, int] = {}
        self._numbers: set[Hashable] = set()
        self._traces = 0
        self.on_compiling: Callable[[bool], Any] = bool  # told when compiling starts and ends

    def program(
        self, function: Callable[..., dict[Any, Tensor]], arguments: Sequence[Any], key: Hashable
    ) -> Program | None:
        """`function` compiled for such arguments and the present state, or None to run it eagerly.

        `key` tells apart functions, and whatever else they depend on. The program is good until
        code other than the step itself has run: ask again after that.
        """
        if self.reason is not None:
            return None
        try:
            return self._program(function, arguments, key)
        except Exception as error:
            self.reason = _one_line(error)
            self._programs.clear()
            warnings.warn(f"{self.name} runs eagerly, because {self.reason}", stacklevel=3)
            return None

    def _program(
        self, function: Callable[..., Any], arguments: Sequence[Any], key: Hashable
    ) -> Program:
        if not all(isinstance(x, Tensor) for x in arguments):
            raise CannotCapture("it carries an entry that is not a tensor")
        if any(x.requires_grad for x in arguments):
            raise CannotCapture("its batch carries gradients; detach it if they are not meant")
        if self._watch is None or not self._watch.untouched():
            self._watch = Watch(self._roots)
            self._state = self._states.setdefault(self._watch.fingerprint(), len(self._states))
            self._numbers.add(self._watch.numbers())
        modes = (interaction_type(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))
        modes += (torch.is_autocast_enabled("cuda"), torch.get_num_threads())  # type: ignore[assignment]
        shapes = [(x.shape, x.dtype, x.device) for x in arguments]
        key = (key, self._state, modes, MODES.recurrent, *shapes)
        program = self._programs.get(key)
        if program is None or not program._still_fits():
            self.on_compiling(True)
            try:
                program = self._programs[key] = self._compile(function, arguments, self._watch)
            finally:
                self.on_compiling(False)
        return program

    @counted_as("compiling")
    def _compile(
        self, function: Callable[..., Any], arguments: Sequence[Any], watch: Watch
    ) -> Program:
        from canter._capture import compiler

        if len(self._numbers) > MAX_PYTHON_STATES:
            raise CannotCapture("a Python number in it keeps changing; hold that in a tensor")
        self._traces += 1
        if self._traces > MAX_GRAPHS:
            raise CannotCapture(f"its shapes or its modules have changed {MAX_GRAPHS} times")
        first, second = (self._trace(function, arguments, watch) for _ in range(2))
        if not first.same_as(second):
            raise CannotCapture("two traces of it differ")
        return Program(first, compiler.compile_trace(first), watch)

    def _trace(self, function: Callable[..., Any], arguments: Sequence[Any], watch: Watch) -> Any:
        from canter._capture.trace import trace

        before = watch.random_states()
        try:
            out = trace(function, arguments)
            if not watch.untouched() and Watch(self._roots).fingerprint() != watch.fingerprint():
                raise CannotCapture("it changes Python state, such as a counter, when it is called")
            if repr(watch.random_states()) != repr(before):
                raise CannotCapture("it draws random numbers outside torch")
        finally:
            if not watch.untouched():
                watch.restore()
            watch.set_random_states(before)
        return out


def _one_line(error: BaseException) -> str:
    """The root cause. tensordict and Inductor wrap it in errors of their own."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    for cause in causes:
        name = type(cause).__name__
        if isinstance(cause, CannotCapture):
            return str(cause)
        if "InvalidCxxCompiler" in f"{name} {cause}":
            return "there is no working C++ compiler; install g++, or set CXX"
        if name == "DynamicOutputShapeException":
            return "the shape of a tensor in it depends on data"
    first = next(iter(str(causes[-1]).strip().splitlines()), "")
    return f"capturing it failed with {type(causes[-1]).__name__}: {first:.200}"

"""A compiled step, called once or many times in a row."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from canter._capture.watch import Watch


class Program:
    """A compiled step. Call it with arguments shaped like those that it was asked for."""

    def __init__(self, trace: Any, runner: Any, watch: Watch) -> None:
        self.keys: list[Any] = trace.keys
        self._run, self._inputs, self._written = runner, list(trace.inputs), trace.written
        self._arguments, self._draws = list(trace.arguments.items()), trace.draws
        self._outputs, self._check_memory = trace.outputs, trace.check_memory
        self._takes = [
            (i, trace.inputs[p].shape, trace.inputs[p].dtype) for p, i in self._arguments
        ]
        changing = {*trace.arguments, *(place for place, _ in trace.draws)}
        self._held = [x for place, x in enumerate(trace.inputs) if place not in changing]
        self._marks, self._layouts = self._mark(), self._layout()
        self._watch = watch  # keeps alive the objects whose ids are in this program's key

    def __call__(self, arguments: Sequence[Tensor]) -> dict[Any, Tensor]:
        inputs = self._inputs
        for place, index in self._arguments:
            inputs[place] = arguments[index].contiguous()
        for place, draw in self._draws:
            noise = draw()
            if place is not None:
                inputs[place] = noise
        return dict(zip(self.keys, self._run(inputs), strict=True))

    def takes(self, arguments: Sequence[Tensor]) -> bool:
        """Whether it may be called with these. Compiled code does not check."""
        for index, shape, dtype in self._takes:
            if arguments[index].shape != shape or arguments[index].dtype != dtype:
                return False
        return True

    def tape(
        self, arguments: Sequence[Tensor], sources: Sequence[Any], steps: int
    ) -> "Tape | None":
        """At most `steps` calls. After the first, the arguments are the outputs named `sources`.

        None if those have other shapes or dtypes.
        """
        outputs = dict(zip(self.keys, self._outputs, strict=True))
        for x, key in zip(arguments, sources, strict=True):
            if outputs[key] != (x.shape, x.dtype):
                return None
        kind = _FlatTape if hasattr(self._run, "addresses") else Tape
        return kind(self, arguments, sources, steps)

    def _mark(self) -> list[Any]:
        return [(x.data_ptr(), x.shape, x.stride(), x.requires_grad, _hooks(x)) for x in self._held]

    def _layout(self) -> list[Any]:
        # A CUDA graph holds addresses.
        return [
            (
                x.shape,
                x.stride(),
                x.dtype,
                x.device,
                x.requires_grad,
                _hooks(x),
                x.is_cuda and x.data_ptr(),
            )
            for x in self._held
        ]

    def _still_fits(self) -> bool:
        """Whether the tensors it holds are laid out as they were: `module.to` changes that."""
        if (marks := self._mark()) != self._marks:
            if self._layout() != self._layouts:
                return False
            self._check_memory()
            self._marks = marks
        torch.autograd.graph.increment_version(self._written)  # as an eager write would
        return True


def _hooks(tensor: Tensor) -> Any:
    return tensor._backward_hooks and tuple(tensor._backward_hooks)


class Tape:
    """Calls of a program that feed each other, with every output kept."""

    def __init__(
        self, program: Program, arguments: Sequence[Tensor], sources: Sequence[Any], steps: int
    ) -> None:
        self._program, self._arguments, self._sources = program, arguments, sources
        self._rows: list[dict[Any, Tensor]] = []
        self.steps, self.taken = steps, 0

    def step(self) -> None:
        self._rows.append(out := self._program(self._arguments))
        self._arguments = [out[key] for key in self._sources]
        self.taken += 1

    def outputs(self) -> dict[Any, Tensor]:
        """Those of the one or more calls so far, with time first."""
        rows = self._rows[: self.taken]
        return {key: torch.stack([row[key] for row in rows]) for key in self._program.keys}

    def following(self) -> list[Tensor]:
        """The arguments for the call after those."""
        return [self._rows[self.taken - 1][key] for key in self._sources]


class _FlatTape(Tape):
    """A flat library writes straight into the rows, so that a call makes no tensor."""

    def __init__(
        self, program: Program, arguments: Sequence[Tensor], sources: Sequence[Any], steps: int
    ) -> None:
        super().__init__(program, arguments, sources, steps)
        self._columns = {
            key: torch.empty((steps, *shape), dtype=dtype, device="cpu")
            for key, (shape, dtype) in zip(program.keys, program._outputs, strict=True)
        }
        # Aliases, which keep the memory even if a parameter is given other data between two calls.
        self._inputs = inputs = [x.detach() for x in program._inputs]
        for place, index in program._arguments:
            inputs[place] = arguments[index].contiguous()
        self._at = program._run.addresses([*inputs, *self._columns.values()])
        self._moves = type(self._at)()  # bytes from one call to the next
        self._moves[len(inputs) : -1] = [x.nbytes // steps for x in self._columns.values()]
        self._draws: list[tuple[int | None, Callable[[], Tensor]]] = program._draws
        self._run = program._run.run

    def step(self) -> None:
        if self.taken == self.steps:
            raise IndexError("the tape is full")
        at = self._at
        for place, draw in self._draws:
            noise = draw()
            if place is not None:
                self._inputs[place], at[place] = noise, noise.data_ptr()
        self._run(at, self._moves)
        self.taken += 1
        if self.taken == 1:
            for place, index in self._program._arguments:
                column = self._columns[self._sources[index]]
                at[place], self._moves[place] = column.data_ptr(), column.nbytes // self.steps

    def outputs(self) -> dict[Any, Tensor]:
        if self.taken == self.steps:
            return self._columns
        return {key: column[: self.taken] for key, column in self._columns.items()}

    def following(self) -> list[Tensor]:
        return [self._columns[key][self.taken - 1].clone() for key in self._sources]

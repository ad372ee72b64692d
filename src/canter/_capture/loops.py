"""Many calls of compiled steps, with little or no Python between them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter._capture.cpu.executable import ALWAYS, Executable, run_calls
from canter._capture.noise import in_bulk
from canter._capture.program import Program

Columns = dict[Any, Tensor]  # by the key of an output, its value in each call: [calls, ...]


class _Table:
    """The addresses for `count` calls of one program, whose outputs go into columns."""

    def __init__(self, program: Program, executable: Executable, count: int) -> None:
        views = program.trace.outputs
        self.columns: Columns = {
            key: torch.empty((count, *x.shape), dtype=x.dtype, device="cpu")
            for key, x in views.items()
        }
        # These keep their memory even if a parameter is given other data between two calls.
        self._storages = executable.storages
        self.bases = executable.bases[None].repeat(count, 0)
        self.inputs = self.bases[:, : executable.changing - len(views)]
        self.outputs = self.bases[:, self.inputs.shape[1] : executable.changing]
        self.outputs[:] = _rows_of(self.columns.values(), count)
        first, step = self.bases.ctypes.data, self.bases.strides[0]
        self.rows = range(first, first + count * step, step)


def _rows_of(columns: Iterable[Tensor], count: int) -> np.ndarray:
    """[count, columns]: the address of each row."""
    pairs = [(x.data_ptr(), x.stride(0) * x.element_size()) for x in columns]
    first, step = np.array(pairs, np.int64).reshape(-1, 2).T
    return first + np.arange(count)[:, None] * step


class Queue:
    """Calls of wholly compiled programs, which are then made in one native call."""

    def __init__(self) -> None:
        self._inputs: dict[Program, list[list[int]]] = {}
        self._noise: list[Tensor] = []
        self._order: list[Program] = []
        self._flags = np.zeros(0, bool)
        self.nbytes = 0  # of their noise and their outputs

    def add(self, program: Program, addresses: Sequence[int]) -> None:
        """Its noise is drawn now. The caller keeps the dense arguments at `addresses` alive."""
        self._noise += (noise := [draw() for draw in program.trace.draws])
        self._inputs.setdefault(program, []).append([*addresses, *map(Tensor.data_ptr, noise)])
        self._order.append(program)
        self.nbytes += program.trace.fresh_bytes

    def run(self, goes_on: Hashable) -> dict[Program, Columns]:
        """It stops after a call whose output `goes_on` is False."""
        self._flags = flags = np.zeros(len(self._order), bool)
        graphs: list[Executable] = []
        first, tables = flags.ctypes.data, []
        which, bases = [0] * len(flags), [0] * len(flags)
        for program, inputs in self._inputs.items():
            executable = program.executable
            assert executable is not None
            table = _Table(program, executable, len(inputs))
            places = [i for i, own in enumerate(self._order) if own is program]
            table.inputs[:] = inputs
            table.outputs[:, program.keys.index(goes_on)] = [first + i for i in places]
            del table.columns[goes_on]
            for i, row in zip(places, table.rows, strict=True):
                which[i], bases[i] = len(graphs), row
            graphs.append(executable)
            tables.append(table)
            program.calls += len(inputs)
        run_calls(graphs, which, bases, range(first, first + len(flags)))
        return {program: x.columns for program, x in zip(self._inputs, tables, strict=True)}

    @property
    def passed(self) -> int:
        """The calls that have been made and gave True."""
        return int(np.count_nonzero(self._flags))


class Tape:
    """Calls of a program that feed each other, with every output kept."""

    def __init__(
        self, program: Program, arguments: Sequence[Tensor], sources: Sequence[object], steps: int
    ) -> None:
        self._program, self._arguments, self._sources = program, arguments, sources
        self._rows: list[dict[object, Tensor]] = []
        self.steps, self.taken = steps, 0

    @staticmethod
    def of(
        program: Program, arguments: Sequence[Tensor], sources: Sequence[object], steps: int
    ) -> "Tape | None":
        """At most `steps` calls. After the first, the arguments are the outputs named `sources`.

        None if those have other shapes or dtypes.
        """
        for x, key in zip(arguments, sources, strict=True):
            output = program.trace.outputs[key]
            if (output.shape, output.dtype) != (x.shape, x.dtype):
                return None
        return (Tape if program.executable is None else _NativeTape)(
            program, arguments, sources, steps
        )

    def step(self) -> None:
        self._rows.append(out := self._program(self._arguments))
        self._arguments = [out[key] for key in self._sources]
        self.taken += 1

    def finish(self) -> None:
        """Makes all the calls that are left."""
        while self.taken < self.steps:
            self.step()

    def outputs(self) -> Columns:
        """Those of the one or more calls so far, with time first."""
        rows = self._rows[: self.taken]
        return {key: torch.stack([row[key] for row in rows]) for key in self._program.keys}

    def following(self) -> list[Tensor]:
        """The arguments for the call after those."""
        return [self._rows[self.taken - 1][key] for key in self._sources]


class _NativeTape(Tape):
    """Machine code writes straight into the rows, so that a call makes no tensor.

    Where it can, it draws the noise of all its calls at the start.
    """

    def __init__(
        self, program: Program, arguments: Sequence[Tensor], sources: Sequence[object], steps: int
    ) -> None:
        super().__init__(program, [x.contiguous() for x in arguments], sources, steps)
        executable = program.executable
        assert executable is not None
        self._executable, self._run = executable, executable.runner()
        self._table = table = _Table(program, executable, steps)
        self._noise_at, draws = table.inputs[:, len(sources) :], program.trace.draws
        self._draws: list[Callable[[], object]] = []  # what is left to draw at each call
        if (noise := in_bulk(draws, steps)) is not None:
            self._noise_at[:] = _rows_of(noise, steps)
        else:
            noise = [draw.blank() for draw in draws]
            self._noise_at[:] = [x.data_ptr() for x in noise]
            self._draws = [draw.fill.into(x) for draw, x in zip(draws, noise, strict=True)]
        self._noise = noise
        table.inputs[0, : len(sources)] = [x.data_ptr() for x in self._arguments]
        table.inputs[1:, : len(sources)] = table.outputs[:-1, [*map(program.keys.index, sources)]]
        self._rows_at = table.rows
        program.calls += steps

    def step(self) -> None:
        if self.taken == self.steps:
            raise IndexError("the tape is full")
        for draw in self._draws:
            draw()
        if error := self._run(self._rows_at[self.taken]):
            self._executable.raise_for(error)
        self.taken += 1

    def finish(self) -> None:
        left = self.steps - self.taken
        if left and self._draws:
            noise = [[draw() for draw in self._program.trace.draws] for _ in range(left)]
            self._noise_at[self.taken :] = [list(map(Tensor.data_ptr, own)) for own in noise]
        if left:
            run_calls([self._executable], [0] * left, self._rows_at[self.taken :], ALWAYS)
        self.taken = self.steps

    def outputs(self) -> Columns:
        if self.taken == self.steps:
            return self._table.columns
        return {key: column[: self.taken] for key, column in self._table.columns.items()}

    def following(self) -> list[Tensor]:
        return [self._table.columns[key][self.taken - 1].clone() for key in self._sources]

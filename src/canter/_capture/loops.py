"""Many calls of compiled steps, with little or no Python between them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter._capture.cpu.executable import ALWAYS, Executable, run_calls
from canter._capture.program import Program

Columns = dict[Any, Tensor]  # by the key of an output, its value in each call: [calls, ...]


class _Table:
    """The addresses for `count` calls of one program, whose outputs go into columns."""

    def __init__(self, program: Program, executable: Executable, count: int) -> None:
        self.columns: Columns = {
            key: torch.empty((count, *x.shape), dtype=x.dtype, device="cpu")
            for key, x in program.trace.outputs.items()
        }
        # These keep their memory even if a parameter is given other data between two calls.
        self._storages = executable.storages
        self.bases = np.empty((count, len(executable.bases)), np.int64)
        self.bases[:] = executable.bases
        self.inputs = self.bases[:, : executable.changing - len(self.columns)]
        self.outputs = self.bases[:, self.inputs.shape[1] : executable.changing]
        self.outputs[:] = _rows_of(list(self.columns.values()), count)
        self.rows = self.bases.ctypes.data + np.arange(count) * self.bases.strides[0]


def _rows_of(columns: Sequence[Tensor], count: int) -> np.ndarray:
    """[count, columns]: the address of each row."""
    first = np.array([x.data_ptr() for x in columns], np.int64)
    return first + np.arange(count)[:, None] * np.array(
        [x.nbytes // count for x in columns], np.int64
    )


class Queue:
    """Calls of wholly compiled programs, which are then made in one native call."""

    def __init__(self) -> None:
        self._inputs: dict[Program, list[list[int]]] = {}
        self._noise: list[Tensor] = []
        self._order: list[Program] = []
        self._flags = np.zeros(0, bool)
        self.nbytes = 0  # of their noise and their outputs

    def add(self, program: Program, addresses: Sequence[int]) -> None:
        """Its noise is drawn now. The caller keeps the contiguous arguments at `addresses` alive."""
        self._noise += (noise := [draw() for draw in program.trace.draws])
        self._inputs.setdefault(program, []).append([*addresses, *map(Tensor.data_ptr, noise)])
        self._order.append(program)
        self.nbytes += program.trace.fresh_bytes

    def run(self, goes_on: Hashable) -> dict[Program, Columns]:
        """It stops after a call whose output `goes_on` is False."""
        places = {program: place for place, program in enumerate(self._inputs)}
        which = np.array([places[program] for program in self._order])
        bases, flags = np.empty(len(which), np.int64), np.zeros(len(which), bool)
        addresses = flags.ctypes.data + np.arange(len(which))
        graphs, tables = [], {}
        for place, (program, inputs) in enumerate(self._inputs.items()):
            executable, own = program.executable, which == place
            assert executable is not None
            graphs.append(executable)
            tables[program] = table = _Table(program, executable, len(inputs))
            table.inputs[:] = inputs
            table.outputs[:, program.keys.index(goes_on)] = addresses[own]
            del table.columns[goes_on]
            bases[own] = table.rows
            program.calls += len(inputs)
        self._flags = flags
        run_calls(graphs, which, bases, addresses)
        return {program: table.columns for program, table in tables.items()}

    @property
    def passed(self) -> int:
        """The calls that have been made and gave True."""
        return int(self._flags.sum())


class Tape:
    """Calls of a program that feed each other, with every output kept."""

    def __init__(
        self, program: Program, arguments: Sequence[Tensor], sources: Sequence[Any], steps: int
    ) -> None:
        self._program, self._arguments, self._sources = program, arguments, sources
        self._rows: list[dict[Any, Tensor]] = []
        self.steps, self.taken = steps, 0

    @staticmethod
    def of(
        program: Program, arguments: Sequence[Tensor], sources: Sequence[Any], steps: int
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
    """Machine code writes straight into the rows, so that a call makes no tensor."""

    def __init__(
        self, program: Program, arguments: Sequence[Tensor], sources: Sequence[Any], steps: int
    ) -> None:
        super().__init__(program, [x.contiguous() for x in arguments], sources, steps)
        executable = program.executable
        assert executable is not None
        self._executable, self._run = executable, executable.runner()
        self._table = table = _Table(program, executable, steps)
        self._noise = [draw.blank() for draw in program.trace.draws]
        self._draws: list[Callable[[], object]] = [
            draw.fill.into(x) for draw, x in zip(program.trace.draws, self._noise, strict=True)
        ]
        table.inputs[:] = [x.data_ptr() for x in (*self._arguments, *self._noise)]
        table.inputs[1:, : len(sources)] = table.outputs[:-1, [*map(program.keys.index, sources)]]
        self._bases = table.rows.tolist()

    def step(self) -> None:
        if self.taken == self.steps:
            raise IndexError("the tape is full")
        for draw in self._draws:
            draw()
        if error := self._run(self._bases[self.taken]):
            self._executable.raise_for(error)
        self.taken += 1
        self._program.calls += 1

    def finish(self) -> None:
        left, draws = self.steps - self.taken, self._program.trace.draws
        if not left:
            return
        addresses = self._table.inputs[self.taken :, len(self._arguments) :]
        if len(draws) == 1 and draws[0].by_element:
            view = draws[0].view
            noise = [[torch.empty((left, *view.shape), dtype=view.dtype, device="cpu")]]
            draws[0].fill.into(noise[0][0])()
            addresses[:] = _rows_of(noise[0], left)
        else:
            noise = [[draw() for draw in draws] for _ in range(left)]
            addresses[:] = [list(map(Tensor.data_ptr, own)) for own in noise]
        rows = self._table.rows[self.taken :]
        run_calls([self._executable], np.zeros(left, np.int64), rows, ALWAYS)
        self.taken = self.steps
        self._program.calls += left

    def outputs(self) -> Columns:
        if self.taken == self.steps:
            return self._table.columns
        return {key: column[: self.taken] for key, column in self._table.columns.items()}

    def following(self) -> list[Tensor]:
        return [self._table.columns[key][self.taken - 1].clone() for key in self._sources]

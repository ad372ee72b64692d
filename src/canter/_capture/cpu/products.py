"""Writes the kernel of a matrix product, after Goto and van de Geijn (2008).

A panel of b's columns is packed so that it stays in the first cache. Tiles of the result are then
summed in registers: each step multiplies one row of the panel by one number from each row of a.
"""

import math
from contextlib import ExitStack
from typing import NamedTuple

from canter._capture.cpu.kernel import Kernel, lanes_of
from canter._capture.cpu.statements import Product, coalesced, reshaped
from canter._capture.graph import View
from canter._llvm import Pointer, Target, Value, Variable
from canter._llvm.builder import Index

_DEPTH = 256  # terms of each sum that one panel holds
_BLOCK_BYTES = 2**18  # of a, which the second cache keeps while the panels go by
_UNPACKED_BYTES = 2**14  # a b that spans no more than this fits the first cache as it is


def product_kernel(product: Product, target: Target) -> Kernel:
    """Vectors run along the rows of the result or along its columns, whichever is quicker."""
    out, a, b = product.out, product.a, product.b
    tiling = _Tiling(out, a, b, product.row_dims, target)
    if len(a.shape) == 3:
        out, a, b = (x.permute([0, 2, 1]) for x in (out, b, a))
        tiling = min(tiling, _Tiling(out, a, b, 1, target), key=_Tiling.cycles)
    kernel = Kernel(accesses=product.accesses, nanoseconds=50 + tiling.cycles() / 2.8)
    tiling.write(kernel)
    return kernel


class _Dim(NamedTuple):
    size: int
    stride: int


def _dims(view: View, start: int, stop: int) -> list[_Dim]:
    """Those dimensions, joined where they can be walked as one."""
    part = view.strided(view.shape[start:stop], view.strides[start:stop])
    part = reshaped(part, coalesced(part.shape, [part]) or (1,))
    return list(map(_Dim, part.shape, part.strides))


def _size(dims: list[_Dim]) -> int:
    return math.prod(dim.size for dim in dims)


def _offset(dims: list[_Dim], index: Index) -> Index:
    """Of the element that has this index when `dims` are flattened."""
    offset: Index = 0
    for size, stride in dims[:0:-1]:
        offset, index = offset + index % size * stride, index // size
    return offset + index * dims[0].stride if dims else 0


class _Tiling:
    def __init__(self, out: View, a: View, b: View, row_dims: int, target: Target) -> None:
        self.out, self.a, self.b = out, a, b
        (self.batch, self.rows, self.columns), self.inner = out.shape, b.shape[1]
        self.down, across = _dims(a, 1, 1 + row_dims), _dims(a, 1 + row_dims, len(a.shape))
        # A panel holds all of the last dimensions of k, and a run of the one before.
        cut = next(i for i in range(len(across)) if _size(across[i + 1 :]) <= _DEPTH)
        self.outside, self.along, self.inside = across[:cut], across[cut], across[cut + 1 :]
        self.run = -(-self.along.size // -(-self.along.size // (_DEPTH // _size(self.inside))))
        self.lanes = lanes = lanes_of(out.dtype, target.vector_bytes)
        most = target.registers // 8 * (2 if self.rows <= 2 else 1)
        self.vectors = vectors = min(most, -(-self.columns // lanes))
        self.width = vectors * lanes
        self.height = min((target.registers - 1 - vectors) // vectors, 6 if vectors > 2 else 8)
        self.height = min(self.height, self.rows)
        self.depth = self.run * _size(self.inside)
        spans = self.depth * abs(b.strides[1]) * out.dtype.itemsize
        self.packs = b.strides[2] != 1 or (spans > _UNPACKED_BYTES and self.rows > 2 * self.height)

    def cycles(self) -> float:
        """A guess, for a processor with two multiply-adds a cycle."""
        vectors = -(-self.columns // self.lanes)
        sums = self.rows * self.inner * vectors * (0.5 if self.vectors > 1 else 0.6)
        moving = 1 if self.b.strides[2] == 1 else 3 if self.b.strides[1] == 1 else self.lanes
        storing = 1 if self.out.strides[2] == 1 else 1.5 * self.lanes
        packing = self.inner * vectors * moving * self.packs
        return self.batch * (sums + packing + self.rows * vectors * storing)

    def write(self, kernel: Kernel) -> None:
        self.f = f = kernel.function
        out, a, b = map(kernel.pointer, (self.out, self.a, self.b))
        self.panel = f.array(self.depth * self.width, self.out.dtype)
        kernel.parts = -(-self.rows // self.height)
        start, stop = f.arguments[2:]
        block = max(_BLOCK_BYTES // (self.depth * self.out.dtype.itemsize * self.height), 1) + 1
        whole, rest = divmod(self.along.size, self.run)
        with f.range(0, self.batch) as i, f.range(start, stop, block) as first:
            tiles = first, (f.as_value(first, start.dtype) + block).at_most(stop)
            out, a, b = (
                p + i * x.strides[0] for p, x in zip((out, a, b), self._views, strict=True)
            )
            with f.range(0, _size(self.outside)) as j:
                a, before = a + _offset(self.outside, j), j * self.along.size
                with f.range(0, whole * self.run, self.run) as k:
                    self._panels(out, a + k * self.along.stride, b, tiles, before + k, self.run)
                if rest:
                    k = whole * self.run
                    self._panels(out, a + k * self.along.stride, b, tiles, before + k, rest)
        f.give()

    @property
    def _views(self) -> tuple[View, View, View]:
        return self.out, self.a, self.b

    def _panels(
        self, out: Pointer, a: Pointer, b: Pointer, tiles: tuple[Index, Value], k: Index, run: int
    ) -> None:
        """Adds the terms of the run that begins at `k`, in the rows of `tiles`."""
        dims = [self.along._replace(size=run), *self.inside]
        depth, b = _size(dims), b + k * (_size(self.inside) * self.b.strides[1])
        whole, rest = divmod(self.columns, self.width)

        def panel(column: Index, width: int) -> None:
            source, step = b + column * self.b.strides[2], self.b.strides[1]
            if self.packs or width % self.lanes:
                self._pack(source, depth, width)
                source, step = self.panel, self.width

            def tile(row: Index, height: int) -> None:
                if len(self.down) == 1:  # then one register addresses all the rows
                    first = a + row * self.down[0].stride
                    rows = [first + i * self.down[0].stride for i in range(height)]
                else:
                    rows = [a + _offset(self.down, row + i) for i in range(height)]
                totals = self._tile(rows, dims, source, step, width)
                corner = out + (row * self.out.strides[1] + column * self.out.strides[2])
                self._store(corner, totals, width, k > 0)

            full, left = divmod(self.rows, self.height)
            with self.f.range(tiles[0], tiles[1].at_most(full)) as index:
                tile(index * self.height, self.height)
            if left:
                with self.f.when(tiles[1] > full):
                    tile(full * self.height, left)

        if whole:
            with self.f.range(0, whole * self.width, self.width) as column:
                panel(column, self.width)
        if rest:
            panel(whole * self.width, rest)

    def _pack(self, b: Pointer, depth: int, width: int) -> None:
        """Copies [depth, width] of b into the panel, with zeros up to a whole vector."""
        f, lanes, (_, down, across) = self.f, self.lanes, self.b.strides
        turns = down == 1 and across != 1 and lanes % 4 == 0
        begin = depth // 4 * 4 if turns else 0

        def vector(column: Index, count: int) -> None:
            source, target = b + column * across, self.panel + column
            if begin:
                with f.range(0, begin, 4) as k:
                    for i, row in enumerate(self._transposed(source + k, count)):
                        (target + (k + i) * self.width).store(row, lanes)
            if begin < depth:
                with f.range(begin, depth) as k:
                    row = (source + k * down).load(count, across).broadcast(count)
                    (target + k * self.width).store(row.resized(lanes), lanes)

        whole, rest = divmod(width, lanes)
        if across == 1 and not rest:
            with f.range(0, depth) as k:
                (self.panel + k * self.width).store((b + k * down).load(width), width)
            return
        if whole:
            with f.range(0, whole * lanes, lanes) as column:
                vector(column, lanes)
        if rest:
            vector(whole * lanes, rest)

    def _transposed(self, b: Pointer, count: int) -> list[Value]:
        """Four rows of `count` columns that each lie in one piece, by shuffles within 4 lanes."""
        zeros, across = self.f.constant(0, b.dtype, 4), self.b.strides[2]
        pieces = [(b + j * across).load(4) if j < count else zeros for j in range(self.lanes)]

        def joined(parts: list[Value]) -> Value:
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [x.shuffle(y, range(2 * x.lanes)) for x, y in pairs]
            return parts[0]

        def mixed(x: Value, y: Value, pattern: tuple[int, ...]) -> Value:
            starts = range(0, self.lanes, 4)
            return x.shuffle(y, [s + i % 4 + i // 4 * self.lanes for s in starts for i in pattern])

        p, q, r, s = (joined(pieces[j::4]) for j in range(4))
        halves = [(mixed(p, q, x), mixed(r, s, x)) for x in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return [mixed(*pair, x) for pair in halves for x in ((0, 1, 4, 5), (2, 3, 6, 7))]

    def _tile(
        self, rows: list[Pointer], dims: list[_Dim], b: Pointer, step: int, width: int
    ) -> list[list[Value]]:
        f, lanes = self.f, self.lanes
        zeros, vectors = f.constant(0, b.dtype, lanes), range(-(-width // lanes))
        totals = [[Variable(zeros) for _ in vectors] for _ in rows]
        with ExitStack() as loops:
            column: Index = 0
            for i, (size, stride) in enumerate(dims):
                k = loops.enter_context(f.range(0, size))
                b, column = b + k * (_size(dims[i + 1 :]) * step), column + k * stride
            loaded = [(b + j * lanes).load(lanes) for j in vectors]
            for row, own in zip(rows, totals, strict=True):
                factor = row[column].broadcast(lanes)
                for total, x in zip(own, loaded, strict=True):
                    total.set(factor.fma(x, total.get()))
        return [[total.get() for total in own] for own in totals]

    def _store(
        self, out: Pointer, totals: list[list[Value]], width: int, adds: Value | bool
    ) -> None:
        _, down, across = self.out.strides

        def write(adding: bool) -> None:
            for i, own in enumerate(totals):
                for j, total in enumerate(own):
                    place = out + (i * down + j * self.lanes * across)
                    count = min(self.lanes, width - j * self.lanes)
                    total = total.resized(count)
                    place.store(
                        total + place.load(count, across) if adding else total, count, across
                    )

        if isinstance(adds, bool):
            return write(adds)
        with self.f.when(adds):
            write(True)
        with self.f.when(~adds):
            write(False)

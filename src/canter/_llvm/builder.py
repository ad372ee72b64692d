"""Writes one function of LLVM's IR as text, through Python's operators.

llvmlite's own builder takes longer to write a function than LLVM takes to compile it.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import torch

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}
Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


def type_of(dtype: torch.dtype, lanes: int) -> str:
    return TYPES[dtype] if lanes == 1 else f"<{lanes} x {TYPES[dtype]}>"


def _literal(number: float, dtype: torch.dtype) -> str:
    if dtype is torch.bool:
        return "true" if number else "false"
    if not dtype.is_floating_point:
        half = 1 << (8 * dtype.itemsize - 1)
        return str((int(number) + half) % (2 * half) - half)
    with np.errstate(over="ignore"):
        rounded = float(np.float32(number) if dtype is torch.float32 else number)
    return "0x" + struct.pack(">d", rounded).hex().upper()


_Method = Callable[["Value", Operand], "Value"]


def _operator(*names: str, compares: bool = False) -> tuple[_Method, _Method]:
    """An operator and its reflection, from its instructions for floats, ints, bytes and bools."""

    def apply(a: "Value", b: "Value") -> "Value":
        name = names[_kind(a.dtype)]
        return a.function.value(
            f"{name} {a}, {b.name}", torch.bool if compares else a.dtype, a.lanes
        )

    return (lambda a, b: apply(*_alike(a, b))), (lambda b, a: apply(*_alike(a, b)))


def _comparison(real: str, whole: str) -> _Method:
    signs = ("", "", "") if whole in ("eq", "ne") else ("s", "u", "u")
    return _operator(f"fcmp {real}", *(f"icmp {sign}{whole}" for sign in signs), compares=True)[0]


def _kind(dtype: torch.dtype) -> int:
    return 0 if dtype.is_floating_point else {torch.uint8: 2, torch.bool: 3}.get(dtype, 1)


class Value:
    """A number or a vector in a register. Numbers and scalars broadcast over vectors.

    `//` and `%` round towards zero, as in C. No two operations are fused unless `fma` says so.
    """

    __slots__ = ("dtype", "function", "lanes", "name", "number")

    def __init__(self, function: "Function", name: str, dtype: torch.dtype, lanes: int) -> None:
        self.function, self.name, self.dtype, self.lanes = function, name, dtype, lanes
        self.number: float | None = None  # of a constant

    def __str__(self) -> str:
        return f"{type_of(self.dtype, self.lanes)} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when its function runs: use `where` or `when`")

    __add__, __radd__ = _operator("fadd", "add", "add", "or")
    __sub__, __rsub__ = _operator("fsub", "sub", "sub", "xor")
    __mul__, __rmul__ = _operator("fmul", "mul", "mul", "and")
    __truediv__, __rtruediv__ = _operator("fdiv")
    __floordiv__, __rfloordiv__ = _operator("", "sdiv", "udiv")
    __mod__, __rmod__ = _operator("frem", "srem", "urem")
    __and__, __rand__ = _operator("", "and", "and", "and")
    __or__, __ror__ = _operator("", "or", "or", "or")
    __xor__, __rxor__ = _operator("", "xor", "xor", "xor")
    __lshift__, __rlshift__ = _operator("", "shl", "shl")
    __rshift__, __rrshift__ = _operator("", "ashr", "lshr")
    __lt__, __le__ = _comparison("olt", "lt"), _comparison("ole", "le")
    __gt__, __ge__ = _comparison("ogt", "gt"), _comparison("oge", "ge")
    eq, ne = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __neg__(self) -> "Value":
        return self._like(f"fneg {self}") if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return (
            self.intrinsic("fabs") if self.dtype.is_floating_point else where(self < 0, -self, self)
        )

    def isnan(self) -> "Value":
        return self.ne(self)

    def all(self) -> "Value":
        """Whether every lane is true."""
        if self.lanes == 1:
            return self
        bits = self.function.assign(f"bitcast {self} to i{self.lanes}")
        return self.function.value(f"icmp eq i{self.lanes} {bits}, -1", torch.bool)

    def at_least(self, low: Operand) -> "Value":
        """It keeps a NaN of its own, and ignores one in `low`. That is one instruction."""
        return where(self < low, low, self)

    def at_most(self, high: Operand) -> "Value":
        return where(self > high, high, self)

    def fma(self, factor: Operand, term: Operand) -> "Value":
        """self * factor + term, rounded once on processors that can."""
        return self.intrinsic("fmuladd", factor, term)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        """One of LLVM's functions on floats. Those that no instruction computes call libm."""
        first, *_ = values = _alike(self, *others)
        kind = type_of(first.dtype, first.lanes)
        symbol = f"@llvm.{name}.{f'v{first.lanes}' * (first.lanes > 1)}f{8 * first.dtype.itemsize}"
        self.function.declarations.add(
            f"declare {kind} {symbol}({', '.join([kind] * len(values))})"
        )
        return first._like(f"call {kind} {symbol}({', '.join(map(str, values))})")

    def libm(self, name: str) -> "Value":
        """A function of the C library, lane by lane."""
        kind, symbol = TYPES[self.dtype], "@" + name + "f" * (self.dtype is torch.float32)
        self.function.declarations.add(f"declare {kind} {symbol}({kind})")
        lanes = (self.lane(i) for i in range(self.lanes))
        return self.function.vector([x._like(f"call {kind} {symbol}({x})") for x in lanes])

    def to(self, dtype: torch.dtype) -> "Value":
        old = self.dtype
        if dtype is old:
            return self
        if dtype is torch.bool:
            return self.ne(0)
        signed, grows = _kind(old) == 1, dtype.itemsize > old.itemsize or old is torch.bool
        if old.is_floating_point and dtype.is_floating_point:
            how = "fpext" if grows else "fptrunc"
        elif old.is_floating_point:  # out of range, LLVM's result would be poison
            wide = torch.int64 if dtype is torch.int64 else torch.int32
            whole = self._cast("fptosi", wide)
            return whole._like(f"freeze {whole}").to(dtype)
        elif dtype.is_floating_point:
            how = "sitofp" if signed else "uitofp"
        elif TYPES[old] == TYPES[dtype]:
            how = "bitcast"
        else:
            how = ("sext" if signed else "zext") if grows else "trunc"
        return self._cast(how, dtype)

    def bits_as(self, dtype: torch.dtype) -> "Value":
        return self._cast("bitcast", dtype)

    def lane(self, index: int) -> "Value":
        if self.lanes == 1:
            return self
        return self.function.value(f"extractelement {self}, i32 {index}", self.dtype)

    def shuffle(self, other: "Value", picks: Sequence[int]) -> "Value":
        """The lanes `picks` of this vector followed by `other`."""
        if len(picks) == 1 or self.lanes == 1:
            both = (self, other)
            return self.function.vector([both[i // self.lanes].lane(i % self.lanes) for i in picks])
        mask = ", ".join(f"i32 {i}" for i in picks)
        text = f"shufflevector {self}, {other}, <{len(picks)} x i32> <{mask}>"
        return self.function.value(text, self.dtype, len(picks))

    def resized(self, lanes: int, filler: float = 0) -> "Value":
        """The first lanes, or all of them followed by `filler`."""
        if lanes == self.lanes:
            return self
        rest = self.function.constant(filler, self.dtype, self.lanes)
        return self.shuffle(rest, [min(i, self.lanes) for i in range(lanes)])

    def broadcast(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        if self.number is not None:
            return self.function.constant(self.number, self.dtype, lanes)
        kind = type_of(self.dtype, lanes)
        first = self.function.value(
            f"insertelement {kind} poison, {self}, i32 0", self.dtype, lanes
        )
        return first._like(f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer")

    def _cast(self, how: str, dtype: torch.dtype) -> "Value":
        text = f"{how} {self} to {type_of(dtype, self.lanes)}"
        return self.function.value(text, dtype, self.lanes)

    def _like(self, instruction: str) -> "Value":
        return self.function.value(instruction, self.dtype, self.lanes)


def _alike(*operands: Operand, lanes: int = 1) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)]
    lanes, like = max(lanes, *(x.lanes for x in values)), values[0]
    return [
        x.broadcast(lanes) if isinstance(x, Value) else like.function.constant(x, like.dtype, lanes)
        for x in operands
    ]


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    """At least one of `yes` and `no` is a `Value`."""
    a, b = _alike(yes, no, lanes=condition.lanes)
    # A scalar condition stays one: as a mask it would become a masked store, which AMD is slow on.
    return a._like(f"select {condition}, {a}, {b}")


class Pointer:
    """The address of an element. Offsets and strides count elements."""

    def __init__(self, function: "Function", name: str, dtype: torch.dtype) -> None:
        self.function, self.name, self.dtype = function, name, dtype
        self._stored = torch.uint8 if dtype is torch.bool else dtype

    def __add__(self, offset: Index) -> "Pointer":
        if isinstance(offset, int) and not offset:
            return self
        steps = f"i64 {offset}" if isinstance(offset, int) else offset
        text = f"getelementptr {TYPES[self._stored]}, ptr {self.name}, {steps}"
        return Pointer(self.function, self.function.assign(text), self.dtype)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Operand) -> None:
        (self + offset).store(value)

    def load(self, lanes: int = 1, stride: int = 1) -> Value:
        """With a stride of 0 it gives a scalar."""
        if lanes > 1 and stride != 1:
            return self.function.vector([self[i * stride] for i in range(lanes if stride else 1)])
        text = f"load {type_of(self._stored, lanes)}, ptr {self.name}, align {self.dtype.itemsize}"
        return self.function.value(text, self._stored, lanes).to(self.dtype)

    def store(self, value: Operand, lanes: int = 1, stride: int = 1) -> None:
        stored = self.function.as_value(value, self.dtype).to(self._stored)
        if lanes > 1 and stride != 1:
            for i in range(lanes):
                self[i * stride] = stored.lane(i)
            return
        align = self.dtype.itemsize
        self.function.emit(f"store {stored.broadcast(lanes)}, ptr {self.name}, align {align}")

    def address(self) -> Value:
        return self.function.value(f"ptrtoint ptr {self.name} to i64", torch.int64)

    def acquire(self) -> Value:
        """An atomic load, after which all that came before the matching `release` is seen."""
        return self.function.value(
            f"load atomic i64, ptr {self.name} acquire, align 8", torch.int64
        )

    def release(self, value: Index) -> None:
        stored = self.function.as_value(value, torch.int64)
        self.function.emit(f"store atomic {stored}, ptr {self.name} release, align 8")

    def prefetch(self) -> None:
        self.function.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.function.emit(f"call void @llvm.prefetch.p0(ptr {self.name}, i32 0, i32 3, i32 1)")


class Variable:
    """A value that loops and branches change. It ends up in a register."""

    def __init__(self, first: Value) -> None:
        self._like = first
        self._place = first.function.allocate(type_of(first.dtype, first.lanes))
        self.set(first)

    def get(self) -> Value:
        like = self._like
        return like._like(f"load {type_of(like.dtype, like.lanes)}, ptr {self._place}")

    def set(self, value: Operand) -> None:
        self._like.function.emit(f"store {_alike(self._like, value)[1]}, ptr {self._place}")


class Function:
    """A function that takes `count` 64-bit integers, addresses among them, and returns one."""

    def __init__(self, count: int) -> None:
        self.arguments = [Value(self, f"%a{i}", torch.int64, 1) for i in range(count)]
        self.declarations: set[str] = set()
        self.lines: list[str] = []
        self._allocations: list[str] = []
        self._labels = 0

    def text(self, name: str) -> str:
        head = f"define i64 @{name}({', '.join(map(str, self.arguments))}) nounwind {{"
        return "\n".join([head, *self._allocations, *self.lines, "unreachable", "}"])

    def emit(self, instruction: str) -> None:
        self.lines.append(instruction)

    def assign(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: torch.dtype, lanes: int = 1) -> Value:
        return Value(self, self.assign(instruction), dtype, lanes)

    def constant(self, number: float, dtype: torch.dtype = torch.int64, lanes: int = 1) -> Value:
        text = _literal(number, dtype)
        out = Value(self, text if lanes == 1 else f"splat ({TYPES[dtype]} {text})", dtype, lanes)
        out.number = number
        return out

    def as_value(self, operand: Operand, dtype: torch.dtype) -> Value:
        return operand.to(dtype) if isinstance(operand, Value) else self.constant(operand, dtype)

    def vector(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        out = Value(self, "poison", lanes[0].dtype, len(lanes))
        for i, lane in enumerate(lanes):
            out = out._like(f"insertelement {out}, {lane}, i32 {i}")
        return out

    def pointer(self, address: Value, dtype: torch.dtype = torch.int64) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {address} to ptr"), dtype)

    def allocate(self, kind: str) -> str:
        name = f"%s{len(self._allocations)}"
        self._allocations.append(f"{name} = alloca {kind}, align 64")
        return name

    def array(self, size: int, dtype: torch.dtype) -> Pointer:
        """Memory on the stack."""
        return Pointer(self, self.allocate(f"[{size} x {TYPES[dtype]}]"), dtype)

    def call(self, address: Value, *arguments: Value) -> Value:
        """Calls another such function."""
        name = self.pointer(address).name
        return self.value(f"call i64 {name}({', '.join(map(str, arguments))})", torch.int64)

    def give(self, result: Index = 0) -> None:
        """Returns from the function. It must end with this."""
        self.emit(f"ret {self.as_value(result, torch.int64)}")
        self.emit(f"{self._label()}:")

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self.emit(f"br {self.as_value(condition, torch.bool)}, label %{inside}, label %{after}")
        self.emit(f"{inside}:")
        yield
        self._go_on(after)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        self._go_on(top := self._label())
        with self.when(condition()):
            yield
            self.emit(f"br label %{top}")
            self.emit(f"{self._label()}:")

    @contextmanager
    def range(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """A for loop. One that runs exactly once gives its index as a Python number."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        counter = Variable(self.as_value(start, torch.int64))
        with self.when(start < stop):
            self._go_on(top := self._label())
            yield (index := counter.get())
            counter.set(following := index + step)
            again, after = following < stop, self._label()
            self.emit(f"br {again}, label %{top}, label %{after}")
            self.emit(f"{after}:")

    def _label(self) -> str:
        self._labels += 1
        return f"b{self._labels}"

    def _go_on(self, label: str) -> None:
        self.emit(f"br label %{label}")
        self.emit(f"{label}:")

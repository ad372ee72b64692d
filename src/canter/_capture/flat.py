"""A graph as one C++ function over raw addresses, which allocates nothing while it runs.

A small network's update makes a few hundred tensors, and that takes as long as its arithmetic.
"""

import ctypes
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from canter._capture.calls import Call, NotFlat, calls_of
from canter._capture.trace import Trace, storage_of

_HEADERS = "".join(Path(__file__).with_name(name).read_text() for name in ("tanh.h", "product.h"))
_SHARED_FROM = 2**20  # multiplications; a smaller product is not worth a second thread
_MAX_SIDE = 512  # with two longer sides, the blocking of BLAS does as well as product.h
_STAGGER = 192  # bytes between buffers, which would otherwise compete for the same cache sets

# `at` has the addresses of the inputs, the outputs and the scratch memory. Each moves by its step.
_SOURCE = """
#include <torch/csrc/inductor/cpp_prefix.h>
#include <cstring>
{headers}
{kernels}
extern "C" int64_t scratch_bytes() {{ return {scratch}; }}
extern "C" const char* run(char** at, const int64_t* steps) {{
  try {{
    {calls}
  }} catch (const std::exception& error) {{
    static thread_local std::string message;
    return (message = error.what()).c_str();
  }}
  if (steps) for (int i = 0; i < {slots}; i++) at[i] += steps[i];
  return nullptr;
}}
"""


def build(trace: Trace, inputs: list[Tensor], options: dict[str, Any]) -> Path:
    """Compile the library. `inputs` are copies of the trace's. Raises `NotFlat`."""
    from torch._inductor import config
    from torch._inductor.codecache import CppCodeCache

    calls, outputs = calls_of(trace.module, inputs, options)
    if not all(x.is_contiguous() for x in outputs):
        raise NotFlat
    slots = len(inputs) + len(outputs)
    read_last = Call(None, outputs, ["const"] * len(outputs))
    places, scratch = _placed([*calls, read_last], inputs, slots)

    def address(x: Tensor) -> str:
        slot, offset = places[storage_of(x)]
        return f"at[{slot}] + {offset + x.storage_offset() * x.element_size()}"

    kernels: dict[str, str] = {}  # by source, the name
    lines = []
    for call in calls:
        if call.source is None:
            name = _product(*call.arguments)
        else:
            name = kernels.setdefault(call.source, f"kernel_{len(kernels)}")
        pairs = zip(call.types, call.arguments, strict=True)
        lines.append(f"{name}({', '.join(f'({kind})({address(x)})' for kind, x in pairs)});")
    for slot, x in enumerate(outputs, len(inputs)):
        lines.append(f"std::memcpy(at[{slot}], {address(x)}, {x.nbytes});")
    source = _SOURCE.format(
        headers=_HEADERS,
        kernels="".join(_kernel(source, name) for source, name in kernels.items()),
        scratch=scratch,
        calls="\n    ".join(lines),
        slots=slots,
    )
    with config.patch(options):
        return Path(CppCodeCache.load(source)._name)


def is_flat(library: Path) -> bool:
    return hasattr(ctypes.CDLL(str(library)), "scratch_bytes")


def _placed(
    calls: list[Call], inputs: list[Tensor], scratch: int
) -> tuple[dict[int, tuple[int, int]], int]:
    """For each storage, its slot in `at` and its offset; and the bytes of scratch memory."""
    places = {storage_of(x): (slot, 0) for slot, x in enumerate(inputs)}
    last = {storage_of(x): call for call in calls for x in call.arguments}
    free: dict[int, list[int]] = defaultdict(list)  # offsets by size; the newest is still cached
    end = 0
    for call in calls:
        sizes = {storage_of(x): x.untyped_storage().nbytes() for x in call.arguments}
        for x, kind in zip(call.arguments, call.types, strict=True):
            if (storage := storage_of(x)) in places or kind.startswith("const"):
                continue
            if not (spare := free[sizes[storage]]):
                spare.append(end)
                end += -(-sizes[storage] // 64) * 64 + _STAGGER
            places[storage] = scratch, spare.pop()
        for storage, size in sizes.items():
            if storage not in places:  # read but never written: a constant that Inductor holds
                raise NotFlat
            if last[storage] is call and places[storage][0] == scratch:
                free[size].append(places[storage][1])
    return places, end


def _kernel(source: str, name: str) -> str:
    source, count = re.subn(r'extern "C"\s+void\s+kernel\(', f"static void {name}(", source)
    if count != 1:
        raise NotFlat
    if "CHECK(" in source:  # of an index. Among several threads, its error would end the process.
        source = re.sub(r"#pragma omp (parallel|for|single).*", "", source)
    return re.sub(r"= (tmp\d+)\.tanh\(\);", r"= canter::tanh(\1);", source)


def _product(a: Tensor, b: Tensor, out: Tensor) -> str:
    """The function of product.h for these shapes and strides."""
    a, b, out = (x if x.ndim == 3 else x[None] for x in (a, b, out))
    sizes = *a.shape[1:], b.shape[2]
    if not min(sizes):
        raise NotFlat
    shapes = ", ".join(
        f"canter::Stack<{', '.join(map(str, (*x.shape, *x.stride())))}>" for x in (a, b, out)
    )
    if sorted(sizes)[1] > _MAX_SIDE or not out.is_contiguous():
        return f"canter::by_torch<{shapes}>"
    threads = torch.get_num_threads() if a.numel() * sizes[2] >= _SHARED_FROM else 1
    return f"canter::product<{shapes}, {threads}>"


class Flat:
    """The loaded library, with scratch memory of its own."""

    def __init__(self, path: Path, trace: Trace) -> None:
        library = ctypes.CDLL(str(path))
        library.scratch_bytes.restype = ctypes.c_int64
        self._run = library.run
        self._run.restype = ctypes.c_char_p
        self._scratch = torch.empty(library.scratch_bytes(), dtype=torch.uint8, device="cpu")
        self._outputs = [
            torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in trace.outputs
        ]
        self._at = self.addresses([*trace.inputs, *self._outputs])

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = list(map(torch.empty_like, self._outputs))
        self._at[:-1] = list(map(Tensor.data_ptr, inputs + outputs))
        self.run(self._at, None)
        return outputs

    def addresses(self, tensors: list[Tensor]) -> Any:
        """What `run` takes for these inputs and outputs, which the caller must keep alive."""
        every = [*tensors, self._scratch]
        return (ctypes.c_int64 * len(every))(*map(Tensor.data_ptr, every))

    def run(self, addresses: Any, steps: Any) -> None:
        if message := self._run(addresses, steps):
            raise RuntimeError(message.decode(errors="replace"))

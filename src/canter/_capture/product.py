"""A matrix product for the CPUs on which torch's BLAS is slow.

On AMD's CPUs it leaves AVX-512 unused. oneDNN, which torch also has, uses it, but takes 15 µs a
call, which is more than a small network's whole product.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from canter._capture.tracing import processor

_SHARED_FROM = 2**21  # multiplications; a smaller product is not worth waking a thread
_MAX_SIDE = 512  # with two longer sides, the blocking of BLAS does as well
_DECLARATION = (
    "AOTITorchError aoti_torch_cpu_product"
    "(AtenTensorHandle a, AtenTensorHandle b, int64_t threads, AtenTensorHandle* out);\n"
)
SOURCE = Path(__file__).with_suffix(".h").read_text()

_library = torch.library.Library("canter", "FRAGMENT")
_library.define(
    "product(Tensor a, Tensor b, int threads) -> Tensor", tags=[torch.Tag.flexible_layout]
)
_library.impl("product", lambda a, b, threads: a.bmm(b), "CompositeExplicitAutograd")


def is_quicker(rows: int, inner: int, columns: int) -> bool:
    narrow_blas = "AuthenticAMD" in processor() and "avx512f" in processor()
    return (
        narrow_blas
        and min(rows, inner, columns) > 0
        and sorted((rows, inner, columns))[1] <= _MAX_SIDE
    )


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, or for two stacks of them."""
    if a.ndim == 2:
        return product(a.unsqueeze(0), b.unsqueeze(0)).squeeze(0)
    threads = torch.get_num_threads() if a.numel() * b.shape[-1] >= _SHARED_FROM else 1
    return torch.ops.canter.product.default(a, b, threads)


def compiler_options(code: str) -> dict[str, Any]:
    """What makes Inductor call the C++ version, if the graph with this `code` has a product."""
    if "canter.product" not in code:
        return {}
    shims = {torch.ops.canter.product.default: [_DECLARATION + SOURCE]}
    return {"aot_inductor.custom_ops_to_c_shims": shims}

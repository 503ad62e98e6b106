"""cuspear's matrix products beside cuBLAS, through PyTorch.

Sizes are MxNxK, and layouts are named as in BLAS for row-major arrays: nt is a @ b.T. Where PyTorch has
several forms of a product, all are timed and the table names the fastest.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from harness import Mean, Row, main
from torch import Tensor
from torch.nn import functional

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, I8, DType
from cuspear.testing.families.gemm import (
    CUBE,
    LAYOUTS,
    MAIN_SIZES,
    MLP,
    Size,
    linear_benchmark,
    product_benchmark,
)


def product(size: Size, dtype: DType = BF16, layout: str = "nt", *, wide: bool = False, **fields: Any) -> Row:
    def oriented(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a.T if layout[0] == "t" else a, b.T if layout[1] == "t" else b

    # cuBLAS has fast int8 kernels only where K is contiguous in both operands, as it is in nt.
    name, multiply = ("_int_mm", torch._int_mm) if dtype == I8 else ("mm", torch.mm)
    return Row(
        product_benchmark(size, dtype, layout, wide=wide),
        {name: lambda a, b: partial(multiply, *oriented(a, b))},
        lambda a, b: torch.mm(*oriented(a.double(), b.double())),
        **fields,
    )


def weight_gradient() -> Row:
    """a.T @ b in float32. cuBLAS may also round to bfloat16, and may compute the transpose."""
    return replace(
        product((1568, 512, 131072), BF16, "tn", wide=True, least_ratio=0.95),
        peers={
            "mm to fp32": lambda a, b: lambda: torch.mm(a.T, b, out_dtype=torch.float32),
            "mm to fp32, transposed": lambda a, b: lambda: torch.mm(b.T, a, out_dtype=torch.float32).T,
            "mm to bf16": lambda a, b: lambda: torch.mm(a.T, b),
            "mm to bf16, transposed": lambda a, b: lambda: torch.mm(b.T, a).T,
        },
    )


def linear_with_gelu() -> Row:
    def unfused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.gelu(functional.linear(x, weight, bias))

    def fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """cuBLASLt's epilogue, which has only the tanh approximation of GELU."""
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)

    peers = {
        "linear, gelu": lambda **inputs: partial(unfused, **inputs),
        "fused tanh GELU": lambda **inputs: partial(fused, **inputs),
    }
    return Row(linear_benchmark(MLP, BF16, "gelu"), peers, unfused, most_us=42)


def host_time() -> Row:
    """The bare public call, without the few microseconds that a case adds around it."""
    row = product(MAIN_SIZES[0], on_host=True, most_us=30)
    bare = replace(row.benchmark, timed=lambda a, b: lambda: {"out": cs.gemm(a, b, trans_b=True)})
    return replace(row, benchmark=bare)


ROWS = [
    *(product(size, least_ratio=0.92, mean=Mean("bfloat16 nt", 1.02)) for size in MAIN_SIZES),
    *(product(CUBE, BF16, layout, least_ratio=0.95) for layout in LAYOUTS[1:]),
    product(CUBE, F16, least_ratio=0.95),
    weight_gradient(),
    linear_with_gelu(),
    product(CUBE, I8, least_ratio=1.2),
    product(CUBE, F32, least_ratio=0.95),
    product(CUBE, backend="portable", least_ratio=0.6),
    host_time(),
]

if __name__ == "__main__":
    torch.set_float32_matmul_precision("highest")  # True float32, and not tf32.
    main(ROWS, __doc__)

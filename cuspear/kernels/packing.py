"""The host's side of cuda_src/common/packing.cuh."""

from typing import Any

from cuspear.kernels.copy import index_argument
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor


def packing_fields(plan: Plan, cu_seqlens: Tensor | None, batch: int, tokens: int) -> dict[str, Any]:
    """The struct Packing."""
    count = batch if cu_seqlens is None else cu_seqlens.size - 1
    return {"cu_seqlens": index_argument(plan, cu_seqlens), "count": count, "tokens": tokens}

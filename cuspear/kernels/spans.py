"""The host's side of cuda_src/common/spans.cuh."""

from typing import Any

from cuspear.kernels.copy import index_argument
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

MAX_TOKENS = 2**30  # In all rows together, and sequences too: sums of their numbers fit an int.


def span_fields(plan: Plan, data: Tensor, cu_seqlens: Tensor | None) -> dict[str, Any]:
    """The struct Spans for `data` [batch, token, ...]."""
    batch, tokens = data.shape[:2]
    count = batch if cu_seqlens is None else cu_seqlens.size - 1
    if max(batch * tokens, count) > MAX_TOKENS:
        raise ValueError(
            f"a call takes up to {MAX_TOKENS} tokens and as many sequences, got {batch * tokens} and {count}"
        )
    return {"cu_seqlens": index_argument(plan, cu_seqlens), "count": count, "tokens": tokens}

"""The host's side of cuda_src/common/packing.cuh."""

from typing import Any

from cuspear.kernels.copy import index_argument
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

MAX_COUNT = 2**30 - 64  # Two such counts and a little more fit an int.


def packing_fields(plan: Plan, cu_seqlens: Tensor | None, batch: int, tokens: int) -> dict[str, Any]:
    """The struct Packing."""
    count = batch if cu_seqlens is None else cu_seqlens.size - 1
    return {"cu_seqlens": index_argument(plan, cu_seqlens), "count": count, "tokens": tokens}


def check_counts(caller: str, tokens: int, sequences: int) -> None:
    """For kernels that number the tokens of all rows, and the sequences, with one int."""
    if max(tokens, sequences) > MAX_COUNT:
        raise ValueError(
            f"{caller} takes up to {MAX_COUNT} tokens and as many sequences, got {tokens} and {sequences}"
        )

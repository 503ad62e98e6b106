"""The plan that appends a call's keys and values to a cache. A decode step takes one launch."""

import math
from typing import Any

from cuspear.kernels.packing import packing_fields
from cuspear.kernels.rope import THREADS, cover, rotary_fields
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

STEP_THREADS = 512  # A decode step has few tokens, so each gets more threads.


def plan_append(
    plan: Plan,
    q: Tensor,
    kv_lengths: Tensor,
    recent: Tensor | None,
    *,
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    length: Tensor,
    cu_seqlens: Tensor | None,
    theta: float | None,
    is_ring: bool,
) -> None:
    (batch, per_row, heads, dim), (sequences, kv_heads, capacity, _) = qkv.shape, keys.shape
    packing = packing_fields(plan, cu_seqlens, batch, per_row)
    lengths = {"length": length, "kv_lengths": kv_lengths, "capacity": capacity, "is_ring": int(is_ring)}
    cache = {"keys": keys, "values": values, "recent": recent or Tensor.absent(5, qkv.dtype)}
    columns = dim if theta is None else dim // 2  # A thread that turns a run also takes its partner.
    width = math.gcd(columns, *(x.vector_width() for x in (qkv, q, keys, values, recent) if x))
    common: dict[str, Any] = {"cache": cache, "lengths": lengths, "kv_heads": kv_heads, "dim": dim}

    if recent:
        plan.launch(
            Kernel("rope/unroll_ring.cuh", "rope::unroll_ring", T=qkv.dtype, kWidth=width),
            grid=ceil_div(sequences * kv_heads * (capacity - 1) * (dim // width), THREADS),
            block=THREADS,
            **common,
            sequences=sequences,
        )
    is_step = per_row == 1 and cu_seqlens is None
    plan.launch(
        Kernel("rope/append.cuh", "rope::append", T=qkv.dtype, kWidth=width, kTurns=theta is not None),
        **cover(batch * per_row, heads * columns // width, dim, STEP_THREADS if is_step else THREADS),
        q=q,
        qkv=qkv,
        packing=packing,
        rotary=rotary_fields(theta or 1.0, dim),
        **common,
        heads=q.shape[2],
        advances=int(is_step),
    )
    if not is_step:
        kernel = Kernel("rope/advance.cuh", "rope::advance")
        plan.launch(
            kernel, grid=ceil_div(sequences, THREADS), block=THREADS, lengths=lengths, packing=packing
        )

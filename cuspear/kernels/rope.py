"""The plan for rotary embedding, and what the KV cache's kernels share with it."""

import math
from typing import Any

import numpy as np

from cuspear.dtypes import F32, I32
from cuspear.kernels.divisor import divisor
from cuspear.kernels.packing import packing_fields
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

MAX_DIM = 8192  # A token's sines and cosines wait in shared memory.
THREADS = 128
RATE_BYTES = 8  # A double.


def plan_rope(
    plan: Plan,
    y: Tensor,
    *,
    x: Tensor,
    theta: float,
    positions: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    direction: int = 1,
) -> None:
    """Without `positions`, each token is at its index in its sequence."""
    if x.size == 0:
        return
    batch, tokens, heads, dim = x.shape
    width = math.gcd(dim // 2, x.vector_width(), y.vector_width())
    positions = positions.broadcast_to((batch, tokens)) if positions else Tensor.absent(2, I32)
    runs = dim // (2 * width)
    at_once = VECTOR_BYTES // (width * x.dtype.itemsize)
    shape = cover(batch * tokens, ceil_div(heads * runs, at_once), dim, THREADS)
    shape["shared_bytes"] += dim // 2 * RATE_BYTES
    plan.launch(
        Kernel(
            "rope/rope.cuh", "rope::rope", T=x.dtype, Position=positions.dtype, kWidth=width, kRuns=at_once
        ),
        **shape,
        y=y,
        x=x,
        positions=positions,
        packing=packing_fields(plan, cu_seqlens, batch, tokens),
        rotary=rotary_fields(theta, dim),
        runs=divisor(runs),
        heads=heads,
        direction=direction,
    )


def cover(tokens: int, items: int, dim: int, threads: int) -> dict[str, Any]:
    """A launch in which each row of a block's threads takes one token, of `items` pieces of work."""
    across = min(next_power_of_two(items), threads)
    down = threads // across
    return {
        "grid": ceil_div(tokens, down),
        "block": (across, down),
        "shared_bytes": down * dim * F32.itemsize,
    }


def rotary_fields(theta: float, dim: int, axes: int = 1) -> dict[str, Any]:
    """The struct Rotary of cuda_src/rope/rotary.cuh."""
    step = -2 * axes * math.log2(theta) / dim
    high = float(np.float32(step))
    return {"pairs": dim // 2, "step_high": high, "step_low": step - high}

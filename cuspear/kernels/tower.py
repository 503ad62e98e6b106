"""Plans for the two fusions of the GLM vision tower."""

import math

from cuspear.dtypes import I32
from cuspear.kernels.copy import converted, staged_input
from cuspear.kernels.rope import cover, rotary_fields
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two
from cuspear.runtime.tensor import Tensor

THREADS = 128


def plan_norm_and_turn(
    plan: Plan,
    _: None,
    *,
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    eps: float,
    theta: float,
) -> None:
    patches, _three, heads, dim = qkv.shape
    if qkv.size == 0:
        return
    if not qkv.is_vectorized():
        raise ValueError("norm_and_turn: qkv is written in place, and its heads must be aligned to 16 bytes")
    q_weight, k_weight = (staged_input(plan, x, Tensor.is_vectorized) for x in (q_weight, k_weight))
    width = math.gcd(dim // 2, qkv.vector_width())
    lanes = next_power_of_two(dim // 2 // width)
    launch = cover(patches, heads * lanes, dim, THREADS)
    launch["grid"] = launch["grid"], ceil_div(heads * lanes, launch["block"][0])
    plan.launch(
        Kernel("tower/norm_and_turn.cuh", "tower::norm_and_turn", T=qkv.dtype, kWidth=width, kLanes=lanes),
        **launch,
        qkv=qkv,
        q_weight=q_weight,
        k_weight=k_weight,
        positions=converted(plan, positions, I32),
        rotary=rotary_fields(theta, dim, axes=2),
        patches=patches,
        heads=heads,
        eps=float(eps),
    )


def plan_limited_swiglu(plan: Plan, y: Tensor, *, x: Tensor, limit: float) -> None:
    """y must be row-major."""
    rows, columns = y.shape
    x = staged_input(plan, x, lambda x: x.strides[-1] == 1)
    width = math.gcd(columns, x.vector_width(), y.vector_width())
    plan.launch(
        Kernel("tower/limited_swiglu.cuh", "tower::limited_swiglu", T=x.dtype, kWidth=width),
        grid=ceil_div(y.size // width, THREADS),
        block=THREADS,
        y=y,
        x=x,
        rows=rows,
        columns=columns,
        limit=float(limit),
    )

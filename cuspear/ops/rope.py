"""Rotary position embedding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cuspear.dtypes import I32, Array
from cuspear.kernels.rope import MAX_DIM, plan_rope
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.gradient import gradient_of, hold, taking_blame
from cuspear.reference import rope as reference
from cuspear.runtime import memory


class RopeGradients(NamedTuple):
    x: Array


def rope(x: Array, positions: Array, *, theta: float = 10000.0, out: Array = None) -> Array:
    """x [B,T,H,D] with each pair of columns (i, i + D/2) turned by the angle position * theta^(-2i/D).

    `positions` are int32 values, [B,T] or the same [T] for every row; negative ones turn back. The angles are
    reduced in float64, so they stay accurate at any position.
    """
    return ROPE({"x": x, "positions": positions}, out, theta=theta)


@taking_blame
def rope_vjp(
    x: Array, positions: Array, *, theta: float = 10000.0, out: Array = None
) -> tuple[Array, Callable[[Array], RopeGradients]]:
    """`rope`, and a pullback that turns the result's gradient back. It holds only `positions`."""
    if memory.is_array(positions):
        hold("rope_vjp", out, positions=positions)
    y = rope(x, positions, theta=theta, out=out)
    x = memory.adopt(x, "rope_vjp: x")
    like_y = Result(x.shape, x.dtype)

    def pullback(dy: Array) -> RopeGradients:
        arrays = {"x": gradient_of(like_y, "rope_vjp: dy", dy), "positions": positions}
        return RopeGradients(ROPE(arrays, theta=theta, direction=-1))

    return y, pullback


def rope_in_place(x: Array, *, theta: float, cu_seqlens: Array = None, direction: int = 1) -> None:
    """`rope_from_start` written over x; a `direction` of -1 turns back. Private to nn.Attention."""
    ROPE_IN_PLACE({"x": x, "cu_seqlens": cu_seqlens}, theta=theta, direction=direction)


def rope_from_start(x: Array, *, theta: float, cu_seqlens: Array = None) -> Array:
    """`rope` with each token at its index in its sequence. Private to nn.Attention."""
    return ROPE_FROM_START({"x": x, "cu_seqlens": cu_seqlens}, theta=theta)


def checked_theta(name: str, theta: Any) -> float:
    if checks.scalar(name, theta) <= 0:
        raise ValueError(f"{name} must be positive, got {theta}")
    return float(theta)


def _check_data(x: Array, theta: float) -> Result:
    checks.array("x", x, list("BTHD"))
    if x.shape[3] % 2 or x.shape[3] > MAX_DIM:
        raise ValueError(f"the head dim of x must be even and at most {MAX_DIM}, got {x.shape[3]}")
    checked_theta("theta", theta)
    return Result(x.shape, x.dtype)


def _check(x: Array, positions: Array, theta: float, direction: int = 1) -> Result:
    result = _check_data(x, theta)
    checks.indices("positions", positions, None)
    batch, tokens = x.shape[:2]
    is_shared = positions.shape in ((tokens,), (1, tokens))
    checks.indices("positions", positions, positions.shape if is_shared else [batch, tokens])
    if isinstance(positions, np.ndarray) and positions.size:
        low, high = int(positions.min()), int(positions.max())
        if low < np.iinfo(I32).min or high > np.iinfo(I32).max:
            raise ValueError(f"positions must fit in int32, got values from {low} to {high}")
    return result


def _check_from_start(x: Array, cu_seqlens: Array, theta: float) -> Result:
    result = _check_data(x, theta)
    checks.sequence_count(cu_seqlens, *x.shape[:2])
    return result


def _check_in_place(x: Array, cu_seqlens: Array, theta: float, direction: int) -> tuple[None]:
    _check_from_start(x, cu_seqlens, theta)
    return (None,)


ROPE = Op("rope", _check, reference.rope, plan_rope, indices=("positions",))
ROPE_FROM_START = Op(
    "Attention", _check_from_start, reference.rope_from_start, plan_rope, indices=("cu_seqlens",)
)
ROPE_IN_PLACE = Op(
    "Attention",
    _check_in_place,
    reference.rope_in_place,
    lambda plan, _, x, **others: plan_rope(plan, x, x=x, **others),
    updates=("x",),
    indices=("cu_seqlens",),
)

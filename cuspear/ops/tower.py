"""Private ops of the GLM vision tower."""

from cuspear.dtypes import Array
from cuspear.kernels.tower import plan_limited_swiglu, plan_norm_and_turn
from cuspear.ops import checks
from cuspear.ops.attention import MAX_HEAD_DIM
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.norm import check_eps
from cuspear.ops.rope import checked_theta
from cuspear.reference import tower as reference


def norm_and_turn(
    qkv: Array, q_weight: Array, k_weight: Array, positions: Array, *, eps: float, theta: float
) -> None:
    """Replace each head of q and k in qkv [N,3,H,D] by its RMS norm with a 2-D rotary embedding.

    `positions` [N,2] holds a patch's row y and column x. With w_j = theta^(-4j/D), the D/2 angles are all
    y * w_j and then all x * w_j. Angle m turns the columns m and m + D/2.
    """
    arrays = {"qkv": qkv, "q_weight": q_weight, "k_weight": k_weight, "positions": positions}
    NORM_AND_TURN(arrays, eps=eps, theta=theta)


def limited_swiglu(x: Array, *, limit: float) -> Array:
    """silu(min(gate, limit)) * clip(up, -limit, limit), where each row of x is [gate, up]."""
    return LIMITED_SWIGLU({"x": x}, limit=limit)


def check_head_dim(dim: int) -> None:
    if dim % 8 or not 0 < dim <= MAX_HEAD_DIM:
        raise ValueError(f"the head dim must be a multiple of 8 up to {MAX_HEAD_DIM}, got {dim}")


def _check_norm_and_turn(
    qkv: Array, q_weight: Array, k_weight: Array, positions: Array, eps: float, theta: float
) -> tuple[None]:
    checks.array("qkv", qkv, ["N", 3, "H", "D"])
    check_head_dim(qkv.shape[3])
    checks.array("q_weight", q_weight, qkv.shape[3:], [qkv.dtype])
    checks.array("k_weight", k_weight, qkv.shape[3:], [qkv.dtype])
    checks.indices("positions", positions, [qkv.shape[0], 2])
    check_eps(eps)
    checked_theta("theta", theta)
    return (None,)


def _check_limited_swiglu(x: Array, limit: float) -> Result:
    checks.array("x", x, ["N", "2M"])
    rows, columns = x.shape
    if columns % 2:
        raise ValueError(f"x must have an even number of columns, got {columns}")
    checks.scalar("limit", limit)
    return Result((rows, columns // 2), x.dtype)


NORM_AND_TURN = Op(
    "norm_and_turn",
    _check_norm_and_turn,
    reference.norm_and_turn,
    plan_norm_and_turn,
    updates=("qkv",),
    indices=("positions",),
)
LIMITED_SWIGLU = Op("limited_swiglu", _check_limited_swiglu, reference.limited_swiglu, plan_limited_swiglu)

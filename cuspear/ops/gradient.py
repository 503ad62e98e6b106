"""What a pullback accepts as the gradient of a result."""

from cuspear.dtypes import Array
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import copy
from cuspear.runtime import memory


def gradient_of(result: Result, name: str, dy: Array) -> Array:
    """`dy`, which must have the shape of `result`, in that one's type."""
    dy = memory.adopt(dy, name)
    if dy.shape == result.shape and dy.dtype == result.dtype:
        return dy
    checks.array(name, dy, result.shape)
    return copy(dy, dtype=result.dtype)

"""Checking what a layer is given, so that an error names the layer and not an op inside it."""

from collections.abc import Sequence

from cuspear.dtypes import Array
from cuspear.ops import checks
from cuspear.runtime import memory


def checked_rows(layer: str, x: Array, weight: Array) -> Array:
    """x [..., K], in the type of `weight` [N, K]."""
    x = memory.adopt(x, f"{layer}: x")
    if x.shape[-1:] != weight.shape[1:] or x.dtype != weight.dtype:
        _check(layer, x, x.shape[:-1], weight)
    return x


def checked_sequences(layer: str, x: Array, weight: Array) -> Array:
    """x [B, T, K], in the type of `weight` [N, K]."""
    x = memory.adopt(x, f"{layer}: x")
    if x.shape[2:] != weight.shape[1:] or x.dtype != weight.dtype:
        _check(layer, x, ["B", "T"], weight)
    return x


def checked_residual(layer: str, residual: Array, x: Array, width: int) -> Array:
    """None, or what can be added to a result of that width for x."""
    if residual is None:
        return None
    residual, shape = memory.adopt(residual, f"{layer}: residual"), (*x.shape[:-1], width)
    if residual.shape != shape or residual.dtype != x.dtype:
        checks.array(f"{layer}: residual", residual, shape, checks.beside(x))
    return residual


def _check(layer: str, x: Array, leading: Sequence[int | str], weight: Array) -> None:
    weight = memory.adopt(weight, f"{layer}: weight")
    checks.array(f"{layer}: x", x, [*leading, weight.shape[1]], [weight.dtype])

"""The private ops of nn.Embedding."""

from collections.abc import Callable

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.kernels.embedding import MAX_COUNT, plan_embedding, plan_embedding_backward
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.gradient import gradient_of
from cuspear.reference import embedding as reference


def embedding(weight: Array, ids: Array) -> Array:
    return EMBEDDING({"weight": weight, "ids": ids})


def embedding_vjp(weight: Array, ids: Array) -> tuple[Array, Callable[..., Array]]:
    """`pullback(dy, addend=None)` gives the float32 gradient of weight, plus `addend` in the same pass."""
    y = embedding(weight, ids)
    like_y = Result(y.shape, y.dtype)

    def pullback(dy: Array, addend: Array = None) -> Array:
        arrays = {"dy": gradient_of(like_y, "Embedding: dy", dy), "ids": ids, "addend": addend}
        return EMBEDDING_BACKWARD(arrays, count=weight.shape[0])

    return y, pullback


def _check_ids(ids: Array, count: int, dim: int) -> None:
    checks.indices("ids", ids, None)
    if max(ids.size, count, dim) > MAX_COUNT:
        raise ValueError(f"tokens, count and dim can each be up to {MAX_COUNT}, got {ids.size, count, dim}")
    if isinstance(ids, np.ndarray):
        checks.below("ids", ids, count)


def _check(weight: Array, ids: Array) -> Result:
    checks.array("weight", weight, ["count", "dim"])
    _check_ids(ids, *weight.shape)
    return Result((*ids.shape, weight.shape[1]), weight.dtype)


def _check_backward(dy: Array, ids: Array, addend: Array, count: int) -> Result:
    _check_ids(ids, count, dy.shape[-1])
    dweight = Result((count, dy.shape[-1]), compute_type(dy.dtype))
    if addend is not None:
        checks.array("addend", addend, dweight.shape, [dweight.dtype])
    return dweight


EMBEDDING = Op("Embedding", _check, reference.embedding, plan_embedding, indices=("ids",))
EMBEDDING_BACKWARD = Op(
    "Embedding", _check_backward, reference.embedding_backward, plan_embedding_backward, indices=("ids",)
)

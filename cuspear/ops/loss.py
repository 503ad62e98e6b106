"""The cross-entropy loss."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cuspear.dtypes import I32, Array, compute_type
from cuspear.kernels.loss import MAX_SIDE, plan_cross_entropy, plan_cross_entropy_backward
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.gradient import taking_blame
from cuspear.reference import loss as reference


class CrossEntropyGradients(NamedTuple):
    logits: Array


def cross_entropy(logits: Array, targets: Array, *, ignore_index: int = -100) -> Array:
    """The mean of -log softmax(logits)[target], as a float32 array with no axes on the device of the logits.

    logits is [..., classes], and may hold -inf. `targets` [...] are integers, on the host or on the device.
    Rows whose target is `ignore_index` do not count, and the mean of no rows is NaN. Any other target that
    names no class is a ValueError if it is on the host, and makes the loss NaN if it is on the GPU.
    """
    return CROSS_ENTROPY({"logits": logits, "targets": targets}, ignore_index=ignore_index)[0]


@taking_blame
def cross_entropy_vjp(
    logits: Array, targets: Array, *, ignore_index: int = -100
) -> tuple[Array, Callable[[Any], CrossEntropyGradients]]:
    """`cross_entropy`, and a pullback from the loss's gradient (1.0, usually) to that of the logits.

    The pullback takes a number or an array with no axes. Its result has the type of the logits, and zeros in
    the rows that are ignored. It holds the inputs by reference, and saves two floats for each row.
    """
    held = {"logits": logits, "targets": targets}
    loss, softmax, count = CROSS_ENTROPY(held, ignore_index=ignore_index)

    def pullback(dloss: Any) -> CrossEntropyGradients:
        scale, array = (float(dloss), None) if isinstance(dloss, numbers.Real) else (1.0, dloss)
        if dloss is None:
            raise TypeError("cross_entropy_vjp: dloss must be a number or an array, got None")
        arrays = {**held, "softmax": softmax, "count": count, "dloss": array}
        return CrossEntropyGradients(CROSS_ENTROPY_BACKWARD(arrays, scale=scale, ignore_index=ignore_index))

    return loss, pullback


def _check(logits: Array, targets: Array, ignore_index: int) -> tuple[Result, Result, Result]:
    checks.array("logits", logits, None)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must have shape [..., classes] with a class, got {list(logits.shape)}")
    checks.indices("targets", targets, logits.shape[:-1])
    classes, limits = logits.shape[-1], np.iinfo(I32)
    if max(targets.size, classes) > MAX_SIDE:
        raise ValueError(f"logits can have up to {MAX_SIDE} rows and classes, got {list(logits.shape)}")
    if checks.count("ignore_index", ignore_index, limits.min) > limits.max:
        raise ValueError(f"ignore_index must fit in int32, got {ignore_index}")
    if isinstance(targets, np.ndarray):
        checks.below("targets other than ignore_index", targets[targets != int(ignore_index)], classes)
    wide = compute_type(logits.dtype)
    return Result((), wide), Result((targets.size, 2), wide), Result((), wide)


def _check_backward(
    logits: Array, targets: Array, dloss: Array, scale: float, ignore_index: int, **saved: Array
) -> Result:
    _check(logits, targets, ignore_index)
    checks.scalar("dloss", scale)
    if dloss is not None:
        checks.array("dloss", dloss, [])
    return Result(logits.shape, logits.dtype)


CROSS_ENTROPY = Op("cross_entropy", _check, reference.cross_entropy, plan_cross_entropy, indices=("targets",))
CROSS_ENTROPY_BACKWARD = Op(
    "cross_entropy_vjp",
    _check_backward,
    reference.cross_entropy_backward,
    plan_cross_entropy_backward,
    indices=("targets",),
)

"""The cross-entropy: the mean of -log softmax(logits)[target] over the rows that are not ignored."""

import numpy as np

from cuspear.dtypes import F64, Array, compute_type


def cross_entropy(logits: Array, targets: Array, ignore_index: int) -> tuple[Array, Array, int]:
    """(mean, softmax, how many rows count). Softmax holds each row's peak and sum(exp(logits - peak))."""
    counted, rows, classes = _counted_rows(logits, targets, ignore_index)
    peak = rows.max(axis=1)
    shifted = rows - peak[:, None]
    total = np.exp(shifted).sum(axis=1)
    losses = np.log(total) - shifted[np.arange(len(rows)), classes]
    softmax = np.tile([0.0, 1.0], (counted.size, 1))
    softmax[counted] = np.stack([peak, total], axis=1)
    return losses.sum(dtype=F64) / len(rows), softmax, len(rows)


def cross_entropy_backward(
    logits: Array, targets: Array, softmax: Array, count: Array, dloss: Array, scale: float, ignore_index: int
) -> Array:
    """(softmax - one_hot) * scale * dloss / count, and zeros in the rows that are ignored."""
    counted, rows, classes = _counted_rows(logits, targets, ignore_index)
    peak, total = np.split(softmax[counted], 2, axis=1)
    excess = np.exp(rows - peak) / total
    excess[np.arange(len(rows)), classes] -= 1
    dlogits = np.zeros((counted.size, logits.shape[-1]), rows.dtype)
    dlogits[counted] = excess * (scale * (1.0 if dloss is None else float(dloss)) / count)
    return dlogits.reshape(logits.shape)


def _counted_rows(logits: Array, targets: Array, ignore_index: int) -> tuple[Array, Array, Array]:
    """Which rows count, their logits and their targets."""
    targets = targets.ravel().astype(np.int64)
    counted = targets != ignore_index
    rows = logits.reshape(-1, logits.shape[-1])[counted].astype(compute_type(logits.dtype), copy=False)
    return counted, rows, targets[counted]

"""The residual stream of a language model."""

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.reference.norm import rms_norm


def add_and_norm(x: Array, update: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    """x + update in the type of x, and the RMS norm of that."""
    wide = compute_type(x.dtype)
    total = (np.asarray(x, wide) + np.asarray(update, wide)).astype(x.dtype)
    return total, rms_norm(total, weight, eps=eps)


def last_tokens(x: Array, cu_seqlens: Array) -> Array:
    """The last token of each packed sequence, as [N, 1, D]. An empty sequence has zeros."""
    starts, ends = cu_seqlens[:-1], cu_seqlens[1:]
    y = np.zeros((len(ends), 1, x.shape[-1]), x.dtype)
    y[ends > starts, 0] = x[0, ends[ends > starts] - 1]
    return y

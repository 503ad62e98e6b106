"""Looking up rows by id, and the gradient of the table."""

import numpy as np

from cuspear.dtypes import F64, Array


def embedding(weight: Array, ids: Array) -> Array:
    return weight[ids]


def embedding_backward(dy: Array, ids: Array, addend: Array, count: int) -> Array:
    """[count, D]: for each id the sum of its tokens' dy, plus `addend` if there is one."""
    dim = dy.shape[-1]
    order = np.argsort(ids.ravel(), kind="stable")
    present, starts = np.unique(ids.ravel()[order], return_index=True)
    dweight = np.zeros((count, dim))
    # In float64: NumPy adds rows one after another, so a float32 sum for a frequent id would drift.
    dweight[present] = np.add.reduceat(dy.reshape(-1, dim)[order].astype(F64), starts)
    return dweight if addend is None else dweight + addend

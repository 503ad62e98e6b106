"""alpha * a @ b + beta * c."""

import numpy as np

from cuspear.dtypes import F64, I8, I32, Array, DType, compute_type


def gemm(
    a: Array,
    b: Array,
    c: Array = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    out_dtype: DType | None = None,
    tf32: bool = False,
) -> Array:
    """The result before it is rounded to `out_dtype`. `tf32` only permits less precision and is ignored."""
    a = a.swapaxes(-1, -2) if trans_a else a
    b = b.swapaxes(-1, -2) if trans_b else b
    if a.dtype == I8:
        return _integer_gemm(a, b, c, int(alpha), int(beta))
    dtype = compute_type(a.dtype)
    result = alpha * (np.asarray(a, dtype) @ np.asarray(b, dtype))
    return result if c is None else result + beta * np.asarray(c, dtype)


def _integer_gemm(a: Array, b: Array, c: Array, alpha: int, beta: int) -> Array:
    # NumPy's integer matmul has no BLAS behind it. Products are at most 2^14, so float64 sums 2^39 exactly.
    result = alpha * (a.astype(F64) @ b.astype(F64)).astype(np.int64)
    if c is not None:
        result = result + beta * c.astype(np.int64)
    return result.astype(I32)  # Wraps, as int32 arithmetic does.

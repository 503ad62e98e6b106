"""The element types, and the type that each is computed in."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # A NumPy or a CuPy array.
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
I8: DType = np.dtype(np.int8)
I32: DType = np.dtype(np.int32)

FLOATS = (BF16, F16, F32, F64)


def compute_type(dtype: DType) -> DType:
    """The type of sums, states and weight gradients beside data of type `dtype`."""
    return F64 if dtype == F64 else F32

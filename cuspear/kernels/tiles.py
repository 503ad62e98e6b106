"""The host's side of the tile types in cuda_src/common."""

import math

from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import TensorMap

WARPGROUP = 128


def panel_map(tensor: Tensor, rows: int, columns: int) -> TensorMap:
    """The map whose box is one panel of a SharedTile of `rows` x `columns`."""
    width = math.gcd(128, columns * tensor.dtype.itemsize)
    return TensorMap(tensor, (1, 1, rows, width // tensor.dtype.itemsize), swizzle=width)


def strip_store_map(out: Tensor, columns: int) -> TensorMap:
    """The map through which a StripStore writes strips of 16 x `columns`."""
    return panel_map(out, 16, columns)

"""The sources of a case's inputs."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from cuspear.dtypes import F64, FLOATS, Array, DType, Shape
from cuspear.runtime import memory, raw


class HostDraw:
    """Random NumPy arrays. One `name` always gives the same values."""

    def __init__(self, name: str) -> None:
        self._rng = np.random.default_rng(zlib.crc32(name.encode()))

    def normal(self, shape: Shape, dtype: DType, scale: float = 1.0) -> Array:
        return self._rng.normal(0.0, scale, shape).astype(dtype)

    def uniform(self, shape: Shape, dtype: DType, low: float, high: float) -> Array:
        if dtype not in FLOATS:
            return self._rng.integers(int(low), int(high), shape).astype(dtype)
        values = self._rng.uniform(low, high, shape).astype(dtype)
        values[values.astype(F64) >= high] = low  # Rounding can reach the excluded end.
        return values

    def exactly(self, values: Sequence[Any] | Array, dtype: DType) -> Array:
        return np.array(values, dtype, order="C")


class TiledDraw:
    """GPU arrays that are quick to make at any size: about a million random values, repeated."""

    def __init__(self, name: str, device: str) -> None:
        self._host, self._device = HostDraw(name), device

    def normal(self, shape: Shape, dtype: DType, scale: float = 1.0) -> Array:
        return raw.tiled(self._host.normal(_pattern_shape(shape), dtype, scale), shape, self._device)

    def uniform(self, shape: Shape, dtype: DType, low: float, high: float) -> Array:
        return raw.tiled(self._host.uniform(_pattern_shape(shape), dtype, low, high), shape, self._device)

    def exactly(self, values: Sequence[Any] | Array, dtype: DType) -> Array:
        return memory.upload(self._host.exactly(values, dtype), self._device)


class UntouchedDraw:
    """NumPy arrays for a dry run. Their pages are never touched, so any size is free."""

    def normal(self, shape: Shape, dtype: DType, scale: float = 1.0) -> Array:
        return np.empty(shape, dtype)

    def uniform(self, shape: Shape, dtype: DType, low: float, high: float) -> Array:
        if dtype in FLOATS:
            return np.empty(shape, dtype)
        # Ops check the values of indices that are on the host.
        return np.zeros(shape, dtype) if low <= 0 < high else np.full(shape, low, dtype)

    def exactly(self, values: Sequence[Any] | Array, dtype: DType) -> Array:
        return np.array(values, dtype, order="C")


def _pattern_shape(shape: Shape) -> Shape:
    return (min(math.prod(shape), raw.PATTERN_LENGTH),)

"""Arrays as plans see them: everything but the address."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from cuspear.dtypes import Array, DType, Shape

VECTOR_BYTES = 16  # The widest access of a thread, and the alignment that TMA needs.
ABSENT = -1


@dataclass(frozen=True)
class Tensor:
    """A strided view of the array that will be bound to `slot` when the plan runs."""

    slot: int
    shape: Shape
    strides: Shape  # In elements; 0 for an axis of length 1, where any stride would do.
    dtype: DType
    offset: int = 0  # In bytes, from the slot's address.
    misalignment: int = 0  # The slot's address modulo VECTOR_BYTES.

    @classmethod
    def of(cls, array: Array, slot: int, address: int) -> "Tensor":
        """Describe a NumPy or CuPy array whose first element is at `address`."""
        return cls(slot, array.shape, _element_strides(array), array.dtype, 0, address % VECTOR_BYTES)

    @classmethod
    def contiguous(cls, slot: int, shape: Shape, dtype: DType) -> "Tensor":
        """Describe a fresh row-major allocation."""
        strides = tuple(math.prod(shape[axis + 1 :]) if n > 1 else 0 for axis, n in enumerate(shape))
        return cls(slot, shape, strides, dtype)

    @classmethod
    def absent(cls, ndim: int, dtype: DType) -> "Tensor":
        """An optional argument that was not given. The kernel sees a null pointer."""
        return cls(ABSENT, (0,) * ndim, (0,) * ndim, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The range of bytes that holds every element, relative to the slot's address."""
        if self.size == 0:
            return 0, 0
        reach = [
            (n - 1) * step * self.dtype.itemsize for n, step in zip(self.shape, self.strides, strict=True)
        ]
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
        return self.offset + low, self.offset + high + self.dtype.itemsize

    def vector_width(self, axis: int = -1) -> int:
        """How many neighbours along `axis`, from any multiple of that count, one aligned access reaches."""
        axis %= self.ndim
        if self.shape[axis] > 1 and self.strides[axis] != 1:
            return 1
        others = (step * self.dtype.itemsize for i, step in enumerate(self.strides) if i != axis)
        return math.gcd(VECTOR_BYTES, self.misalignment + self.offset, *others) // self.dtype.itemsize

    def is_vectorized(self, axis: int = -1) -> bool:
        """Whether `axis` is contiguous and each run of it starts on a 16-byte boundary."""
        return self.vector_width(axis) * self.dtype.itemsize == VECTOR_BYTES

    def __getitem__(self, index: Any) -> "Tensor":
        """Basic indexing, as in NumPy."""
        items = list(index) if isinstance(index, tuple) else [index]
        if ... not in items:
            items.append(...)
        at, indexed_axes = items.index(...), len(items) - 1 - items.count(None)
        if indexed_axes > self.ndim:
            raise IndexError(f"too many indices for {self.ndim} axes: {index}")
        items[at : at + 1] = [slice(None)] * (self.ndim - indexed_axes)

        shape, strides, first, axes = [], [], 0, zip(self.shape, self.strides, strict=True)
        for item in items:
            n, step = (1, 0) if item is None else next(axes)
            picked = range(1) if item is None else range(n)[item]
            if isinstance(picked, range):
                shape.append(len(picked))
                strides.append(picked.step * step if len(picked) > 1 else 0)
                picked = picked.start
            first += picked * step
        return self._view(shape, strides, 0 if 0 in shape else first)

    def transpose(self, *axes: int) -> "Tensor":
        return self._view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def swapaxes(self, first: int = -1, second: int = -2) -> "Tensor":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(*axes)

    def broadcast_to(self, shape: Shape) -> "Tensor":
        if shape == self.shape:
            return self
        view = np.broadcast_to(self._ghost(), shape)
        return self._view(view.shape, _element_strides(view))

    def reshape(self, *shape: int) -> "Tensor":
        """The same elements under another shape. Raises ValueError if that would take a copy."""
        view = self._ghost().reshape(shape, copy=False)
        return self._view(view.shape, _element_strides(view))

    def can_reshape(self, *shape: int) -> bool:
        try:
            self.reshape(*shape)
        except ValueError:
            return False
        return True

    def merged(self, axis: int) -> "Tensor | None":
        """The view in which `axis` and the next are one axis, if the strides allow it."""
        shape = (*self.shape[:axis], self.shape[axis] * self.shape[axis + 1], *self.shape[axis + 2 :])
        return self.reshape(*shape) if self.can_reshape(*shape) else None

    def _view(self, shape: Sequence[int], strides: Sequence[int], first_element: int = 0) -> "Tensor":
        offset = self.offset + first_element * self.dtype.itemsize
        return Tensor(self.slot, tuple(shape), tuple(strides), self.dtype, offset, self.misalignment)

    def _ghost(self) -> Array:
        """An array of bytes with this layout, for NumPy to do the stride arithmetic on."""
        return unbacked(self.shape, self.strides, itemsize=1, address=VECTOR_BYTES)


def unbacked(shape: Shape, byte_strides: Shape, itemsize: int, address: int) -> Array:
    """A NumPy array at any address, such as a GPU's, so it must never be read."""
    layout = {"shape": shape, "strides": byte_strides, "typestr": f"|V{itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (address, True)}))


def _element_strides(array: Array) -> Shape:
    itemsize, pairs = array.itemsize, zip(array.shape, array.strides, strict=True)
    return tuple([step // itemsize if n > 1 else 0 for n, step in pairs])

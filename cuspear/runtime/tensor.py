"""Arrays as plans see them: everything but the address."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
        return cls(slot, shape, _row_major_strides(shape), dtype)

    @classmethod
    @functools.cache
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
        """How many neighbours along `axis`, from any multiple of that count, one aligned access reaches.

        It is 1 for a strided axis too. A kernel that ignores the last stride needs `has_runs`.
        """
        axis %= self.ndim
        if self.shape[axis] > 1 and self.strides[axis] != 1:
            return 1
        itemsize, others = self.dtype.itemsize, math.gcd(*self.strides[:axis], *self.strides[axis + 1 :])
        return math.gcd(VECTOR_BYTES, self.misalignment + self.offset, others * itemsize) // itemsize

    def has_runs(self, width: int = 1) -> bool:
        """Whether the last axis is contiguous, and aligned for accesses of `width` elements."""
        is_contiguous = self.strides[-1] == 1 or self.shape[-1] == 1 or self.size == 0
        return is_contiguous and self.vector_width() % width == 0

    def is_vectorized(self, axis: int = -1) -> bool:
        """Whether `axis` is contiguous and each run of it starts on a 16-byte boundary."""
        return self.vector_width(axis) * self.dtype.itemsize == VECTOR_BYTES

    def __getitem__(self, index: Any) -> "Tensor":
        """Basic indexing, as in NumPy."""
        items = index if isinstance(index, tuple) else (index,)
        whole_axes = len(self.shape) - len(items) + items.count(None) + items.count(...)
        if whole_axes < 0:
            raise IndexError(f"too many indices for {self.ndim} axes: {index}")
        shape: Shape = ()
        strides: Shape = ()
        first = axis = 0
        for item in items:
            if item is None:
                shape, strides = (*shape, 1), (*strides, 0)
            elif item is ...:
                shape += self.shape[axis : axis + whole_axes]
                strides += self.strides[axis : axis + whole_axes]
                axis += whole_axes
            else:
                picked, step = range(self.shape[axis])[item], self.strides[axis]
                if isinstance(picked, range):
                    shape += (len(picked),)
                    strides += (picked.step * step if len(picked) > 1 else 0,)
                    picked = picked.start
                first += picked * step
                axis += 1
        shape += self.shape[axis:]
        return self._view(shape, strides + self.strides[axis:], 0 if 0 in shape else first)

    def transpose(self, *axes: int) -> "Tensor":
        return self._view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def swapaxes(self, first: int = -1, second: int = -2) -> "Tensor":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(*axes)

    def broadcast_to(self, shape: Shape) -> "Tensor":
        if shape == self.shape:
            return self
        added = len(shape) - self.ndim
        if added < 0 or any(n not in (1, full) for n, full in zip(self.shape, shape[added:], strict=True)):
            raise ValueError(f"cannot broadcast {self.shape} to {shape}")
        return self._view(shape, (0,) * added + self.strides)

    def reshape(self, *shape: int) -> "Tensor":
        """The same elements under another shape. Raises ValueError if that would take a copy."""
        if view := self._reshaped(shape):
            return view
        raise ValueError(f"{self.shape} with strides {self.strides} has no view of shape {shape}")

    def can_reshape(self, *shape: int) -> bool:
        return self._reshaped(shape) is not None

    def merged(self, axis: int) -> "Tensor | None":
        """The view in which `axis` and the next are one axis, if the strides allow it."""
        shape = self.shape
        return self._reshaped((*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))

    def _reshaped(self, shape: Shape) -> "Tensor | None":
        size, given = math.prod(self.shape), math.prod(shape)
        if given < 0:  # One axis is -1, and takes the rest.
            shape = tuple([size // -given if n < 0 else n for n in shape])
            given = math.prod(shape)
        if given != size or -1 in shape:
            return None
        if size == 0:
            return self._view(shape, _row_major_strides(shape))
        # From the last axis on, each new axis takes its length out of a run of evenly spaced elements.
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]
        strides, run, step = [], 1, 0
        for n in reversed(shape):
            while run % n:
                length, stride = axes.pop()
                if run > 1 and stride != run * step:
                    return None
                run, step = run * length, step if run > 1 else stride
            strides.append(step if n > 1 else 0)
            run, step = run // n, step * n
        return self._view(shape, strides[::-1])

    def _view(self, shape: Sequence[int], strides: Sequence[int], first_element: int = 0) -> "Tensor":
        offset = self.offset + first_element * self.dtype.itemsize
        return Tensor(self.slot, tuple(shape), tuple(strides), self.dtype, offset, self.misalignment)


def _row_major_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for n in reversed(shape):
        strides.append(step if n > 1 else 0)
        step *= n
    return tuple(strides[::-1])


def _element_strides(array: Array) -> Shape:
    itemsize, pairs = array.itemsize, zip(array.shape, array.strides, strict=True)
    return tuple([step // itemsize if n > 1 else 0 for n, step in pairs])

"""Moving bytes with the driver alone: nothing to compile, and no reliance on a kernel that is under test."""

import contextlib
from typing import Any

import numpy as np

from cuspear.dtypes import Array, Shape
from cuspear.runtime import libraries, memory
from cuspear.runtime.devices import gpu_index
from cuspear.runtime.tensor import Tensor

# A prime, so that no stride or tile size of an array lines up with the repeats of a pattern.
PATTERN_LENGTH = 1_048_573
# A gap between a view's slices that takes longer to transfer than a further copy takes to start.
SKIPPED_GAP_BYTES = 1 << 18


def using_device(device: str) -> contextlib.AbstractContextManager[Any]:
    """Make a resolved "cuda:N" the current GPU inside a `with` block."""
    return libraries.cupy().cuda.Device(gpu_index(device))


def synchronize() -> None:
    """Wait for all work on the current GPU."""
    libraries.cupy().cuda.runtime.deviceSynchronize()


def copy_bytes(target: Array, source: Array) -> None:
    """Copy between row-major GPU arrays of one size, on the current stream."""
    target.data.copy_from_device_async(source.data, source.nbytes)


def clone(array: Array) -> Array:
    """A copy of a row-major array on the current GPU."""
    result = libraries.cupy().ndarray(array.shape, array.dtype)
    copy_bytes(result, array)
    return result


def tiled(pattern: Array, shape: Shape, device: str) -> Array:
    """A row-major GPU array that repeats the NumPy vector `pattern`."""
    with using_device(device):
        result = libraries.cupy().ndarray(shape, pattern.dtype)
        first = memory.upload(pattern[: result.size], device)
        copy_bytes(result, first)
        filled = first.nbytes
        while filled < result.nbytes:
            (result.data + filled).copy_from_device_async(result.data, min(filled, result.nbytes - filled))
            filled *= 2
    return result


def download_view(view: Array) -> Array:
    """A row-major NumPy copy of a GPU array of any strides."""
    if view.size == 0:
        return np.empty(view.shape, view.dtype)
    tensor = Tensor.of(view, slot=0, address=0)
    low, high = tensor.span
    if high > low + SKIPPED_GAP_BYTES:
        axis = int(np.abs(tensor.strides).argmax())
        gap = abs(view.strides[axis]) * view.shape[axis] - (high - low)
        if gap >= SKIPPED_GAP_BYTES:
            parts = (view[(slice(None),) * axis + (slice(i, i + 1),)] for i in range(view.shape[axis]))
            return np.concatenate([download_view(part) for part in parts], axis)
    spanned = libraries.cupy().ndarray((high - low,), np.uint8, view.data + low).get()
    return np.ndarray(view.shape, view.dtype, spanned, -low, view.strides).copy()

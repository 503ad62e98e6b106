"""Recognising arrays, and moving them between the host and GPUs."""

import sys
from typing import Any

import numpy as np

from cuspear.dtypes import BF16, I32, Array, DType, Shape
from cuspear.runtime import libraries
from cuspear.runtime.devices import CPU, gpu_index

_DLPACK_HOST_MEMORY = (1, 3)  # kDLCPU, and kDLCUDAHost for pinned memory.


def is_array(value: Any) -> bool:
    """Whether `value` is a NumPy array, a CuPy array, or one that can be adopted."""
    return hasattr(value, "__dlpack__")


def is_on_gpu(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def device_of(array: Array) -> str:
    """Where an adopted array lives: "cpu" or "cuda:N"."""
    return f"cuda:{array.data.device_id}" if is_on_gpu(array) else CPU


def address_of(array: Array) -> int:
    return array.data.ptr if is_on_gpu(array) else array.ctypes.data


def adopt(value: Any, name: str) -> Array:
    """`value` as a NumPy or CuPy array, with no copy. Errors call it `name`."""
    if is_on_gpu(value):
        return value
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Tensor and _is_ready_on_gpu(torch, value):
        return libraries.cupy().from_dlpack(torch.utils.dlpack.to_dlpack(value))
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not is_array(value):
        raise TypeError(f"{name} must be a NumPy, CuPy or other DLPack array, got {type(value).__name__}")
    library = np if value.__dlpack_device__()[0] in _DLPACK_HOST_MEMORY else libraries.cupy()
    if library is np and torch and isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        return np.from_dlpack(value.view(torch.int16)).view(BF16)  # NumPy's DLPack has no bfloat16.
    try:
        return library.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be shared with {library.__name__} by DLPack: {error}") from error


def _is_ready_on_gpu(torch: Any, tensor: Any) -> bool:
    """Whether a tensor can skip `__dlpack__`, which spends 15 us on ordering two streams that are one."""
    if not tensor.is_cuda or tensor.requires_grad or tensor.layout is not torch.strided or tensor.is_conj():
        return False
    cuda, device = libraries.cupy().cuda, tensor.get_device()
    stream_of = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # The public way builds an object.
    if stream_of is None or device != cuda.runtime.getDevice():
        return False
    return stream_of(device) == cuda.get_current_stream(device).ptr


def adopt_indices(value: Any, name: str) -> Array:
    """`adopt`, which also takes lists, tuples and ranges."""
    if not isinstance(value, list | tuple | range):
        return adopt(value, name)
    try:
        array = np.asarray(value)
    except ValueError:
        caller, colon, argument = name.rpartition(": ")
        raise ValueError(
            f"{caller}{colon}the rows of {argument} must be equally long, got {value!r:.80}"
        ) from None
    return array if array.size else array.astype(I32)


def empty(shape: Shape, dtype: DType, device: str) -> Array:
    return _made("empty", shape, dtype, device)


def zeros(shape: Shape, dtype: DType, device: str) -> Array:
    return _made("zeros", shape, dtype, device)


def _made(maker: str, shape: Shape, dtype: DType, device: str) -> Array:
    if device == CPU:
        return getattr(np, maker)(shape, dtype)
    cupy = libraries.cupy()
    with cupy.cuda.Device(gpu_index(device)):
        return getattr(cupy, maker)(shape, dtype)


def upload(array: Array, device: str) -> Array:
    """A row-major copy of a NumPy array on a GPU."""
    cupy = libraries.cupy()
    host = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    with cupy.cuda.Device(gpu_index(device)):
        return cupy.asarray(host.view(f"u{host.itemsize}")).view(host.dtype)


def download(array: Array) -> Array:
    """A NumPy copy of a row-major CuPy array. Waits for the current stream."""
    return array.view(f"u{array.itemsize}").get().view(array.dtype)

"""Recording the GPU work of a function as a CUDA graph."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from cuspear.dtypes import Array
from cuspear.runtime import libraries, memory
from cuspear.runtime.devices import gpu_index
from cuspear.runtime.target import setting

# The driver takes up to this much pageable memory into the stream at once, far sooner than CuPy can pin it.
STAGED_BYTES = 64 * 1024


class _Thread(threading.local):
    recording: "Recording | None" = None

    def __init__(self) -> None:
        # By argument name, the latest small upload and what it was made of. A model's layers get the same.
        self.uploads: dict[str, tuple[tuple[Any, ...], Array]] = {}


_thread = _Thread()


class Recording:
    """The launches of `function()` on `device`, none of them run, and the `result` that it returned."""

    def __init__(self, function: Callable[[], Any], device: str) -> None:
        cuda = libraries.cupy().cuda
        self._device = cuda.Device(gpu_index(device))
        # Scratch that is freed while recording is written again at each replay, so no one else may get it.
        self._pool = cuda.MemoryPool()
        self._constants: list[Array] = []
        with (
            self._device,
            cuda.Stream(non_blocking=True) as stream,
            cuda.using_allocator(self._pool.malloc),
            setting(_thread, "recording", self),
        ):
            stream.begin_capture()
            try:
                self.result = function()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # The first error is the one that explains.
                    stream.end_capture()
                raise
            self._graph = stream.end_capture()

    def replay(self) -> None:
        """Run the launches on the current stream."""
        with self._device:
            self._graph.launch()

    def keep_constant(self, array: Array, device: str) -> Array:
        """Upload `array` now, outside the graph and its pool, and keep it for as long as the graph lives."""
        cuda = libraries.cupy().cuda
        with cuda.Stream(non_blocking=True) as stream, cuda.using_allocator(cuda.MemoryPool().malloc):
            self._constants.append(memory.upload(array, device))
            stream.synchronize()
        return self._constants[-1]


def upload_indices(array: Array, device: str, name: str) -> Array:
    """Upload a small host array in a way that is also right while a graph is being recorded.

    Calls may share the result, so it must only be read, and only on the current stream.
    """
    if _thread.recording:
        return _thread.recording.keep_constant(array, device)
    cupy, index = libraries.cupy(), gpu_index(device)
    runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream(index)
    if stream.is_capturing():
        raise ValueError(f"{name} is on the host during a graph capture: use cs.capture, or a device array")
    if not 0 < array.nbytes <= STAGED_BYTES or index != runtime.getDevice() or not array.dtype.isnative:
        return memory.upload(array, device)
    # A copy is ordered only with its own stream, so another stream gets a new one.
    data = array.tobytes()
    source = data, array.shape, array.dtype, index, stream
    if name not in _thread.uploads or _thread.uploads[name][0] != source:
        result, host = cupy.ndarray(array.shape, array.dtype), np.frombuffer(data, np.uint8).ctypes.data
        runtime.memcpyAsync(result.data.ptr, host, len(data), runtime.memcpyHostToDevice, stream.ptr)
        _thread.uploads[name] = source, result
    return _thread.uploads[name][1]


def download_indices(array: Array, name: str) -> Array:
    """A small array whose values decide what is launched, on the host. A graph cannot wait for those."""
    if not memory.is_on_gpu(array):
        return array
    if libraries.cupy().cuda.get_current_stream(array.device.id).is_capturing():
        raise ValueError(f"{name} must stay on the host in a graph: give it to capture by keyword")
    return array.get()

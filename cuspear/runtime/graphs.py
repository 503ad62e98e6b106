"""Recording the GPU work of a function as a CUDA graph."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from cuspear.dtypes import Array
from cuspear.runtime import libraries, memory
from cuspear.runtime.devices import gpu_index
from cuspear.runtime.target import setting


class _Thread(threading.local):
    recording: "Recording | None" = None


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
    """Upload a small host array in a way that is also right while a graph is being recorded."""
    if _thread.recording:
        return _thread.recording.keep_constant(array, device)
    if libraries.cupy().cuda.get_current_stream(gpu_index(device)).is_capturing():
        raise ValueError(f"{name} is on the host during a graph capture: use cs.capture, or a device array")
    return memory.upload(array, device)


def download_indices(array: Array, name: str) -> Array:
    """A small array whose values decide what is launched, on the host. A graph cannot wait for those."""
    if not memory.is_on_gpu(array):
        return array
    if libraries.cupy().cuda.get_current_stream(array.device.id).is_capturing():
        raise ValueError(f"{name} must stay on the host in a graph: give it to capture by keyword")
    return array.get()

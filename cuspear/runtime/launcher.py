"""Running a plan: pack its launches once, then only allocate, patch addresses and launch."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cuspear.dtypes import Array
from cuspear.runtime import libraries
from cuspear.runtime.arguments import MAP_ALIGNMENT, MAP_BYTES
from cuspear.runtime.compiler import Resources
from cuspear.runtime.loader import Function, load_functions
from cuspear.runtime.plan import Launch, Plan
from cuspear.runtime.target import setting
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

Observer = Callable[[Launch, Resources], contextlib.AbstractContextManager[None]]


class _Thread(threading.local):
    observers: tuple[Observer, ...] = ()
    has_context = False


_thread = _Thread()


def observing(observer: Observer) -> contextlib.AbstractContextManager[None]:
    """Make each launch of this thread inside `with observer(launch, resources)`."""
    return setting(_thread, "observers", (*_thread.observers, observer))


@dataclass(slots=True)
class _Map:
    descriptor: Any  # A CUtensorMap that lies within a launch's arguments.
    slot: int
    offset: int
    bound_to: int | None = None  # The slot's address in the last call.


class _PreparedLaunch:
    """A launch with its arguments packed. The driver copies them, so one buffer serves every call."""

    def __init__(self, launch: Launch, function: Function, overlaps_previous: bool) -> None:
        self.launch, self.function = launch, function
        driver = libraries.driver()
        self._launch_kernel, self._replace_address = driver.cuLaunchKernelEx, driver.cuTensorMapReplaceAddress

        data = launch.arguments.data
        memory = bytearray(len(data) + MAP_ALIGNMENT)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        padding = -start % MAP_ALIGNMENT
        start += padding
        memory[padding : padding + len(data)] = data
        self._words = memoryview(memory)[padding : padding + len(data) // 8 * 8].cast("Q")
        self._parameter_list = ctypes.c_void_p(start)
        self._parameters = ctypes.addressof(self._parameter_list)
        self._pointers = [(at // 8, tensor.slot, tensor.offset) for at, tensor in launch.arguments.pointers]
        self._maps: list[_Map] = []
        for at, tensor_map in launch.arguments.maps:
            encoded = tensor_map.encode(address=VECTOR_BYTES)  # Any aligned address, until the first call.
            ctypes.memmove(start + at, encoded.getPtr(), MAP_BYTES)
            in_place = driver.CUtensorMap(_ptr=start + at)
            self._maps.append(_Map(in_place, tensor_map.tensor.slot, tensor_map.tensor.offset))

        self._stream = 0
        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = launch.shared_bytes
        if overlaps_previous and not launch.unit.kernel.is_users:
            # The kernel may start while the one before it drains; see cuda_src/ptx/grid.cuh.
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1

    def run(self, addresses: list[int], stream: int) -> None:
        words = self._words
        for word, slot, offset in self._pointers:
            words[word] = addresses[slot] + offset
        for tensor_map in self._maps:
            if (address := addresses[tensor_map.slot]) != tensor_map.bound_to:
                (status,) = self._replace_address(tensor_map.descriptor, address + tensor_map.offset)
                if status:
                    raise self._failure(status)
                tensor_map.bound_to = address
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        (status,) = self._launch_kernel(self._config, self.function.handle, self._parameters, 0)
        if status:
            raise self._failure(status)

    def _failure(self, status: Any) -> RuntimeError:
        return RuntimeError(f"launching {self.launch.unit.kernel} failed with {status.name}")


class Executable:
    """A plan made ready for one GPU. A run returns `results`, which are its first buffers, or Nones."""

    def __init__(self, plan: Plan, results: Sequence[Tensor | None], device: int) -> None:
        self._cupy = cupy = libraries.cupy()
        self._device = device
        # Looked up once, since a repeated call is to take only microseconds.
        self._current_device, self._current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
        self._new_array, self._new_scratch = cupy.ndarray, cupy.cuda.alloc
        self._results = [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in results]
        scratch = plan.buffers[sum(tensor is not None for tensor in results) :]
        self._scratch_bytes = [tensor.size * tensor.dtype.itemsize for tensor in scratch]
        self._lock = threading.Lock()
        self._bind_context()
        with cupy.cuda.Device(device):
            functions = load_functions([launch.unit for launch in plan.launches], plan.target.arch, device)
            overlaps = plan.target.arch.endswith("a")  # sm_90a and newer.
            self._launches = [
                _PreparedLaunch(*pair, overlaps) for pair in zip(plan.launches, functions, strict=True)
            ]

    def run(self, addresses: list[int]) -> list[Array]:
        """Launch on the current stream. `addresses` holds those of the inputs, and gains the buffers'."""
        if not _thread.has_context:
            self._bind_context()
        if self._current_device() != self._device:
            with self._cupy.cuda.Device(self._device):
                return self.run(addresses)

        # Everything is allocated before the first launch, so running out of memory updates nothing.
        results: list[Array] = []
        for layout in self._results:
            if layout is None:
                results.append(None)
            else:
                results.append(result := self._new_array(*layout))
                addresses.append(result.data.ptr)
        scratch = []  # Goes back to the stream's pool on return, once the launches are queued.
        for nbytes in self._scratch_bytes:
            scratch.append(block := self._new_scratch(nbytes))
            addresses.append(block.ptr)

        stream, observers = self._current_stream(self._device).ptr, _thread.observers
        with self._lock:
            for launch in self._launches:
                if not observers:
                    launch.run(addresses, stream)
                    continue
                with contextlib.ExitStack() as stack:
                    for observer in observers:
                        stack.enter_context(observer(launch.launch, launch.function.resources))
                    launch.run(addresses, stream)
        return results

    def _bind_context(self) -> None:
        # Driver calls need a current context, and a new thread has none until the runtime sets a device.
        runtime = self._cupy.cuda.runtime
        runtime.setDevice(runtime.getDevice())
        _thread.has_context = True

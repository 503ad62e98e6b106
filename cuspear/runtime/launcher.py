"""Running a plan: load its kernels once, then only allocate, patch addresses and launch."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cuspear.dtypes import Array
from cuspear.runtime import cache, compiler, libraries
from cuspear.runtime.arguments import MAP_ALIGNMENT, MAP_BYTES
from cuspear.runtime.compiler import Resources
from cuspear.runtime.kernel import Unit
from cuspear.runtime.libraries import checked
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


@dataclass(frozen=True)
class _Function:
    raw_kernel: Any  # Keeps its cupy.RawModule loaded.
    handle: Any
    resources: Resources


# Never evicted: graphs refer to these, and their number is bounded by that of the kernel variants.
_functions: dict[tuple[Unit, int, str], _Function] = {}


def _load_functions(plan: Plan, device: int) -> dict[Unit, _Function]:
    arch = plan.target.arch
    # A user's file may have been edited since it was loaded, so its contents are part of the key.
    keys = {
        unit: (unit, device, compiler.fingerprint(unit, arch) if unit.kernel.reads_users_files else "")
        for unit in {launch.unit for launch in plan.launches}
    }
    missing = [unit for unit, key in keys.items() if key not in _functions]
    for unit, cubin in zip(missing, cache.fetch_all((unit, arch) for unit in missing), strict=True):
        try:
            function = _load(cubin)
        except libraries.cupy().cuda.driver.CUDADriverError:
            # A shared cache may hold the work of an NVRTC that is too new for this driver.
            function = _load(cache.fetch(unit, arch, rebuild=True))
        _functions.setdefault(keys[unit], function)
    return {unit: _functions[key] for unit, key in keys.items()}


def _load(cubin: cache.Cubin) -> _Function:
    cupy = libraries.cupy()
    raw_kernel = cupy.RawModule(path=str(cubin.path)).get_function(cubin.symbol)
    most_shared = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
    raw_kernel.max_dynamic_shared_size_bytes = most_shared - raw_kernel.shared_size_bytes
    return _Function(raw_kernel, libraries.driver().CUfunction(raw_kernel.kernel.ptr), cubin.resources)


class _PreparedLaunch:
    """A launch with its arguments packed. The driver copies them, so one buffer serves every call."""

    def __init__(self, launch: Launch, function: _Function, overlaps_previous: bool) -> None:
        self.launch, self.function = launch, function
        self._driver = driver = libraries.driver()

        data = launch.arguments.data
        self._memory = ctypes.create_string_buffer(len(data) + MAP_ALIGNMENT)
        start = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % MAP_ALIGNMENT
        ctypes.memmove(start, bytes(data), len(data))
        self._words = (ctypes.c_uint64 * (len(data) // 8)).from_address(start)
        self._parameter_list = ctypes.c_void_p(start)
        self._parameters = ctypes.addressof(self._parameter_list)
        self._pointers = [(at // 8, tensor.slot, tensor.offset) for at, tensor in launch.arguments.pointers]
        self._maps = []
        for at, tensor_map in launch.arguments.maps:
            encoded = tensor_map.encode(address=VECTOR_BYTES)  # Any aligned address, until the first call.
            ctypes.memmove(start + at, encoded.getPtr(), MAP_BYTES)
            in_place = driver.CUtensorMap(_ptr=start + at)
            self._maps.append((in_place, tensor_map.tensor.slot, tensor_map.tensor.offset))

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

    def __call__(self, addresses: list[int], stream: int) -> None:
        driver, words = self._driver, self._words
        for word, slot, offset in self._pointers:
            words[word] = addresses[slot] + offset
        for tensor_map, slot, offset in self._maps:
            checked(driver.cuTensorMapReplaceAddress(tensor_map, addresses[slot] + offset))
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        (status,) = driver.cuLaunchKernelEx(self._config, self.function.handle, self._parameters, 0)
        if status:
            raise RuntimeError(f"launching {self.launch.unit.kernel} failed with {status.name}")


class Executable:
    """A plan made ready for one GPU. `results` are those of its buffers that a run returns."""

    def __init__(self, plan: Plan, results: Sequence[Tensor | None], device: int) -> None:
        self._cupy = libraries.cupy()
        self._device = device
        # Looked up once, since a repeated call is to take only microseconds.
        self._current_device = self._cupy.cuda.runtime.getDevice
        self._current_stream = self._cupy.cuda.get_current_stream
        self._allocate = self._cupy.ndarray
        self._buffers = [(buffer.shape, buffer.dtype) for buffer in plan.buffers]
        self._results = [None if tensor is None else tensor.slot - plan.input_count for tensor in results]
        self._lock = threading.Lock()
        self._bind_context()
        with self._cupy.cuda.Device(device):
            functions = _load_functions(plan, device)
            overlaps = plan.target.arch.endswith("a")  # sm_90a and newer.
            self._launches = [_PreparedLaunch(x, functions[x.unit], overlaps) for x in plan.launches]

    def run(self, addresses: list[int]) -> list[Array]:
        """Launch on the current stream, given each input slot's address."""
        if not _thread.has_context:
            self._bind_context()
        if self._current_device() != self._device:
            with self._cupy.cuda.Device(self._device):
                return self.run(addresses)

        # Everything is allocated before the first launch, so running out of memory updates nothing.
        buffers, addresses = [], addresses.copy()
        for shape, dtype in self._buffers:
            buffers.append(buffer := self._allocate(shape, dtype))
            addresses.append(buffer.data.ptr)
        stream = self._current_stream(self._device).ptr
        with self._lock:
            for launch in self._launches:
                if not _thread.observers:
                    launch(addresses, stream)
                    continue
                with contextlib.ExitStack() as stack:
                    for observer in _thread.observers:
                        stack.enter_context(observer(launch.launch, launch.function.resources))
                    launch(addresses, stream)
        return [None if index is None else buffers[index] for index in self._results]

    def _bind_context(self) -> None:
        # Driver calls need a current context, and a new thread has none until the runtime sets a device.
        runtime = self._cupy.cuda.runtime
        runtime.setDevice(runtime.getDevice())
        _thread.has_context = True

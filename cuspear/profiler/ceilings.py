"""The most that a device can do, measured once when first needed: a large copy and a large product."""

import functools

import numpy as np

from cuspear.dtypes import BF16, F32
from cuspear.ops.gemm import gemm
from cuspear.profiler.timing import Call, time_calls
from cuspear.runtime import raw, target
from cuspear.runtime.devices import CPU, device_info

MEMORY, COMPUTE = "memory", "compute"
GPU_COPY_BYTES, CPU_COPY_BYTES = 1 << 30, 1 << 27  # Read and written together.
GPU_MATRIX_SIDE, CPU_MATRIX_SIDE = 8192, 1024


def bottleneck(flops: float, nbytes: float, device: str) -> str | None:
    """The ceiling under which this work takes longer. None if no work is given."""
    if flops and nbytes:
        return COMPUTE if flops / flops_per_second(device) > nbytes / bytes_per_second(device) else MEMORY
    return COMPUTE if flops else MEMORY if nbytes else None


def copy_call(nbytes: int, device: str) -> Call:
    """A plain copy of random data that reads and writes `nbytes` in all."""
    pattern = np.random.default_rng(0).integers(0, 256, raw.PATTERN_LENGTH, np.uint8)
    if device == CPU:
        source = np.resize(pattern, nbytes // 2)
        return functools.partial(np.copyto, source.copy(), source)
    with raw.using_device(device):
        source = raw.tiled(pattern, (nbytes // 2,), device)
        return functools.partial(raw.copy_bytes, raw.clone(source), source)


@functools.cache
def bytes_per_second(device: str) -> float:
    """Of a copy, counting what is read and what is written."""
    nbytes = CPU_COPY_BYTES if device == CPU else GPU_COPY_BYTES
    return nbytes / _seconds(copy_call(nbytes, device), device)


@functools.cache
def flops_per_second(device: str) -> float:
    """Of cuspear's bf16 matrix product on a GPU, and of NumPy's float32 one on the CPU."""
    # Random values, because tensor cores draw less power and so run faster on zeros.
    pattern = np.random.default_rng(0).standard_normal(raw.PATTERN_LENGTH, F32)
    if device == CPU:
        matrix = np.resize(pattern, (CPU_MATRIX_SIDE, CPU_MATRIX_SIDE))
        return 2 * CPU_MATRIX_SIDE**3 / _seconds(lambda: matrix @ matrix, device)

    a, b = (raw.tiled(pattern.astype(BF16), (GPU_MATRIX_SIDE, GPU_MATRIX_SIDE), device) for _ in range(2))
    fastest = target.backends(device_info(device).arch)[0]
    with target.backend(fastest), target.planned_for(None), target.pinned():
        return 2 * GPU_MATRIX_SIDE**3 / _seconds(lambda: gemm(a, b, trans_b=True), device)


def _seconds(call: Call, device: str) -> float:
    call()
    return time_calls([call], device)[0].ms / 1e3

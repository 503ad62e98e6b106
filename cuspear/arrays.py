"""Making arrays, and moving them between devices and types."""

import math
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from cuspear.dtypes import BF16, F32, FLOATS, Array, DType, Shape
from cuspear.ops import checks
from cuspear.ops.dispatch import copy
from cuspear.runtime import memory
from cuspear.runtime.devices import CPU, resolve_device

Seed: TypeAlias = "int | np.random.Generator | None"  # Quoted, so that numpy.random loads on first use.

# Values drawn from one seed. It is fixed, so that they do not depend on the number of cores.
DRAW_CHUNK = 1 << 18


def randn(
    shape: int | Sequence[int], *, dtype: Any = BF16, device: str | None = None, rng: Seed = None
) -> Array:
    """Standard normal values. `rng` is a seed or a NumPy Generator.

    They are drawn on the host in float32, so a seed gives the same values on every device.
    """
    from concurrent.futures import ThreadPoolExecutor  # Here, to keep `import cuspear` quick.

    with checks.blaming("randn"):
        shape, dtype, generator = _shape(shape), float_type(dtype), random_generator(rng)
    device = resolve_device(device)
    values = np.empty(math.prod(shape), dtype)
    chunks = [values[start : start + DRAW_CHUNK] for start in range(0, values.size, DRAW_CHUNK)]
    seeds = generator.integers(2**63, size=len(chunks))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_fill_normal, chunks, seeds))
    return asarray(values.reshape(shape), device=device)


def zeros(
    shape: int | Sequence[int], *, dtype: Any = BF16, device: str | None = None, rng: Seed = None
) -> Array:
    """An array of zeros. It takes the same arguments as `randn`, and leaves `rng` unused."""
    with checks.blaming("zeros"):
        shape, dtype = _shape(shape), _real_type(dtype)
    return memory.zeros(shape, dtype, resolve_device(device))


def asarray(x: Any, *, dtype: Any = None, device: str | None = None) -> Array:
    """An array, a nested list or a number as an array on `device`, copied only if it must be."""
    with checks.blaming("asarray"):
        array = _adopt(x)
        dtype = _real_type(array.dtype if dtype is None else dtype)
    return _placed(array, dtype, resolve_device(device))


def asnumpy(x: Any, *, dtype: Any = None) -> Array:
    """`x` as a NumPy array. Without `dtype`, bfloat16 widens to float32: NumPy sums bfloat16 wrongly."""
    with checks.blaming("asnumpy"):
        array = _adopt(x)
        default = F32 if array.dtype == BF16 else array.dtype
        dtype = _real_type(default if dtype is None else dtype)
    return _placed(array, dtype, CPU)


def float_type(dtype: Any) -> DType:
    """A `dtype=` argument that must be floating."""
    known = _real_type(dtype)
    if known not in FLOATS:
        raise TypeError(f"dtype must be bfloat16, float16, float32 or float64, got {known}")
    return known


def random_generator(rng: Seed) -> "np.random.Generator":
    """An `rng=` argument as a generator. One that was given is returned itself, so that it advances."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be a seed of 0 or more, or a NumPy Generator, got {rng!r}") from error


def _placed(array: Array, dtype: DType, device: str) -> Array:
    source = memory.device_of(array)
    if source == device != CPU:
        return array if array.dtype == dtype else copy(array, dtype=dtype)
    if source != CPU:
        array = memory.download(array if array.flags.c_contiguous else copy(array))
    with np.errstate(over="ignore"):  # As on the GPU, a value that is too large becomes inf.
        array = array.astype(dtype, copy=False)
    return array if device == CPU else memory.upload(array, device)


def _adopt(x: Any) -> Array:
    array = memory.adopt(x, "x") if memory.is_array(x) else np.asarray(x)
    if not _is_real(array.dtype):
        raise TypeError(f"x must hold real numbers, got {type(x).__name__} of {array.dtype}")
    return array


def _is_real(dtype: DType) -> bool:
    return dtype == BF16 or dtype.kind in "biuf"


def _real_type(dtype: Any) -> DType:
    try:
        is_real = dtype is not None and _is_real(np.dtype(dtype))  # NumPy would read None as float64.
    except TypeError:
        is_real = False
    if not is_real:
        raise TypeError(f"dtype must be a floating, integer or bool type, got {dtype!r}")
    return np.dtype(np.dtype(dtype).type)  # In the machine's byte order.


def _shape(shape: Any) -> Shape:
    lengths = shape if np.iterable(shape) else [shape]
    return tuple(checks.count("each length in shape", n, minimum=0) for n in lengths)


def _fill_normal(chunk: Array, seed: int) -> None:
    chunk[:] = np.random.default_rng(seed).standard_normal(chunk.size, np.float32)

"""Argument checks. Each error names the argument, what came and what is accepted."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuspear.dtypes import F32, F64, FLOATS, Array, DType, Shape, compute_type
from cuspear.runtime import memory

_FLOAT32_MAX = float(np.finfo(F32).max)


class Result(NamedTuple):
    """An array that an op will return."""

    shape: Shape
    dtype: DType


class blaming:
    """Starts the message of a check that fails in its block with the name of what the user called."""

    def __init__(self, caller: str) -> None:
        self._caller = caller

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, TypeError | ValueError):
            error.args = (f"{self._caller}: {error}",)


def array(
    name: str, value: Array, shape: Sequence[int | str] | None, dtypes: Collection[DType] = FLOATS
) -> None:
    """Check the type and, unless it is None, the shape. A string in `shape` names an axis of any length."""
    if value is None:
        raise TypeError(f"{name} must be an array, got None")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {_one_of([d.name for d in dtypes])}, got {value.dtype}")
    if shape is not None and not _has_shape(value.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(value.shape)}")


def _has_shape(shape: Shape, wanted: Sequence[int | str]) -> bool:
    if len(shape) != len(wanted):
        return False
    for axis, n in enumerate(wanted):  # noqa: SIM110, since a generator takes twice as long.
        if n != shape[axis] and not isinstance(n, str):
            return False
    return True


def broadcasts(value: Array, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    return value.ndim <= len(shape) and all(n in (1, full) for n, full in pairs)


def beside(data: Array) -> list[DType]:
    """The types that a gate, a bias or a small weight may have beside `data`."""
    return list(dict.fromkeys([data.dtype, F32]))


def state_types(data: Array) -> list[DType]:
    """The types that a state, or a parameter that stays in float32, may have beside `data`."""
    return list(dict.fromkeys([F32, compute_type(data.dtype)]))


def choice(name: str, value: Any, accepted: Sequence[Any]) -> None:
    if (not isinstance(value, str | int | None) and np.ndim(value)) or value not in accepted:
        raise ValueError(f"{name} must be {_one_of([repr(a) for a in accepted])}, got {value!r}")


def flag(caller: str, name: str, value: Any) -> bool:
    """`value` as a bool. Truth alone will not do: BLAS's "N", for no transpose, is true."""
    if type(value) is bool:
        return value
    choice(f"{caller}: {name}", value, [False, True])
    return bool(value)


def count(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def scalar(name: str, value: Any) -> float:
    """`value` as a float that is finite in float32."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not math.fabs(value) <= _FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    if scalar(name, value) < 0:
        raise ValueError(f"{name} must be at least 0, got {value}")
    return float(value)


def indices(name: str, value: Array, shape: Sequence[int | str] | None) -> None:
    if value is None:
        raise TypeError(f"{name} must be an array or a list, got None")
    if value.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {value.dtype}")
    array(name, value, shape, [value.dtype])


def below(name: str, values: Array, limit: int) -> None:
    """Check that integers on the host can index an axis of length `limit`."""
    if values.size and not 0 <= values.min() <= values.max() < limit:
        raise ValueError(f"{name} must be from 0 to {limit - 1}, got {values.min()} to {values.max()}")


def sequence_count(cu_seqlens: Array, batch: int, tokens: int) -> int:
    """Check `cu_seqlens`, its values too if they are on the host, and return the number of sequences."""
    if cu_seqlens is None:
        return batch
    indices("cu_seqlens", cu_seqlens, ["sequences + 1"])
    if batch != 1:
        raise ValueError(f"cu_seqlens splits a batch of 1, got a batch of {batch}")
    if cu_seqlens.size == 0:
        raise ValueError("cu_seqlens must start with 0, got an empty array")
    if isinstance(cu_seqlens, np.ndarray):
        falls = np.count_nonzero(cu_seqlens[1:] < cu_seqlens[:-1])
        if cu_seqlens[0] != 0 or falls or cu_seqlens[-1] > tokens:
            got = np.array2string(cu_seqlens, threshold=16, separator=", ")
            raise ValueError(
                f"cu_seqlens must start with 0, never fall and end by {tokens} tokens, got {got}"
            )
    return cu_seqlens.size - 1


def writable(name: str, value: Array) -> None:
    """Refuse an array that is read-only, or whose axes do not nest so that elements could share memory."""
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        raise ValueError(f"{name} is written in place, but it is read-only")
    reach = value.itemsize
    for step, n in sorted((abs(step), n) for step, n in zip(value.strides, value.shape, strict=True)):
        if n > 1 and step < reach and value.size:
            raise ValueError(f"{name} is written in place, but its strides {value.strides} overlap")
        reach += (n - 1) * step


def usable_by_kernels(caller: str, name: str, value: Array, takes_float64: bool) -> None:
    if value.dtype == F64 and not takes_float64:
        raise TypeError(
            f"{caller}: {name} is float64, which only the CPU takes; the GPU needs float32 or less"
        )
    if value.size and math.gcd(memory.address_of(value), *value.strides) % value.itemsize:
        raise ValueError(f"{caller}: the elements of {name} must be aligned to their {value.itemsize} bytes")


def _one_of(words: list[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"

"""Packing named Python values into the struct that a kernel takes.

| Python    | C++                                      |
|-----------|------------------------------------------|
| int       | int                                      |
| float     | float                                    |
| Tensor    | View<T, rank>: a pointer and its strides |
| TensorMap | TensorMap                                |
| dict      | a nested struct                          |

An absent Tensor, or a map of one, stays zeros. The name, type and offset of every field are asserted when
the kernel compiles.
"""

import functools
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuspear.dtypes import DType
from cuspear.runtime.tensor import ABSENT, Tensor
from cuspear.runtime.tensor_map import TensorMap

MAP_BYTES, MAP_ALIGNMENT = 128, 64
POINTER_BYTES = 8
MAX_INT = 2**31 - 1

_CUDA_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "float",
    "float64": "double",
    "bool": "bool",
    **{f"{kind}int{bits}": f"{kind or 'i'}{bits}" for kind in ("", "u") for bits in (8, 16, 32, 64)},
}


@functools.cache  # NumPy takes microseconds to name a type.
def cuda_type(dtype: DType) -> str:
    """The name that cuda_src gives `dtype`."""
    if dtype.name not in _CUDA_TYPES:
        raise TypeError(f"kernels take real floating, integer and bool types, got {dtype}")
    return _CUDA_TYPES[dtype.name]


class Field(NamedTuple):
    name: str  # Dotted inside a nested struct.
    cuda_type: str
    offset: int


@dataclass
class Arguments:
    """A packed struct whose pointers and tensor maps are filled in at each launch."""

    data: bytearray = field(default_factory=bytearray)
    fields: list[Field] = field(default_factory=list)
    pointers: list[tuple[int, Tensor]] = field(default_factory=list)  # With their offsets in `data`.
    maps: list[tuple[int, TensorMap]] = field(default_factory=list)

    def append_struct(self, members: dict[str, Any], prefix: str = "") -> None:
        """Lay `members` out as C++ does. All sizes are multiples of 4, so numbers need no padding."""
        alignment = _alignment(members)
        self._align(alignment)
        for name, value in members.items():
            if isinstance(value, dict):
                self.append_struct(value, f"{prefix}{name}.")
                continue
            kind, packed = self._prepare_for(prefix + name, value)
            self.fields.append(Field(prefix + name, kind, len(self.data)))
            self.data += packed
        self._align(alignment)

    def _prepare_for(self, name: str, value: Any) -> tuple[str, bytes]:
        """Pad for `value` and note any address that it holds. Returns its C++ type and its bytes."""
        if isinstance(value, Tensor):
            self._align(POINTER_BYTES)
            if value.slot != ABSENT:
                self.pointers.append((len(self.data), value))
            rank = len(value.shape)
            return f"View<{cuda_type(value.dtype)}, {rank}>", struct.pack(f"Q{rank}q", 0, *value.strides)
        if isinstance(value, TensorMap):
            self._align(MAP_ALIGNMENT)
            if value.tensor.slot != ABSENT:
                self.maps.append((len(self.data), value))
            return "TensorMap", bytes(MAP_BYTES)
        if isinstance(value, float):
            return "float", struct.pack("f", value)
        if not -MAX_INT - 1 <= value <= MAX_INT:
            raise ValueError(f"the input is too large: {name} is {value}, and kernels take up to {MAX_INT}")
        return "int", struct.pack("i", value)

    def _align(self, alignment: int) -> None:
        if padding := -len(self.data) % alignment:
            self.data += bytes(padding)


def _alignment(members: dict[str, Any]) -> int:
    kinds = set(map(type, members.values()))
    own = MAP_ALIGNMENT if TensorMap in kinds else POINTER_BYTES if Tensor in kinds else 4
    if dict not in kinds:
        return own
    return max(own, *[_alignment(value) for value in members.values() if isinstance(value, dict)])

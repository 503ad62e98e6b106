"""Packing named Python values into the struct that a kernel takes.

| Python    | C++                                      |
|-----------|------------------------------------------|
| int       | int                                      |
| float     | float                                    |
| Tensor    | View<T, rank>: a pointer and its strides |
| TensorMap | TensorMap                                |
| dict      | a nested struct                          |

The name, type and offset of every field are asserted when the kernel compiles.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuspear.dtypes import DType
from cuspear.runtime.tensor import ABSENT, Tensor
from cuspear.runtime.tensor_map import TensorMap

MAP_BYTES, MAP_ALIGNMENT = 128, 64
MAX_INT = 2**31 - 1

_CUDA_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "float",
    "float64": "double",
    "bool": "bool",
    **{f"{kind}int{bits}": f"{kind or 'i'}{bits}" for kind in ("", "u") for bits in (8, 16, 32, 64)},
}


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

    def append_struct(self, members: Mapping[str, Any], prefix: str = "") -> None:
        """Lay `members` out as C++ does."""
        self._align_for(members)
        for name, value in members.items():
            if isinstance(value, Mapping):
                self.append_struct(value, f"{prefix}{name}.")
            else:
                self._append(prefix + name, value)
        self._align_for(members)

    def _append(self, name: str, value: Any) -> None:
        self._align_for(value)
        offset = len(self.data)
        if isinstance(value, TensorMap):
            kind, packed = "TensorMap", bytes(MAP_BYTES)
            self.maps.append((offset, value))
        elif isinstance(value, Tensor):
            kind = f"View<{cuda_type(value.dtype)}, {value.ndim}>"
            packed = struct.pack(f"Q{value.ndim}q", 0, *value.strides)
            if value.slot != ABSENT:
                self.pointers.append((offset, value))
        elif isinstance(value, float):
            kind, packed = "float", struct.pack("f", value)
        elif -MAX_INT - 1 <= value <= MAX_INT:
            kind, packed = "int", struct.pack("i", value)
        else:
            raise ValueError(f"the input is too large: {name} is {value}, and kernels take up to {MAX_INT}")
        self.fields.append(Field(name, kind, offset))
        self.data += packed

    def _align_for(self, value: Any) -> None:
        self.data += bytes(-len(self.data) % _alignment(value))


def _alignment(value: Any) -> int:
    if isinstance(value, Mapping):
        return max(map(_alignment, value.values()))
    return MAP_ALIGNMENT if isinstance(value, TensorMap) else 8 if isinstance(value, Tensor) else 4

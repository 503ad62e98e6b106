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
from numbers import Integral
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


class Arguments(NamedTuple):
    """A packed struct whose pointers and tensor maps are filled in at each launch."""

    data: bytes
    fields: tuple[Field, ...]
    pointers: list[tuple[int, Tensor]]  # With their offsets in `data`.
    maps: list[tuple[int, TensorMap]]

    @classmethod
    def pack(cls, members: dict[str, Any]) -> "Arguments":
        """Lay `members` out as C++ does. A new length changes only the numbers, so layouts are remembered."""
        numbers: list[Any] = []
        views: list[Tensor] = []
        maps: list[TensorMap] = []
        layout = _layout(_declare(members, numbers, views, maps))
        try:
            data = layout.format.pack(*numbers)
        except struct.error:
            _check_ints(members)
            raise
        return cls(
            data,
            layout.fields,
            [pair for pair in zip(layout.view_offsets, views, strict=True) if pair[1].slot != ABSENT],
            [pair for pair in zip(layout.map_offsets, maps, strict=True) if pair[1].tensor.slot != ABSENT],
        )


# The name and the type of each member. The type of a nested struct is its own declaration.
_Declaration = tuple[tuple[str, Any], ...]


class _Type(NamedTuple):
    name: str  # In C++.
    format: str  # For `struct`, with padding where a launch will write an address.
    alignment: int


_INT, _FLOAT = _Type("int", "i", 4), _Type("float", "f", 4)
_MAP = _Type("TensorMap", f"{MAP_BYTES}x", MAP_ALIGNMENT)


@functools.cache
def _view_type(dtype: DType, rank: int) -> _Type:
    return _Type(f"View<{cuda_type(dtype)}, {rank}>", f"{POINTER_BYTES}x{rank}q", POINTER_BYTES)


def _declare(
    members: dict[str, Any], numbers: list[Any], views: list[Tensor], maps: list[TensorMap]
) -> _Declaration:
    """The types of `members`. Their values go to the three lists, in order."""
    declaration = []
    kind: _Type | _Declaration
    for name, value in members.items():
        if type(value) is dict:
            kind = _declare(value, numbers, views, maps)
        elif type(value) is Tensor:
            kind = _view_type(value.dtype, len(value.strides))
            numbers += value.strides
            views.append(value)
        elif type(value) is TensorMap:
            kind = _MAP
            maps.append(value)
        else:
            kind = _FLOAT if isinstance(value, float) else _INT
            numbers.append(value)
        declaration.append((name, kind))
    return tuple(declaration)


class _Layout(NamedTuple):
    format: struct.Struct
    fields: tuple[Field, ...]
    view_offsets: list[int]
    map_offsets: list[int]


@functools.cache  # Bounded by the number of kernel variants.
def _layout(declaration: _Declaration) -> _Layout:
    codes, fields = ["="], []

    def align(alignment: int) -> int:
        size = struct.calcsize("".join(codes))
        codes.append(f"{-size % alignment}x")
        return size + -size % alignment

    def add(kind: _Type | _Declaration, path: tuple[str, ...]) -> None:
        offset = align(_alignment(kind))
        if isinstance(kind, _Type):
            fields.append(Field(".".join(path), kind.name, offset))
            codes.append(kind.format)
            return
        for name, member in kind:
            add(member, (*path, name))
        align(_alignment(kind))

    add(declaration, ())
    views = [field.offset for field in fields if field.cuda_type.startswith("View")]
    maps = [field.offset for field in fields if field.cuda_type == _MAP.name]
    return _Layout(struct.Struct("".join(codes)), tuple(fields), views, maps)


def _alignment(kind: _Type | _Declaration) -> int:
    if isinstance(kind, _Type):
        return kind.alignment
    return max((_alignment(member) for _, member in kind), default=_INT.alignment)


def _check_ints(members: dict[str, Any], prefix: str = "") -> None:
    for name, value in members.items():
        if isinstance(value, dict):
            _check_ints(value, f"{prefix}{name}.")
        elif isinstance(value, Integral) and not -MAX_INT - 1 <= int(value) <= MAX_INT:
            raise ValueError(
                f"the input is too large: {prefix}{name} is {value}, and kernels take up to {MAX_INT}"
            ) from None

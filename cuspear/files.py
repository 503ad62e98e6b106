"""Named arrays in safetensors files."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError

from cuspear.arrays import asarray
from cuspear.atomic import replacing
from cuspear.dtypes import FLOATS, Array
from cuspear.ops import checks
from cuspear.runtime import memory
from cuspear.runtime.devices import CPU

_RESERVED_NAME = "__metadata__"  # The format keeps this entry of its header for text.


def save(tensors: Mapping[str, Array], path: str | os.PathLike[str]) -> None:
    """Write arrays of any device and strides to `path`. If that fails, the old file is left as it was."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save: tensors must be a dict of arrays by name, got {type(tensors).__name__}")
    path = _file_path("save", path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"save: cannot write {path}: there is no folder {path.parent}")
    contents = safetensors.numpy.save({name: _row_major(name, value) for name, value in tensors.items()})
    with replacing(path) as draft:
        draft.write_bytes(contents)


def load(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The arrays of a safetensors file, as NumPy arrays of their stored types, bfloat16 included."""
    path = _file_path("load", path)
    with checks.blaming("load"), opened(path) as file:
        names = file.keys()
        return {name: _read(file, name, path) for name in names}


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """A safetensors file, whose tensors are read only when asked for."""
    try:
        with safetensors.safe_open(path, framework="np") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not a safetensors file ({error})") from error


def _file_path(caller: str, path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{caller}: path must be a string or a path, got {type(path).__name__}")
    if Path(path).is_dir():
        raise ValueError(f"{caller}: path must be a safetensors file, got the folder {path}")
    return Path(path)


def _read(file: Any, name: str, path: Path) -> Array:
    try:
        return file.get_tensor(name)
    except AttributeError as error:  # safetensors looks for the type in NumPy, which has no 8-bit floats.
        stored = file.get_slice(name).get_dtype()
        raise ValueError(
            f"{name} in {path} must hold bools, integers or floats of 16 bits or more, got {stored}"
        ) from error


def _row_major(name: str, value: Array) -> Array:
    """safetensors writes an array's memory as it lies, whatever its strides."""
    if not isinstance(name, str) or name == _RESERVED_NAME:
        raise ValueError(f"save: a name must be a string other than {_RESERVED_NAME!r}, got {name!r}")
    array = memory.adopt(value, f"save: {name}")
    if array.dtype.kind not in "biu" and array.dtype.type not in [dtype.type for dtype in FLOATS]:
        raise TypeError(
            f"save: {name} must hold bools, integers or floats of 16 to 64 bits, got {array.dtype}"
        )
    host = asarray(array, device=CPU)
    return host if host.flags.c_contiguous else host.copy(order="C")

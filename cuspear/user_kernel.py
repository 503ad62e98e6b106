"""A kernel of the user's own, on cuspear's headers, cache, launcher and profiler."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from cuspear.ops import checks
from cuspear.ops.dispatch import Op
from cuspear.runtime import cache, kernel, memory
from cuspear.runtime.arguments import cuda_type
from cuspear.runtime.compiler import Resources
from cuspear.runtime.plan import Plan
from cuspear.runtime.target import HOPPER_ARCH, Target
from cuspear.runtime.tensor import Tensor

Size = int | tuple[int, ...]


class Kernel:
    """The function `name` of a CUDA file, declared as

        template <class Options> __global__ void name(Arguments arguments)

    Each keyword becomes a member of Options: an int or a bool a constant, and a dtype or the name of a C++
    type an alias. The file may include cuspear's headers, such as "common/pack.cuh". After editing it, make
    a new Kernel.
    """

    def __init__(self, path: str | os.PathLike[str], name: str, /, **options: Any) -> None:
        self.path = Path(path).expanduser().resolve()
        with checks.blaming("Kernel"):
            if not self.path.is_file():
                raise ValueError(f"path must be a CUDA file, and {self.path} is no file")
            if re.search(r'["\n]', str(self.path)):
                raise ValueError(f"an #include cannot name a path with a quote or a line break: {self.path}")
            if not isinstance(name, str) or not re.fullmatch(r"\w+(::\w+)*", name):
                raise ValueError(f"name must be that of a C++ function, got {name!r}")
            members = {key: _option(key, value) for key, value in options.items()}
        self._kernel = kernel.Kernel(self.path.as_posix(), f"::{name}", **members)
        self._op = Op(name, lambda **_: (), self._refuse_host_arrays, self._plan, takes_float64=True)

    def __call__(self, *, grid: Size, block: Size, shared_bytes: int = 0, **fields: Any) -> None:
        """Launch on the current stream. `fields` are those of the Arguments struct, by name and in order.

        An array arrives as a `View<T, rank>`, an int as an `int` and a float as a `float`. Any disagreement
        with the struct is a compile error that names the field.
        """
        arrays, launch = self._sort(grid, block, shared_bytes, fields)
        self._op(arrays, _launch=launch)

    def compile(self, arch: str = HOPPER_ARCH, /, **fields: Any) -> Resources:
        """Compile for such arguments, which may be NumPy arrays, and return what ptxas says. Needs no GPU."""
        arrays, launch = self._sort(1, 1, 0, fields)
        plan = Plan(Target(arch))
        self._plan(plan, _launch=launch, **{name: Tensor.of(x, 0, 0) for name, x in arrays.items()})
        return cache.fetch(plan.launches[0].unit, arch).resources

    def __repr__(self) -> str:
        return f"Kernel({str(self._kernel).removeprefix('::')} in {self.path})"

    def _sort(
        self, grid: Size, block: Size, shared_bytes: int, fields: dict[str, Any]
    ) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The arrays, and all else as one value for the memo. It holds the types too, because 1 == 1.0."""
        with checks.blaming(self._op.name):
            arrays = {name: memory.adopt(x, name) for name, x in fields.items() if memory.is_array(x)}
            if not arrays:
                raise ValueError("at least one field must be an array, whose device the kernel runs on")
            scalars = {name: None if name in arrays else _scalar(name, x) for name, x in fields.items()}
            sizes = (
                _size("grid", grid, 0),
                _size("block", block, 1),
                checks.count("shared_bytes", shared_bytes, 0),
            )
        return arrays, (*sizes, tuple((name, type(x), x) for name, x in scalars.items()))

    def _plan(self, plan: Plan, /, *, _launch: tuple[Any, ...], **tensors: Tensor) -> None:
        grid, block, shared_bytes, fields = _launch
        members = {name: tensors.get(name, value) for name, _, value in fields}
        plan.launch(self._kernel, grid=grid, block=block, shared_bytes=shared_bytes, **members)

    def _refuse_host_arrays(self, **_: Any) -> None:
        raise ValueError(f"{self._op.name}: a Kernel runs on GPU arrays, got NumPy arrays; see cs.asarray")


def _option(name: str, value: Any) -> int | str:
    if isinstance(value, int | str):
        return value
    if isinstance(value, np.dtype | type):
        return cuda_type(np.dtype(value))
    if isinstance(value, np.integer):
        return int(value)
    raise TypeError(f"option {name} must be an int, a bool, a dtype or the name of a C++ type, got {value!r}")


def _scalar(name: str, value: Any) -> int | float:
    return int(value) if isinstance(value, int | np.integer) else checks.scalar(name, value)


def _size(name: str, size: Size, minimum: int) -> tuple[int, ...]:
    axes = size if isinstance(size, tuple | list) else (size,)
    if not 1 <= len(axes) <= 3:
        raise ValueError(f"{name} must have one to three axes, got {size}")
    return tuple(checks.count(name, n, minimum) for n in axes)

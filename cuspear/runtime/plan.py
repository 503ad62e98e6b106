"""A plan: the buffers and launches of one op call, worked out with no GPU."""

import operator
from dataclasses import dataclass, field
from typing import Any

from cuspear.dtypes import DType, Shape
from cuspear.runtime.arguments import MAX_INT, Arguments
from cuspear.runtime.kernel import Kernel, Unit
from cuspear.runtime.target import Target
from cuspear.runtime.tensor import Tensor

_MAX_GRID = (MAX_INT, 65535, 65535)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    """The smallest power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


@dataclass(frozen=True)
class Launch:
    unit: Unit
    grid: Shape
    block: Shape
    shared_bytes: int  # Dynamic shared memory.
    arguments: Arguments


@dataclass
class Plan:
    """Slots 0 to `input_count - 1` are the caller's arrays; `buffers`, allocated at each run, follow."""

    target: Target
    input_count: int = 0
    buffers: list[Tensor] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        """A new row-major buffer, for a result or for scratch."""
        self.buffers.append(Tensor.contiguous(self.input_count + len(self.buffers), shape, dtype))
        return self.buffers[-1]

    def launch(
        self,
        kernel: Kernel,
        /,
        *,
        grid: int | Shape,
        block: int | Shape,
        shared_bytes: int = 0,
        **members: Any,
    ) -> None:
        """Run `kernel` next, unless the grid is empty. `members` are its struct's fields, in order."""
        grid = _three_axes(grid)
        if 0 in grid:
            return
        if any(map(operator.gt, grid, _MAX_GRID)):
            raise ValueError(f"the input is too large: it needs a grid of {grid}; the most is {_MAX_GRID}")
        arguments = Arguments.pack(members)
        unit = Unit(kernel, arguments.fields, len(arguments.data))
        self.launches.append(Launch(unit, grid, _three_axes(block), shared_bytes, arguments))


def _three_axes(size: int | Shape) -> Shape:
    return (size, 1, 1) if isinstance(size, int) else (*size, 1, 1)[:3]

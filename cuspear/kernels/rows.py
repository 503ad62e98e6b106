"""Sharing the rows of arrays among threads: the host's side of cuda_src/norm/row.cuh."""

import math
from dataclasses import dataclass, replace
from typing import Any

from cuspear.dtypes import DType
from cuspear.kernels.copy import plan_copy
from cuspear.kernels.divisor import divisor
from cuspear.kernels.row_writer import needs_stage
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

MAX_SIDE = 2**31 - 2**14  # Rows and columns are ints, and reach to the end of the last thread block.
LEADING_AXES = 3
THREADS = 128  # Of a block that holds several rows.
MAX_ROW_THREADS = 512
ROW_REGISTERS = 32  # The most that a thread gives to its part of a row.
SLICE_THREADS = 256


@dataclass(frozen=True)
class RowLayout:
    """How threads share a row. It depends on the row's length and type alone, and so do the sums' bits."""

    columns: int
    itemsize: int
    width: int  # Values in a pack.
    row_threads: int
    packs: int
    is_sliced: bool = False  # Whether a row that outgrows its threads' registers goes on in further blocks.
    turns: int = 1  # The rows of a group of threads, in a kernel that calls `for_each_row`.

    @classmethod
    def of(cls, columns: int, dtype: DType) -> "RowLayout":
        width = math.gcd(columns, VECTOR_BYTES // dtype.itemsize)
        count, pack_bytes = columns // width, width * dtype.itemsize
        # Two vectors in flight for each thread keep memory busy; four save a wide row some barriers.
        wanted = 2 if count <= 64 else 4
        if pack_bytes < VECTOR_BYTES:  # It takes more of these, to keep as many bytes in flight.
            wanted = max(2 * VECTOR_BYTES // pack_bytes, 8)
        row_threads = min(next_power_of_two(ceil_div(count, wanted)), MAX_ROW_THREADS)
        packs = min(ceil_div(count, row_threads), ROW_REGISTERS // ceil_div(pack_bytes, 4))
        return cls(columns, dtype.itemsize, width, row_threads, packs)

    def sliced(self) -> "RowLayout":
        """The same row, cut into slices of a block each."""
        packs = 4 if self.pack_bytes >= 8 else 16
        return replace(self, row_threads=SLICE_THREADS, packs=packs, is_sliced=True)

    @property
    def pack_bytes(self) -> int:
        return self.width * self.itemsize

    @property
    def held(self) -> int:
        """The columns that a group of threads keeps in registers."""
        return self.width * self.packs * self.row_threads

    @property
    def slices(self) -> int:
        return ceil_div(self.columns, self.held) if self.is_sliced else 1

    @property
    def threads(self) -> int:
        return THREADS if self.row_threads <= 32 else self.row_threads

    def options(self) -> dict[str, Any]:
        return {
            "kWidth": self.width,
            "kPacks": self.packs,
            "kLong": self.held * self.slices < self.columns,
            "kSliced": self.slices > 1,
            "kStaged": needs_stage(self.pack_bytes, self.packs, self.row_threads),
            "kTurns": self.turns,
            "kRowThreads": self.row_threads,
            "kThreads": self.threads,
        }

    def readable(self, plan: Plan, tensor: Tensor) -> Tensor:
        """`tensor` if its rows can be read in packs, else a row-major copy."""
        return tensor if self._has_packs(tensor) else _row_major(plan, tensor)

    def is_writable(self, tensor: Tensor) -> bool:
        """Whether `arrange` is sure to give a view of `tensor`, and not a copy."""
        has_few_axes = tensor.ndim <= LEADING_AXES + 1 or tensor.can_reshape(-1, self.columns)
        return has_few_axes and self._has_packs(tensor)

    def _has_packs(self, tensor: Tensor) -> bool:
        return tensor.has_runs(min(self.width, VECTOR_BYTES // tensor.dtype.itemsize))

    def arrange(self, plan: Plan, *tensors: Tensor) -> list[Tensor]:
        """Tensors of one shape as [outer, middle, inner, column]. Those that need it are copied first."""
        arranged = _with_fewest_axes([self.readable(plan, tensor)[None] for tensor in tensors])
        if arranged[0].ndim > LEADING_AXES + 1:
            flat = (x if x.can_reshape(-1, self.columns) else _row_major(plan, x) for x in arranged)
            arranged = [x.reshape(-1, self.columns) for x in flat]
        return [x[(None,) * (LEADING_AXES + 1 - x.ndim)] for x in arranged]

    def cover(self, arranged: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
        """The grid and block of a launch, and its struct Rows."""
        outer, middle, inner, columns = arranged.shape
        count = outer * middle * inner
        if max(count, columns) > MAX_SIDE:
            raise ValueError(f"a norm takes up to {MAX_SIDE} rows and columns, got {count} and {columns}")
        blocks = ceil_div(count, self.threads // self.row_threads * self.turns) * self.slices
        return {"grid": blocks, "block": self.threads}, {
            "middle": divisor(middle),
            "inner": divisor(inner),
            "slices": divisor(self.slices),
            "count": count,
            "columns": columns,
            "share": 1 / columns,
        }


def _row_major(plan: Plan, tensor: Tensor) -> Tensor:
    copied = plan.empty(tensor.shape, tensor.dtype)
    plan_copy(plan, copied, tensor)
    return copied


def _with_fewest_axes(tensors: list[Tensor]) -> list[Tensor]:
    for axis in reversed(range(tensors[0].ndim - 2)):
        merged = [x for tensor in tensors if (x := tensor.merged(axis))]
        if len(merged) == len(tensors):
            tensors = merged
    return tensors

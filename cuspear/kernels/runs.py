"""The host's side of cuda_src/common/runs.cuh."""

from dataclasses import dataclass
from typing import Any

from cuspear.dtypes import DType
from cuspear.runtime.plan import ceil_div, round_up
from cuspear.runtime.tensor import VECTOR_BYTES

THREADS = 256
MAX_RUNS = 8


@dataclass(frozen=True)
class Runs:
    """How threads share rows of `length` elements that can be accessed `width` at a time."""

    length: int
    width: int
    count: int  # Of one thread.

    @classmethod
    def of(cls, length: int, width: int, dtype: DType) -> "Runs":
        """Each thread reads as many bytes of `dtype` as its widest access would."""
        return cls(length, width, min(VECTOR_BYTES // (width * dtype.itemsize), MAX_RUNS))

    def options(self) -> dict[str, Any]:
        return {"kRuns": self.count, "kWidth": self.width}

    def share(self) -> dict[str, Any]:
        """The struct RowShare. In a long row, each run of a warp starts as well aligned as its first."""
        threads = ceil_div(self.length, self.width * self.count)
        return {"length": self.length, "threads": round_up(threads, 32) if threads > THREADS else threads}

    def cover(self, rows: int) -> dict[str, Any]:
        """The grid and block of a launch."""
        return {"grid": ceil_div(rows * self.share()["threads"], THREADS), "block": THREADS}

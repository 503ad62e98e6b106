"""A tile, and what follows from it for a product: the kernel's options and its schedule."""

from dataclasses import dataclass
from typing import Any

from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm.product import Product, is_transposed
from cuspear.runtime.plan import ceil_div
from cuspear.runtime.tensor_map import can_map

STEP_BYTES = 128  # Of K, in one stage of a tensor-core kernel.
FP32_STEP = 16


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    take_turns: bool = False  # Hopper's two consumers own alternate tiles, which hides their epilogues.
    cluster: int = 1  # Blocks, one above the other, that share their loads of b.
    swapped: bool = False  # The tile is one of the transposed product, so that n can fit M closely.
    across: int = 1  # Blocks, side by side, that share their loads of a.
    splits: int = 1
    band: int = 2048  # Rows of the output that are finished together.

    def __str__(self) -> str:
        traits = {
            "in turns": self.take_turns,
            "sharing b": self.cluster > 1,
            "sharing a": self.across > 1,
            "swapped": self.swapped,
            f"K/{self.splits}": self.splits > 1,
        }
        return " ".join([f"{self.m}x{self.n}", *(name for name, holds in traits.items() if holds)])


def can_stage_addend(product: Product) -> bool:
    """Whether Hopper can load the addend as in cuda_src/gemm/staged_addend.cuh."""
    addend, out = product.addend, product.out
    if addend is None or addend.dtype != out.dtype or out.dtype.itemsize != 2:
        return False
    return product.stores_by_tma and can_map(addend)


def step_count(product: Product) -> int:
    return ceil_div(
        product.k, STEP_BYTES // product.a.dtype.itemsize if product.uses_tensor_cores else FP32_STEP
    )


def tile_counts(tile: Tile, product: Product) -> tuple[int, int]:
    """Down and across one matrix, counting a cluster's tiles as one."""
    return ceil_div(product.a.shape[-2], tile.m * tile.cluster), ceil_div(
        product.b.shape[-2], tile.n * tile.across
    )


def schedule_fields(tile: Tile, product: Product) -> dict[str, Any]:
    """The struct Schedule of cuda_src/gemm/schedule.cuh."""
    rows, columns = tile_counts(tile, product)
    band_rows = min(max(tile.band // (tile.m * tile.cluster), 1), rows)
    return {
        "tiles": divisor(rows * columns),
        "band_tiles": divisor(band_rows * columns),
        "band_rows": divisor(band_rows),
        "last_band_rows": divisor(rows % band_rows or 1),
        "splits": divisor(tile.splits),
        "inner": divisor(product.a.shape[1]),
        "rows": rows,
        "steps": step_count(product),
        "steps_per_split": ceil_div(step_count(product), tile.splits),
        "jobs": product.batch * tile.splits * rows * columns,
    }


def tile_options(product: Product, tile: Tile, most_run: int) -> dict[str, Any]:
    return {
        "T": product.a.dtype,
        "kTileM": tile.m,
        "kTileN": tile.n,
        "kTransposedA": is_transposed(product.a),
        "kTransposedB": is_transposed(product.b),
        **product.epilogue_options(most_run),
    }


def soft_max(first: float, second: float) -> float:
    """The time of two things that overlap, but not perfectly."""
    return float((first**4 + second**4) ** 0.25)

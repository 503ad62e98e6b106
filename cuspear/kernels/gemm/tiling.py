"""Choosing the tile, and how many parts K is split into, by a model of their cost in clocks."""

from dataclasses import dataclass, replace
from typing import Any

from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm.product import Product, is_transposed
from cuspear.runtime.plan import ceil_div
from cuspear.runtime.target import HOPPER, Target
from cuspear.runtime.tensor_map import can_map

STEP_BYTES = 128  # Of K, in one stage of a tensor-core kernel.
FP32_STEP = 16
MAX_SPLITS = 64

# Measured on an H100; per SM unless said otherwise.
L2_BYTES_PER_CLOCK = 44
MEMORY_BYTES_PER_CLOCK = 12.5  # When all SMs read at once.
SECOND_LAUNCH_CLOCKS = 3500


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    take_turns: bool = False  # Hopper's two consumers own alternate tiles, which hides their epilogues.
    cluster_m: int = 1  # Blocks, one above the other, that share their loads of b.
    cluster_n: int = 1  # Blocks, side by side, that share their loads of a.
    splits: int = 1
    band: int = 2048  # Rows of the output that are finished together.

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    def __str__(self) -> str:
        traits = {
            "in turns": self.take_turns,
            "sharing b": self.cluster_m > 1,
            "sharing a": self.cluster_n > 1,
            f"K/{self.splits}": self.splits > 1,
        }
        return " ".join([f"{self.m}x{self.n}", *(name for name, holds in traits.items() if holds)])


HOPPER_TILES = (
    Tile(128, 256),
    Tile(128, 256, cluster_m=2),
    Tile(128, 256, cluster_n=2),
    Tile(128, 192, take_turns=True, cluster_m=2),
    Tile(128, 160, take_turns=True, cluster_m=2),
    Tile(128, 128, take_turns=True, cluster_m=2),
    Tile(128, 192),
    Tile(128, 128),
    Tile(128, 64),
    Tile(64, 128),
    Tile(64, 64),
)
PORTABLE_TILES = (Tile(128, 128), Tile(64, 64))
FP32_TILES = (Tile(128, 128), Tile(64, 128))
FEW_ROWS = Tile(8, 16)  # It has a kernel of its own, for both back ends.


def kernel_name(product: Product, target: Target) -> str:
    return target.backend if product.uses_tensor_cores else "fp32"


def candidates(product: Product, target: Target) -> list[Tile]:
    """Every tile that can compute the product, each with its best split of K."""
    name = kernel_name(product, target)
    tiles = {"hopper": HOPPER_TILES, "portable": PORTABLE_TILES, "fp32": FP32_TILES}[name]
    # A transposed operand is loaded in panels of 64, and each half of a gated tile is stored in such.
    needs_panels = is_transposed(product.b) or product.gated
    return [FEW_ROWS] * _has_few_rows(product) + [
        min(_splits_of(tile, product, target), key=lambda split: _clocks(split, product, target))
        for tile in tiles
        if tile.n % 64 == 0 or not needs_panels
    ]


def choose_tile(product: Product, target: Target) -> Tile:
    """The cheapest candidate, or the pinned tile if it is one but for its split and band."""
    tiles = candidates(product, target)
    wanted = target.pinned.get("gemm")
    if wanted and any(replace(wanted, splits=tile.splits, band=tile.band) == tile for tile in tiles):
        return wanted
    return min(tiles, key=lambda tile: _clocks(tile, product, target))


def stages_addend(tile: Tile, product: Product) -> bool:
    """Whether Hopper can load the addend as in cuda_src/gemm/staged_addend.cuh, and has the rows to gain."""
    addend, out = product.addend, product.out
    if addend is None or addend.dtype != out.dtype or out.dtype.itemsize != 2:
        return False
    return out.shape[-2] >= tile.m and product.stores_by_tma and can_map(addend)


def step_count(product: Product) -> int:
    return ceil_div(
        product.k, STEP_BYTES // product.a.dtype.itemsize if product.uses_tensor_cores else FP32_STEP
    )


def tile_counts(tile: Tile, product: Product) -> tuple[int, int]:
    """Down and across one matrix, counting a cluster's tiles as one."""
    return ceil_div(product.a.shape[-2], tile.m * tile.cluster_m), ceil_div(
        product.b.shape[-2], tile.n * tile.cluster_n
    )


def schedule_fields(tile: Tile, product: Product) -> dict[str, Any]:
    """The struct Schedule of cuda_src/gemm/schedule.cuh."""
    rows, columns = tile_counts(tile, product)
    band_rows = min(max(tile.band // (tile.m * tile.cluster_m), 1), rows)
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


def _has_few_rows(product: Product) -> bool:
    runs_along_k = not is_transposed(product.a) and not is_transposed(product.b) and product.k % 8 == 0
    return (
        product.a.dtype.itemsize == 2
        and product.batch == 1
        and product.a.shape[-2] <= FEW_ROWS.m
        and runs_along_k
    )


def _splits_of(tile: Tile, product: Product, target: Target) -> list[Tile]:
    """The splits that leave no part empty. The parts take the outer batch axis, so it must be free."""
    rows, columns = tile_counts(tile, product)
    steps = step_count(product)
    most = 2 * target.sm_count // (product.batch * rows * columns * tile.cluster)
    counts = range(1, min(max(most, 1), MAX_SPLITS) + 1) if product.a.shape[0] == 1 else [1]
    return [replace(tile, splits=n) for n in counts if ceil_div(steps, ceil_div(steps, n)) == n]


def _clocks(tile: Tile, product: Product, target: Target) -> float:
    rows, columns = tile_counts(tile, product)
    if tile == FEW_ROWS:  # Only reading counts, by as many SMs as have a block.
        rate = min(L2_BYTES_PER_CLOCK * columns, MEMORY_BYTES_PER_CLOCK * target.sm_count)
        return product.b.size * product.b.dtype.itemsize / rate
    waves = ceil_div(product.batch * rows * columns * tile.splits, max(target.sm_count // tile.cluster, 1))
    main_loop = ceil_div(step_count(product), tile.splits) * _step_clocks(tile, product, target)

    item_bytes = 4 if tile.splits > 1 else product.out.dtype.itemsize
    extras = 0.0
    if tile.splits == 1:
        is_staged = kernel_name(product, target) == HOPPER and stages_addend(tile, product)
        extras = (product.activation is not None) + (1 / 8 if is_staged else product.addend is not None)
        if tile.take_turns and product.activation and not product.gated:
            extras *= 1 + (tile.n - 128) / 320  # Measured with GELU: 160 and 192 columns cost more for each.
    epilogue = 300 + tile.m * tile.n * (item_bytes / 64 + extras / 4)
    if tile.take_turns:  # One warpgroup takes longer over it, but only the last is in the open.
        busy = waves * max(main_loop, epilogue) + 2.5 * epilogue
    else:
        busy = waves * (main_loop + epilogue)

    operand_bytes = (product.a.size + product.b.size) * product.a.dtype.itemsize
    total = max(busy, operand_bytes / (MEMORY_BYTES_PER_CLOCK * target.sm_count) + epilogue)
    if tile.splits > 1:
        parts_bytes = 4 * tile.splits * product.out.size
        total += SECOND_LAUNCH_CLOCKS + parts_bytes / (MEMORY_BYTES_PER_CLOCK * target.sm_count)
    return total + 1200 * (tile.cluster - 1)


def _step_clocks(tile: Tile, product: Product, target: Target) -> float:
    if not product.uses_tensor_cores:
        return FP32_STEP * (tile.m * tile.n / 128 + (tile.m + tile.n) / 8)
    loading = (
        (min(tile.m, product.a.shape[-2]) / tile.cluster_n + tile.n / tile.cluster_m)
        * STEP_BYTES
        / L2_BYTES_PER_CLOCK
    )
    if target.backend != HOPPER:
        return tile.m * tile.n / 32 + loading / 2
    # A wgmma of 64 x n takes n / 2 clocks, or the time to read its operands from shared memory.
    multiplying = tile.m / 16 * max(tile.n / 2, 16 + tile.n / 4)
    return max(multiplying, loading) + 0.1 * loading

"""When a tf32 or int8 b is gathered along N and not copied, and the clocks of Hopper's tiles for that."""

from cuspear.kernels.gemm.product import Product, as_stored, without_repeats
from cuspear.kernels.gemm.tile import STEP_BYTES, Tile, soft_max, step_count
from cuspear.runtime.plan import ceil_div
from cuspear.runtime.target import HOPPER, Target
from cuspear.runtime.tensor_map import can_map

GATHER_TILES = tuple(Tile(m, 128) for m in (256, 192, 128, 64, 32))
MAX_SPLITS = 64
TALL_RATIO = 16  # From this M / N on, b is cheap to copy, and Hopper's other tiles gain more than that.
MAX_PORTABLE_ROWS = 2048  # With mma.sync, gathering costs a tenth more, and beyond this a copy costs less.

# Fitted to an H100. Rates are in bytes a clock, for each SM.
INTAKE_RATE = 56
MEMORY_RATE = 12
STORE_RATE = 17
TILE_OVERHEAD = 1000
SECOND_LAUNCH = 5400


def can_gather(product: Product, target: Target) -> bool:
    """If b has to be copied anyway, the copy may as well transpose it."""
    m, n = product.a.shape[-2], product.b.shape[-2]
    pays = m < TALL_RATIO * n if target.backend == HOPPER else product.tf32 and m <= MAX_PORTABLE_ROWS
    return pays and can_map(as_stored(without_repeats(product.b)))


def costed_gather_tiles(product: Product, sm_count: int) -> list[tuple[float, Tile, int]]:
    """Each tile, between its clocks and the split of K that gives them."""
    m, n, steps, batch = product.a.shape[-2], product.b.shape[-2], step_count(product), product.batch
    reading = batch * (m + n) * steps * STEP_BYTES / (MEMORY_RATE * sm_count)

    def clocks(tile: Tile, jobs: int, splits: int) -> float:
        rows = min(tile.m, m)
        step = soft_max(4 * tile.m, (rows + tile.n) * STEP_BYTES / INTAKE_RATE)
        epilogue = TILE_OVERHEAD + 4 * rows * tile.n / STORE_RATE
        busy = ceil_div(jobs * splits, sm_count) * (ceil_div(steps, splits) * step + epilogue)
        finishing = SECOND_LAUNCH + 4 * splits * batch * m * n / (INTAKE_RATE * sm_count)
        return soft_max(busy, reading + epilogue) + finishing * (splits > 1)

    costed = []
    for tile in GATHER_TILES:
        jobs = batch * ceil_div(m, tile.m) * ceil_div(n, tile.n)
        # The parts take the outer batch axis, so it must be free.
        most = min(max(sm_count // jobs, 1), MAX_SPLITS) if product.a.shape[0] == 1 else 1
        counts = {1, ceil_div(steps, ceil_div(steps, most))}  # No part is empty.
        least, splits = min((clocks(tile, jobs, count), count) for count in counts)
        costed.append((least, tile, splits))
    return costed

"""The clocks that the kernels of portable.py take, for each of their tiles. Fitted to an H100."""

import math

from cuspear.kernels.gemm.portable import FP32_BLOCKS, MMA_BLOCKS, Block
from cuspear.kernels.gemm.product import Product
from cuspear.kernels.gemm.tile import Tile, step_count, tile_counts
from cuspear.runtime.plan import ceil_div

MEMORY_BYTES_PER_CLOCK = 12.2  # For each SM, when all read at once.
STORE_BYTES_PER_CLOCK = 17  # Of one SM, in whole runs.
LATENCY_CLOCKS = 1500  # Of a step's copies.
SECOND_LAUNCH_CLOCKS = 3000
PART_CLOCKS = 110  # For the finishing kernel's threads to add one more part.
MAX_SPLITS = 256


def costed_block_tiles(product: Product, sm_count: int) -> list[tuple[float, Tile, int]]:
    """Each tile that suits the product, between its clocks and the split of K that gives them."""
    costed = []
    for (m, n), block in (MMA_BLOCKS if product.uses_tensor_cores else FP32_BLOCKS).items():
        if product.gated and block.thread_tile[1] == 4:  # A thread needs a run of 4 from each half.
            continue
        tile = Tile(m, n)
        least, splits = min(
            (_clocks(product, tile, block, count, sm_count), count)
            for count in split_counts(product, tile, block, sm_count)
        )
        costed.append((least, tile, splits))
    return costed


def split_counts(product: Product, tile: Tile, block: Block, sm_count: int) -> set[int]:
    """Those that fill the SMs to each depth, and a few small ones that may even out the last wave."""
    tiles, steps = product.batch * math.prod(tile_counts(tile, product)), step_count(product)
    if product.a.shape[0] > 1 or tiles > 2 * block.per_sm * sm_count:  # The parts take the outer batch axis.
        return {1}
    wanted = {1, 2, 3, 4, *(int(depth * sm_count / tiles) for depth in (0.5, 1, 2, 4, block.per_sm))}
    counts = (min(max(count, 1), MAX_SPLITS) for count in wanted)
    return {ceil_div(steps, ceil_div(steps, count)) for count in counts}  # No part is empty.


def _clocks(product: Product, tile: Tile, block: Block, splits: int, sm_count: int) -> float:
    jobs_per_sm = ceil_div(product.batch * math.prod(tile_counts(tile, product)) * splits, sm_count)
    steps = ceil_div(step_count(product), splits)

    def wave(blocks: int) -> float:
        """Blocks that share an SM take turns at its arithmetic, and wait for memory together."""
        arithmetic = max(blocks * block.step_clocks, block.lone_step_clocks)
        step = _soft_max(arithmetic, LATENCY_CLOCKS / (block.stages - 1))
        return LATENCY_CLOCKS + steps * step + blocks * epilogue

    item_bytes = 4 if splits > 1 else product.out.dtype.itemsize
    if not product.uses_tensor_cores:
        item_bytes *= 4 // product.run(4)  # Its narrow stores are spread as far as whole ones.
    extras = 0 if splits > 1 else (product.activation is not None) + (product.addend is not None)
    epilogue = tile.m * tile.n * (item_bytes / STORE_BYTES_PER_CLOCK + extras / 4)
    waves, rest = divmod(jobs_per_sm, block.per_sm)
    busy = waves * wave(block.per_sm) + (wave(rest) if rest else 0)

    memory_rate = MEMORY_BYTES_PER_CLOCK * sm_count
    reading = (product.a.size + product.b.size) * product.a.dtype.itemsize / memory_rate
    total = _soft_max(busy, reading + epilogue)
    if splits > 1:
        total += SECOND_LAUNCH_CLOCKS + splits * (PART_CLOCKS + 4 * product.out.size / memory_rate)
    return total


def _soft_max(first: float, second: float) -> float:
    """The time of two things that overlap, but not perfectly."""
    return float((first**4 + second**4) ** 0.25)

"""The clocks that the kernels of portable.py take, for each of their tiles. Fitted to an H100."""

import math

from cuspear.kernels.gemm.portable import FP32_BLOCKS, MMA_BLOCKS, Block
from cuspear.kernels.gemm.product import Product
from cuspear.kernels.gemm.tile import Tile, soft_max, step_count, tile_counts
from cuspear.runtime.plan import ceil_div

MEMORY_BYTES_PER_CLOCK = 12.2  # For each SM, when all read at once.
STORE_BYTES_PER_CLOCK = 17  # Of one SM, in whole runs.
LATENCY_CLOCKS = 1500  # Of a step's copies.
SECOND_LAUNCH_CLOCKS = 3000
PART_CLOCKS = 110  # For the finishing kernel's threads to add one more part.
MAX_SPLITS = 256


def costed_block_tiles(product: Product, sm_count: int) -> list[tuple[float, Tile, int]]:
    """Each tile that suits the product, between its clocks and the split of K that gives them."""
    cost, costed = _Cost(product, sm_count), []
    for (m, n), block in (MMA_BLOCKS if product.uses_tensor_cores else FP32_BLOCKS).items():
        if product.gated and block.thread_tile[1] == 4:  # A thread needs a run of 4 from each half.
            continue
        tile = Tile(m, n)
        tiles = product.batch * math.prod(tile_counts(tile, product))
        least, splits = min(
            (cost.clocks(m * n, tiles, block, count), count) for count in cost.split_counts(tiles, block)
        )
        costed.append((least, tile, splits))
    return costed


class _Cost:
    """What is known of a product, worked out once for all the tiles that are tried on it."""

    def __init__(self, product: Product, sm_count: int) -> None:
        self._sm_count, self._steps = sm_count, step_count(product)
        self._can_split = product.a.shape[0] == 1  # The parts take the outer batch axis.
        memory_rate = MEMORY_BYTES_PER_CLOCK * sm_count
        self._reading = (product.a.size + product.b.size) * product.a.dtype.itemsize / memory_rate
        self._part = PART_CLOCKS + 4 * product.out.size / memory_rate
        # In float32, narrow stores are spread as far as whole ones.
        per_byte = (1 if product.uses_tensor_cores else 4 // product.run(4)) / STORE_BYTES_PER_CLOCK
        extras = (product.activation is not None) + (product.addend is not None)
        self._per_result, self._per_part_sum = (
            product.out.dtype.itemsize * per_byte + extras / 4,
            4 * per_byte,
        )

    def split_counts(self, tiles: int, block: Block) -> set[int]:
        """Those that fill the SMs to each depth, and a few small ones that may even out the last wave."""
        if not self._can_split or tiles > 2 * block.per_sm * self._sm_count:
            return {1}
        wanted = {
            1,
            2,
            3,
            4,
            *(int(depth * self._sm_count / tiles) for depth in (0.5, 1, 2, 4, block.per_sm)),
        }
        counts = (min(max(count, 1), MAX_SPLITS) for count in wanted)
        return {ceil_div(self._steps, ceil_div(self._steps, count)) for count in counts}  # No part is empty.

    def clocks(self, tile_size: int, tiles: int, block: Block, splits: int) -> float:
        steps, stages = ceil_div(self._steps, splits), block.ring(tiles * splits, self._sm_count)
        epilogue = tile_size * (self._per_part_sum if splits > 1 else self._per_result)

        def wave(blocks: int) -> float:
            """Blocks that share an SM take turns at its arithmetic, and wait for memory together."""
            arithmetic = max(blocks * block.step_clocks, block.lone_step_clocks)
            step = soft_max(arithmetic, LATENCY_CLOCKS / (stages - 1))
            return LATENCY_CLOCKS + steps * step + blocks * epilogue

        waves, rest = divmod(ceil_div(tiles * splits, self._sm_count), block.per_sm)
        busy = (waves * wave(block.per_sm) if waves else 0) + (wave(rest) if rest else 0)
        total = soft_max(busy, self._reading + epilogue)
        return total + SECOND_LAUNCH_CLOCKS + splits * self._part if splits > 1 else total

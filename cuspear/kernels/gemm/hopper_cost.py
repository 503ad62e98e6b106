"""A model of the Hopper kernel's time, in clocks. Its constants are fitted to timings on an H100."""

import math
from typing import NamedTuple

from cuspear.kernels.gemm.layout import SECTOR_BYTES
from cuspear.kernels.gemm.product import Product, as_stored, is_transposed
from cuspear.kernels.gemm.tile import STEP_BYTES, Tile, can_stage_addend, step_count
from cuspear.runtime.plan import ceil_div, round_up

# Bytes a clock, for each SM.
INTAKE_RATE = 74.0  # Into its shared memory.
L2_RATE = 82.0  # From L2, when all SMs read at once.
MEMORY_RATE = 12.0  # Likewise from memory.
STORE_RATE = 17.0
UNALIGNED_STORE_RATE = 7.0

# Clocks.
SHORTEST_STEP = 230.0
TILE_OVERHEAD = 580.0
PANEL = 110.0  # For each that a warp stores.
CLUSTER_LAUNCH = 600.0
SECOND_LAUNCH = 5400.0
ACTIVATION_PER_SUM = 0.08
ADDEND_PER_SUM = 0.25
STAGED_ADDEND_PER_SUM = 0.03

# Ratios.
OPEN_WHEN_STAGGERED = 0.69  # The part of an epilogue that no products hide.
OPEN_IN_TURNS = 0.39
ALONE_IN_TURNS = 1.2  # One warpgroup takes longer over an epilogue than two.
IDLE_SM_DISCOUNT = 0.13  # The clock rises when fewer SMs draw power.
SPLIT_LINE_COST = 2.1  # To L2, of rows that start in the middle of a cache line.
SPLIT_SECTOR_COST = 3.1  # Likewise in the middle of a sector.
OVERLAP = 5.8  # The power in `_together`.


class _Side(NamedTuple):
    length: int
    pitch: int  # In bytes, as stored.
    is_transposed: bool

    def rows(self, extent: int) -> int:
        """Those that a tile of this extent loads."""
        inside = min(extent, self.length)
        return round_up(inside, 64) if self.is_transposed else inside

    def l2_bytes(self, extent: int) -> float:
        """What they cost L2 at each step."""
        starts = math.gcd(self.pitch, STEP_BYTES)
        cost = 1 if starts == STEP_BYTES else SPLIT_LINE_COST if starts >= SECTOR_BYTES else SPLIT_SECTOR_COST
        return self.rows(extent) * STEP_BYTES * cost


class HopperCost:
    """What is known of a product, worked out once for all the tiles that are tried on it."""

    def __init__(self, product: Product, sm_count: int) -> None:
        self._sm_count, self._batch, self._steps = sm_count, product.batch, step_count(product)
        self._sides = [
            _Side(x.shape[-2], as_stored(x).strides[-2] * x.dtype.itemsize, is_transposed(x))
            for x in (product.a, product.b)
        ]
        self._operand_bytes = (product.a.size + product.b.size) * product.a.dtype.itemsize
        self._sums = self._batch * product.a.shape[-2] * product.b.shape[-2]
        self._bytes_per_sum = product.out.dtype.itemsize / (2 if product.gated else 1)
        self._stores_by_tma = product.stores_by_tma
        self._activation = ACTIVATION_PER_SUM * (product.activation is not None)
        self._addend = ADDEND_PER_SUM * (product.addend is not None)
        self._can_stage_addend = can_stage_addend(product)

    def clocks(self, tile: Tile, splits: int) -> float:
        a, b = reversed(self._sides) if tile.swapped else self._sides
        clusters = ceil_div(a.length, tile.m * tile.cluster) * ceil_div(b.length, tile.n)
        jobs = self._batch * splits * clusters * tile.cluster
        waves = ceil_div(jobs, max(self._sm_count // tile.cluster, 1) * tile.cluster)
        steps = ceil_div(self._steps, splits)

        # A wgmma of 64 x n takes n / 2 clocks, or the time to read its operands from shared memory.
        multiplying = tile.m / 16 * max(tile.n / 2, 16 + tile.n / 4)
        multiplying *= 1 - IDLE_SM_DISCOUNT * (1 - jobs / (waves * self._sm_count))
        loading = (a.rows(tile.m) + b.rows(tile.n)) * STEP_BYTES / INTAKE_RATE
        main_loop = steps * _together(multiplying, loading, SHORTEST_STEP)
        last = epilogue = self._epilogue(tile, splits, min(tile.m, a.length) * min(tile.n, b.length))
        if tile.take_turns:
            last *= ALONE_IN_TURNS
            period = _together(main_loop + OPEN_IN_TURNS * epilogue, (main_loop + last) / 2)
        else:
            period = main_loop + epilogue * (OPEN_WHEN_STAGGERED if tile.m > 64 else 1)
        busy = main_loop + (waves - 1) * period

        l2_bytes = jobs * steps * (a.l2_bytes(tile.m) + b.l2_bytes(tile.n) / tile.cluster)
        memory_bytes = self._operand_bytes + self._sums * self._bytes_per_sum * (1 - 1 / waves)
        l2_rate, memory_rate = L2_RATE * self._sm_count, MEMORY_RATE * self._sm_count
        total = _together(busy, l2_bytes / l2_rate, memory_bytes / memory_rate) + last
        if splits > 1:
            total += SECOND_LAUNCH + 4 * splits * self._sums / l2_rate
        return total + CLUSTER_LAUNCH * (tile.cluster - 1)

    def _epilogue(self, tile: Tile, splits: int, stored: int) -> float:
        if splits > 1:
            return TILE_OVERHEAD + 4 * stored / STORE_RATE
        rate = STORE_RATE if self._stores_by_tma else UNALIGNED_STORE_RATE
        is_staged = self._can_stage_addend and not tile.swapped
        per_sum = self._activation + (STAGED_ADDEND_PER_SUM if is_staged else self._addend)
        panels = ceil_div(tile.m, 128) * tile.n / math.gcd(tile.n, 64) * PANEL
        return TILE_OVERHEAD + panels + stored * self._bytes_per_sum / rate + tile.m * tile.n * per_sum


def _together(*clocks: float) -> float:
    """The time of things that overlap, but not perfectly: a little more than the longest."""
    return float(sum([x**OVERLAP for x in clocks]) ** (1 / OVERLAP))

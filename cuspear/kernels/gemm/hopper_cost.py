"""A model of the Hopper kernel's time, in clocks. Its constants are fitted to timings on an H100."""

import math
from typing import NamedTuple

from cuspear.kernels.gemm.product import Product, as_stored, is_transposed
from cuspear.kernels.gemm.tile import STEP_BYTES, Tile, can_stage_addend, step_count
from cuspear.runtime.plan import ceil_div, round_up
from cuspear.runtime.tensor import Tensor

SECTOR_BYTES = 32

# Bytes a clock, for each SM.
INTAKE_RATE = 73.0  # Into its shared memory.
L2_RATE = 81.0  # From L2, when all SMs read at once.
MEMORY_RATE = 12.0  # Likewise from memory.
STORE_RATE = 16.0
UNALIGNED_STORE_RATE = 7.4

# Clocks.
SHORTEST_STEP = 230.0
TILE_OVERHEAD = 400.0
PANEL = 120.0
SWAPPED_PANEL = 120.0
CLUSTER_LAUNCH = 110.0
SECOND_LAUNCH = 5400.0
ACTIVATION_PER_SUM = 0.073
ADDEND_PER_SUM = 0.25
STAGED_ADDEND_PER_SUM = 0.03

OPEN_WHEN_STAGGERED = 0.7  # The part of an epilogue that no products hide.
OPEN_IN_TURNS = 0.41
LAST_IN_TURNS = 1.2  # One warpgroup takes longer over an epilogue than two.
IDLE_SM_DISCOUNT = 0.16  # The clock rises when fewer SMs draw power.
SPLIT_SECTOR_COST = 3.1  # Of rows that start in the middle of a sector, over that of others.
OVERLAP = 5.8


class _Side(NamedTuple):
    length: int
    granule: int  # The rows that are loaded together.
    l2_bytes: float  # What a row of a step costs L2.


def _side(operand: Tensor) -> _Side:
    splits_sectors = as_stored(operand).strides[-2] * operand.dtype.itemsize % SECTOR_BYTES
    return _Side(
        operand.shape[-2],
        64 if is_transposed(operand) else 1,
        STEP_BYTES * (SPLIT_SECTOR_COST if splits_sectors else 1),
    )


class HopperCost:
    """What is known of a product, worked out once for all the tiles that are tried on it."""

    def __init__(self, product: Product, sm_count: int) -> None:
        self._sm_count, self._batch, self._steps = sm_count, product.batch, step_count(product)
        self._sides = [_side(x) for x in (product.a, product.b)]
        self._operand_bytes = (product.a.size + product.b.size) * product.a.dtype.itemsize
        self._sums = self._batch * product.a.shape[-2] * product.b.shape[-2]
        self._bytes_per_sum = product.out.dtype.itemsize / (2 if product.gated else 1)
        self._stores_by_tma = product.stores_by_tma
        self._activation = ACTIVATION_PER_SUM * (product.activation is not None)
        self._addend = ADDEND_PER_SUM * (product.addend is not None)
        self._can_stage_addend = can_stage_addend(product)

    def clocks(self, tile: Tile, splits: int) -> float:
        a, b = reversed(self._sides) if tile.swapped else self._sides
        rows, columns = (
            ceil_div(a.length, tile.m * tile.cluster_m),
            ceil_div(b.length, tile.n * tile.cluster_n),
        )
        jobs = self._batch * rows * columns * splits * tile.cluster
        waves = ceil_div(jobs, max(self._sm_count // tile.cluster, 1) * tile.cluster)
        steps = ceil_div(self._steps, splits)

        # A wgmma of 64 x n takes n / 2 clocks, or the time to read its operands from shared memory.
        multiplying = tile.m / 16 * max(tile.n / 2, 16 + tile.n / 4)
        multiplying *= 1 - IDLE_SM_DISCOUNT * (1 - jobs / (waves * self._sm_count))
        a_rows, b_rows = (
            round_up(min(tile.m, a.length), a.granule),
            round_up(min(tile.n, b.length), b.granule),
        )
        step = _together(multiplying, (a_rows + b_rows) * STEP_BYTES / INTAKE_RATE, SHORTEST_STEP)
        epilogue = self._epilogue(tile, splits, min(tile.m, a.length) * min(tile.n, b.length))
        main_loop = steps * step
        if tile.take_turns:  # A warpgroup's epilogue runs beside the other's products.
            period = _together(
                main_loop + OPEN_IN_TURNS * epilogue, (main_loop + LAST_IN_TURNS * epilogue) / 2
            )
        else:
            period = main_loop + epilogue * (OPEN_WHEN_STAGGERED if tile.m > 64 else 1)
        busy = main_loop + (waves - 1) * period
        last = epilogue * (LAST_IN_TURNS if tile.take_turns else 1)

        from_l2 = (
            jobs
            * steps
            * (a_rows * a.l2_bytes / tile.cluster_n + b_rows * b.l2_bytes / tile.cluster_m)
            / L2_RATE
        )
        from_memory = (self._operand_bytes + self._sums * self._bytes_per_sum * (1 - 1 / waves)) / MEMORY_RATE
        total = _together(busy, from_l2 / self._sm_count, from_memory / self._sm_count) + last
        if splits > 1:
            total += SECOND_LAUNCH + 4 * splits * self._sums / (L2_RATE * self._sm_count)
        return total + CLUSTER_LAUNCH * (tile.cluster - 1)

    def _epilogue(self, tile: Tile, splits: int, stored: int) -> float:
        if splits > 1:
            return TILE_OVERHEAD + 4 * stored / STORE_RATE
        rate = STORE_RATE if self._stores_by_tma else UNALIGNED_STORE_RATE
        is_staged = self._can_stage_addend and not tile.swapped
        per_sum = self._activation + (STAGED_ADDEND_PER_SUM if is_staged else self._addend)
        panels = tile.n / math.gcd(tile.n, 64) * (SWAPPED_PANEL if tile.swapped else PANEL)
        return TILE_OVERHEAD + panels + stored * self._bytes_per_sum / rate + tile.m * tile.n * per_sum


def _together(*clocks: float) -> float:
    """The time of things that overlap, but not perfectly: a little more than the longest."""
    return float(sum([x**OVERLAP for x in clocks]) ** (1 / OVERLAP))

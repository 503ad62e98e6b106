"""A model of the Hopper kernel's time, in clocks. Its constants are fitted to timings on an H100.

Work of varying length plans at every call. So what does not depend on the sizes is tabulated once for each
kind of product, the rest is worked out for all tiles at once, and the choice is kept for sizes close by.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from cuspear.dtypes import Array
from cuspear.kernels.gemm.hopper_tiles import HOPPER_TILES, TILE_UNIT, Kind, Operand, kind_of, suits
from cuspear.kernels.gemm.layout import SECTOR_BYTES
from cuspear.kernels.gemm.product import Product
from cuspear.kernels.gemm.tile import STEP_BYTES, Tile, step_count
from cuspear.runtime.plan import round_up

MAX_SPLITS = 64
SPLIT_FILLS = (0.0, 0.5, 1.0)  # K is tried whole, and in as many parts as occupy these shares of the SMs.

# Bytes a clock, for each SM.
SHARED_RATE = 307.0  # Into and out of its shared memory.
L2_RATE = 135.0  # From L2, when all SMs read at once.
MEMORY_RATE = 12.7  # Likewise from memory.
STORE_RATE = 20.9
UNALIGNED_STORE_RATE = 9.04
PARTS_RATE = 11.7  # Of the launch that adds up the parts of a split K.

# Clocks.
SHORTEST_STEP = 205.0
TILE_OVERHEAD = 381.0
CLUSTER_LAUNCH = 504.0
SECOND_LAUNCH = 2900.0
ACTIVATION_PER_SUM = 0.08
ADDEND_PER_SUM = 0.25
STAGED_ADDEND_PER_SUM = 0.03

# Ratios.
OPEN_IN_TURNS = 0.44  # The part of an epilogue that no products hide.
ALONE_IN_TURNS = 1.38  # One warpgroup takes longer over an epilogue than two.
LONE_CONSUMER = 1.06  # Likewise over a step, when no other fills its gaps.
IDLE_SM_DISCOUNT = 0.28  # The clock rises when fewer SMs draw power.
SPLIT_LINE_COST = 1.83  # To L2, of rows that start in the middle of a cache line.
SPLIT_SECTOR_COST = 3.72  # Likewise in the middle of a sector.
HALF_PANEL_COST = 4.21  # Likewise of rows that are half a line long.
DRIFT = 1.46  # Likewise of later waves, whose lone blocks no longer ask for a line together.


class _Rates(NamedTuple):
    """Of a tile at one of SPLIT_FILLS; in a table, each field is an array of them. A job is a cluster's."""

    down: Array  # A job's extent along M.
    across: Array  # Along N.
    slots: Array  # Jobs in a wave.
    filled: Array  # Those that a split of K is to make.
    step: Array  # With the other SMs idle.
    step_per_job: Array  # What each job of the wave adds to that.
    a_row: Array  # L2's time for one row of a at one step.
    b_row: Array
    drift: Array  # What later waves add to those, as a share.
    per_sum: Array  # Of an epilogue, for each sum of the job.
    per_part: Array  # What a split of K adds to that.
    open: Array  # The part of an epilogue between tiles that counts.
    alone: Array  # Likewise of the last.
    start: Array


class _Sizes(NamedTuple):
    """Rounded up as far as changes no tile's count, so that lengths close together share their choice."""

    batch: int
    m: int
    n: int
    steps: int
    can_split: bool


def cheapest_hopper_tile(product: Product, sm_count: int) -> tuple[float, Tile, int]:
    """The least of `costed_hopper_tiles`."""
    return _cheapest(kind_of(product), _sizes(product), sm_count)


def costed_hopper_tiles(product: Product, sm_count: int) -> list[tuple[float, Tile, int]]:
    """Each tile that suits the product, between its clocks and the split of K that gives them."""
    tiles, clocks, splits = _costs(kind_of(product), _sizes(product), sm_count)
    best = clocks.reshape(len(tiles), -1).argmin(axis=1) + len(SPLIT_FILLS) * np.arange(len(tiles))
    return [(float(clocks[i]), tile, int(splits[i])) for tile, i in zip(tiles, best, strict=True)]


def _sizes(product: Product) -> _Sizes:
    m, n = round_up(product.a.shape[-2], TILE_UNIT), round_up(product.b.shape[-2], TILE_UNIT)
    can_split = product.a.shape[0] == 1  # The parts take the outer batch axis, so it must be free.
    return _Sizes(product.batch, m, n, step_count(product), can_split)


@functools.lru_cache(maxsize=1 << 14)
def _cheapest(kind: Kind, sizes: _Sizes, sm_count: int) -> tuple[float, Tile, int]:
    tiles, clocks, splits = _costs(kind, sizes, sm_count)
    best = clocks.argmin()
    return float(clocks[best]), tiles[best // len(SPLIT_FILLS)], int(splits[best])


def _costs(kind: Kind, sizes: _Sizes, sm_count: int) -> tuple[list[Tile], Array, Array]:
    """The tiles, and for each at each of SPLIT_FILLS its clocks and its number of parts."""
    tiles, rates = _table(kind, sm_count, sizes.can_split)
    batch, m, n, all_steps, _ = map(float, sizes)
    sums = batch * m * n

    rows, columns = np.ceil(m / rates.down), np.ceil(n / rates.across)
    unsplit = batch * rows * columns
    wanted = np.minimum(np.maximum(np.floor(rates.filled / unsplit), 1.0), float(MAX_SPLITS))
    steps = np.ceil(all_steps / wanted)
    splits = np.ceil(all_steps / steps)  # No part is empty.
    is_split, jobs = np.sign(splits - 1.0), unsplit * splits
    waves = np.ceil(jobs / rates.slots)

    epilogue = TILE_OVERHEAD + sums / unsplit * (rates.per_sum + is_split * rates.per_part)
    main_loop = steps * (rates.step + jobs / waves * rates.step_per_job)
    later = 1.0 - 1.0 / waves  # The share of the waves that follow another.
    busy = waves * (main_loop + later * rates.open * epilogue)

    l2 = batch * all_steps * (m * columns * rates.a_row + n * rows * rates.b_row)
    l2 *= 1.0 + rates.drift * later
    reading = batch * (m + n) * all_steps * STEP_BYTES / (MEMORY_RATE * sm_count)
    writing = sums * kind.out_bytes / (1 + kind.gated) / (MEMORY_RATE * sm_count)
    memory = reading + writing * later

    # These overlap, but not perfectly, so they take a little more than the longest: their 4-norm.
    overlapped = np.sqrt(np.sqrt((busy**2) ** 2 + (l2**2) ** 2 + (memory**2) ** 2))
    finishing = is_split * (SECOND_LAUNCH + splits * (4 * sums / (PARTS_RATE * sm_count)))
    return tiles, rates.start + overlapped + rates.alone * epilogue + finishing, splits


@functools.lru_cache(maxsize=256)
def _table(kind: Kind, sm_count: int, can_split: bool) -> tuple[list[Tile], _Rates]:
    tiles = [tile for tile in HOPPER_TILES if suits(tile, kind)]
    each = np.array([_rates(tile, kind, sm_count) for tile in tiles]).T
    rates = _Rates(*np.repeat(each, len(SPLIT_FILLS), axis=1))
    return tiles, rates._replace(filled=rates.filled * np.tile(SPLIT_FILLS, len(tiles)) * can_split)


def _rates(tile: Tile, kind: Kind, sm_count: int) -> _Rates:
    blocks = tile.cluster * tile.across
    slots = max(sm_count // blocks, 1)
    # A wgmma of 64 x n takes n / 2 clocks, or the time to read its operands from shared memory.
    multiplying = tile.m / 16 * max(tile.n / 2, 16 + tile.n / 4)
    sharing = (tile.m / 64 * (64 + tile.n) + tile.m + tile.n) * STEP_BYTES / SHARED_RATE
    step = math.hypot(multiplying, sharing, SHORTEST_STEP) * (LONE_CONSUMER if tile.m == 64 else 1)

    order = -1 if tile.swapped else 1
    down, across = (tile.m * tile.cluster, tile.n * tile.across)[::order]
    extents = (tile.m, tile.n)[::order]
    a_row, b_row = (
        _l2_cost(operand, extent) * STEP_BYTES / (L2_RATE * sm_count)
        for operand, extent in zip((kind.a, kind.b), extents, strict=True)
    )

    per_sum = kind.out_bytes / (STORE_RATE if kind.stores_by_tma else UNALIGNED_STORE_RATE) / (1 + kind.gated)
    per_sum += ACTIVATION_PER_SUM * kind.has_activation
    if kind.has_addend:
        per_sum += STAGED_ADDEND_PER_SUM if kind.can_stage_addend and not tile.swapped else ADDEND_PER_SUM
    return _Rates(
        down,
        across,
        slots,
        filled=slots,
        step=step * (1 - IDLE_SM_DISCOUNT),
        step_per_job=step * IDLE_SM_DISCOUNT / slots,
        a_row=a_row,
        b_row=b_row,
        drift=DRIFT - 1 if blocks == 1 else 0,
        per_sum=per_sum / blocks,
        per_part=(4 / STORE_RATE - per_sum) / blocks,
        open=OPEN_IN_TURNS if tile.take_turns else 1,
        alone=ALONE_IN_TURNS if tile.take_turns else 1,
        start=CLUSTER_LAUNCH * (blocks - 1),
    )


def _l2_cost(operand: Operand, extent: int) -> float:
    """Of loading a tile of this extent, over that of whole lines."""
    if operand.alignment < SECTOR_BYTES:
        cost = SPLIT_SECTOR_COST
    else:
        cost = SPLIT_LINE_COST if operand.alignment < STEP_BYTES else 1
    return max(cost, HALF_PANEL_COST) if operand.is_transposed and extent % 64 else cost

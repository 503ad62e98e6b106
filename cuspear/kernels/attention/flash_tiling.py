"""Choosing the flash kernel, its tile, and how many jobs share each row's keys."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from cuspear.dtypes import F32, DType
from cuspear.runtime.plan import ceil_div, round_up
from cuspear.runtime.target import HOPPER, PORTABLE, Target
from cuspear.runtime.tensor import VECTOR_BYTES

PADDED_DIMS = (32, 64, 80, 96, 128, 192, 256)
SM_SHARED_BYTES = 226 * 1024  # Of an H100, less what each block reserves.
MIN_KEYS_PER_SPLIT = 256  # Fewer do not repay the launch that joins them.
ROWS_PER_KEY = 6  # Joining the splits of so many rows takes as long as a job takes for one key.
MAX_SPLITS = 128
JOB_KEYS = 128  # A Hopper job takes as long to start and end as for so many keys.
BARRIER_BYTES = 1024
SPARE_REGISTERS = 180  # Of a consumer's 232, beside addresses and the like.
MAX_RUN = 4  # Heads that a tiny block takes. More gain nothing.
RUNS_PER_SM = 32  # Twice as many tiny blocks as an SM holds.
MAX_RESIDENT = 4  # Portable blocks on an SM that splitting aims for.

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Tile:
    kernel: str  # HOPPER, PORTABLE or DECODE.
    rows: int
    keys: int
    warps: int = 4  # Hopper instead has a warpgroup for each 64 rows.
    stages: int = 2
    packed_heads: int = 1  # See cuda_src/attention/problem.cuh.
    splits: int = 1
    run: int = 1  # TINY_TILE only: key heads that a block takes in turn.
    cluster: int = 1  # Decode only: blocks that share a job.
    scratch_bytes: int = 0  # Of shared memory for each row, which the score uses.
    holds_queries: bool = False  # In registers, which Hopper never does.
    cost: float = 1.0  # Measured time for each score, beside the other tiles for its dim.


# By the largest padded dim that each serves. Scores, weights and outputs must fit a thread's registers:
# about 128 of them with 192 rows, and 200 with 128. Among several, the one that fills the card best is taken.
HOPPER_TILES = {
    64: (
        Tile(HOPPER, 192, 128, stages=3),
        Tile(HOPPER, 192, 80, stages=4, cost=1.1),
        Tile(HOPPER, 128, 128, stages=3, cost=1.19),
        Tile(HOPPER, 128, 112, stages=3, cost=1.21),
    ),
    80: (Tile(HOPPER, 192, 96, stages=3), Tile(HOPPER, 128, 128, cost=1.15)),
    128: (Tile(HOPPER, 128, 128),),
    192: (Tile(HOPPER, 128, 96),),
    256: (Tile(HOPPER, 128, 80),),
}
# Two strips for each warp halve the reads of shared memory, where registers allow them.
PORTABLE_TILES = {
    64: Tile(PORTABLE, 128, 64, stages=3, holds_queries=True),
    128: Tile(PORTABLE, 128, 64),
    192: Tile(PORTABLE, 64, 64, stages=1, holds_queries=True),
    256: Tile(PORTABLE, 64, 64, stages=1),
}
# One strip for each warp: for few rows, or to leave registers to a score or to narrow copies.
SHORT_TILES = {
    96: Tile(PORTABLE, 64, 64, holds_queries=True),
    128: Tile(PORTABLE, 64, 64),
    256: Tile(PORTABLE, 64, 32),
}
# For short sequences. Only many small blocks on an SM can hide how each of them starts and ends.
SENTENCE_TILES = {
    32: Tile(PORTABLE, 16, 32, warps=1, holds_queries=True),
    128: Tile(PORTABLE, 32, 32, warps=2, holds_queries=True),
}
TINY_TILE = Tile(PORTABLE, 16, 16, warps=1, stages=1)
# The first of a pair has more rows for each read of the keys, and is taken if it fills the card.
FLOAT_TILES = {
    64: (Tile(PORTABLE, 128, 64, stages=1), Tile(PORTABLE, 64, 32)),
    96: (Tile(PORTABLE, 128, 32, stages=1), Tile(PORTABLE, 64, 32)),
    128: (Tile(PORTABLE, 64, 32),),
    256: (Tile(PORTABLE, 64, 16, stages=1), Tile(PORTABLE, 32, 16, warps=2)),
}


@dataclass(frozen=True)
class Workload:
    """What the choice depends on. If sequences are packed, `queries` and `keys` are estimates."""

    dtype: DType
    dim: int  # Padded.
    sequences: int
    heads: int
    group: int  # Query heads for each key head.
    queries: int
    keys: int  # The most that one query sees.
    is_triangular: bool  # Later queries see more keys.
    is_packed: bool = False
    is_windowed: bool = False  # No query sees all the keys.
    score_registers: float = 0.0  # That the score holds, for each score of a thread.
    # Of the rows of k and v, in bytes. An array that must be copied anyway has no say.
    alignment: int = VECTOR_BYTES

    @property
    def copy_bytes(self) -> int:
        """Of each cp.async. Narrow ones are slower, but beat an aligned copy of keys that few tiles read."""
        has_few_rows = self.queries * self.group <= (384 if self.dim <= 128 else 128)
        return self.alignment if has_few_rows else VECTOR_BYTES

    def row_bytes(self, tile: Tile) -> int:
        """Of a row of q, k or v in shared memory."""
        return round_up(
            self.dim * self.dtype.itemsize, 64 if tile.kernel != HOPPER and self.dim == 32 else 128
        )

    def tiles(self, tile: Tile) -> int:
        """Of rows, in all."""
        heads = self.heads // tile.packed_heads
        return self.sequences * heads * ceil_div(self.queries * tile.packed_heads, tile.rows)


def padded_dim(dim: int) -> int:
    return next(padded for padded in PADDED_DIMS if padded >= dim)


def shared_bytes(tile: Tile, work: Workload, query_stages: int = 1) -> int:
    tiles = (query_stages * tile.rows + 2 * tile.stages * tile.keys) * work.row_bytes(tile)
    return tiles + tile.rows * tile.scratch_bytes + (BARRIER_BYTES if tile.kernel == HOPPER else 0)


def choose_tile(work: Workload, target: Target) -> Tile:
    return with_splits(target.pinned.get("flash") or unsplit_tile(work, target), work, target)


def with_splits(tile: Tile, work: Workload, target: Target) -> Tile:
    """`tile`, its keys shared out so as to fill the card, if that saves more than joining them costs."""
    resident = 1 if tile.kernel == HOPPER else min(SM_SHARED_BYTES // shared_bytes(tile, work), MAX_RESIDENT)
    splits = min(resident * target.sm_count // work.tiles(tile), work.keys // MIN_KEYS_PER_SPLIT, MAX_SPLITS)
    if tile.splits > 1 or splits < 2:
        return tile
    saved_keys, rows = work.keys - work.keys // splits, work.sequences * work.heads * work.queries
    return replace(tile, splits=splits) if work.dtype == F32 or saved_keys * ROWS_PER_KEY > rows else tile


def is_mirrored(tile: Tile, work: Workload, target: Target) -> bool:
    """Whether Hopper's blocks take tiles in pairs of a long and a short one."""
    return work.is_triangular and tile.splits == 1 and work.tiles(tile) > target.sm_count


def band_heads(work: Workload, tiles: int, target: Target) -> int:
    """How many heads, of `tiles` each, the portable blocks take together: about four waves of them."""
    return ceil_div(8 * target.sm_count, tiles) if work.is_triangular else 1


def tiny_tile(work: Workload, target: Target) -> Tile | None:
    """For sequences of a few tokens, else None."""
    if max(work.queries, work.keys) > (48 if work.dtype == F32 else 32 if work.is_packed else 16):
        return None
    tile = replace(TINY_TILE, packed_heads=work.group)
    longest = min(MAX_RUN, max(work.tiles(tile) // (RUNS_PER_SM * target.sm_count), 1))
    return replace(tile, run=max(n for n in range(1, longest + 1) if work.heads // work.group % n == 0))


def unsplit_tile(work: Workload, target: Target) -> Tile:
    # Hopper's loads can pack only a number of heads that divides the tile.
    has_few_rows = work.queries * math.gcd(work.group, 128) <= 64
    suits_tma = work.dtype != F32 and work.keys > 0 and work.copy_bytes == VECTOR_BYTES
    if target.backend != HOPPER or not suits_tma or has_few_rows or _is_short(work):
        return replace(_portable_tile(work, target), packed_heads=work.group)
    choices = (
        (Tile(HOPPER, 128, _keys_beside_score(work)),)
        if work.score_registers
        else for_dim(HOPPER_TILES, work)
    )
    packed = (replace(tile, packed_heads=math.gcd(work.group, tile.rows)) for tile in choices)
    return min(packed, key=lambda tile: _hopper_time(tile, work, target))


def _is_short(work: Workload) -> bool:
    """Whether the sentence tiles are faster. Packing favours them, since it leaves large tiles half empty."""
    most = (192 if work.dim <= 64 else 128) if work.is_packed else (72 if work.dim <= 64 else 64)
    return work.dim <= max(SENTENCE_TILES) and max(work.queries, work.keys) <= most


def _portable_tile(work: Workload, target: Target) -> Tile:
    rows = work.queries * work.group
    needs_registers = work.score_registers or work.copy_bytes < VECTOR_BYTES
    if work.dtype == F32:
        choices = for_dim(FLOAT_TILES, work)
        waves = work.tiles(choices[0]) / target.sm_count
        is_large = rows > 64 and not needs_registers and waves >= (4 if work.is_triangular else 1.5)
        return choices[0 if is_large else -1]
    if _is_short(work):
        return for_dim(SENTENCE_TILES, work)
    return for_dim(SHORT_TILES if rows <= 64 or needs_registers else PORTABLE_TILES, work)


def _keys_beside_score(work: Workload) -> int:
    """The most for which a thread's outputs, scores, weights and what the score holds fit its registers."""
    for_each_16_keys = 8 * (1.5 + work.score_registers)
    return 16 * min(int((SPARE_REGISTERS - work.dim / 2) / for_each_16_keys), 8)


def _hopper_time(tile: Tile, work: Workload, target: Target) -> float:
    """In arbitrary units: the rows that the busiest SM takes, times the keys that they visit."""
    together = 2 if is_mirrored(tile, work, target) else 1
    shares = work.tiles(replace(tile, rows=together * tile.rows))
    # A consumer without rows stands by, which saves about half of its share of the time.
    head_rows = max(work.queries * tile.packed_heads, 1)
    busy_share = (1 + round_up(head_rows, 64) / round_up(head_rows, tile.rows)) / 2
    rows = max(ceil_div(shares, target.sm_count) * busy_share, 1) * together * tile.rows
    keys = work.keys + (2 * tile.rows if work.is_triangular or work.is_windowed else 0)
    return rows * (round_up(keys, tile.keys) + JOB_KEYS) * tile.cost


def for_dim(table: dict[int, Choice], work: Workload) -> Choice:
    return next(choice for dim, choice in table.items() if dim >= work.dim)

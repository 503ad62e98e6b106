"""Choosing the flash kernel, its tile, and how many jobs share each row's keys."""

from dataclasses import dataclass, replace
from typing import TypeVar

from cuspear.dtypes import F32, DType
from cuspear.runtime.plan import ceil_div, round_up
from cuspear.runtime.target import HOPPER, PORTABLE, Target

PADDED_DIMS = (32, 64, 80, 96, 128, 192, 256)
SM_SHARED_BYTES = 226 * 1024  # Of an H100, less what each block reserves.
MIN_KEYS_PER_SPLIT = 256  # Fewer do not repay the launch that joins them.
MAX_SPLITS = 128
MAX_RESIDENT = 4  # Portable blocks on an SM that splitting aims for.

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Tile:
    kernel: str  # HOPPER or PORTABLE.
    rows: int
    keys: int
    warps: int = 4  # Portable only. Hopper has a warpgroup for each 64 rows.
    stages: int = 2
    packed_heads: int = 1  # Portable only; see cuda_src/attention/problem.cuh.
    splits: int = 1
    lag: int = 0  # See cuda_src/attention/softmax.cuh. It pays where the output has many registers.
    holds_queries: bool = False  # Portable only: in registers.
    cost: float = 1.0  # Measured time for each score, beside the other tiles for its dim.


# By the largest padded dim that each serves. Scores, weights and outputs must fit a thread's registers:
# about 128 of them with 192 rows, and 200 with 128. Among several, the one that fills the card best is taken.
HOPPER_TILES = {
    64: (
        Tile(HOPPER, 192, 128, stages=3),
        Tile(HOPPER, 128, 192, stages=3, cost=1.07),
        Tile(HOPPER, 128, 128, stages=3, cost=1.18),
    ),
    128: (Tile(HOPPER, 128, 128, lag=8),),
    192: (Tile(HOPPER, 128, 96, lag=8),),
    256: (Tile(HOPPER, 128, 80, lag=8),),
}
# Two strips for each warp halve the reads of shared memory, where registers allow them.
PORTABLE_TILES = {
    64: Tile(PORTABLE, 128, 64, stages=3, holds_queries=True),
    128: Tile(PORTABLE, 128, 64, lag=8),
    256: Tile(PORTABLE, 64, 32, lag=8),
}
SHORT_TILES = {128: Tile(PORTABLE, 64, 64, holds_queries=True), 256: PORTABLE_TILES[256]}
# For packed sentences. Each job first searches for its sequence, which only many blocks on an SM can hide.
SENTENCE_TILES = {
    32: Tile(PORTABLE, 16, 32, warps=1, holds_queries=True),
    64: Tile(PORTABLE, 32, 32, warps=2, holds_queries=True),
}
SENTENCE_TOKENS = 192  # The most, on average.
# Blocks of one warp, each with 16 KB of the cache on its way. More in flight only lengthens the tail.
DECODE_TILES = {
    64: Tile(PORTABLE, 16, 64, warps=1, holds_queries=True),
    128: Tile(PORTABLE, 16, 32, warps=1, holds_queries=True),
    256: Tile(PORTABLE, 16, 16, warps=1),
}
FLOAT_TILES = {128: Tile(PORTABLE, 64, 32), 256: Tile(PORTABLE, 32, 16, warps=2)}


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

    def row_bytes(self, tile: Tile) -> int:
        """Of a row of q, k or v in shared memory."""
        return round_up(
            self.dim * self.dtype.itemsize, 64 if tile.kernel == PORTABLE and self.dim == 32 else 128
        )

    def tiles(self, tile: Tile) -> int:
        """Of rows, in all."""
        heads = self.heads // tile.packed_heads
        return self.sequences * heads * ceil_div(self.queries * tile.packed_heads, tile.rows)


def padded_dim(dim: int) -> int:
    return next(padded for padded in PADDED_DIMS if padded >= dim)


def shared_bytes(tile: Tile, work: Workload, query_stages: int = 1) -> int:
    return (query_stages * tile.rows + 2 * tile.stages * tile.keys) * work.row_bytes(tile)


def choose_tile(work: Workload, target: Target) -> Tile:
    tile = target.pinned.get("flash") or _unsplit_tile(work, target)
    resident = 1 if tile.kernel == HOPPER else min(SM_SHARED_BYTES // shared_bytes(tile, work), MAX_RESIDENT)
    splits = min(resident * target.sm_count // work.tiles(tile), work.keys // MIN_KEYS_PER_SPLIT, MAX_SPLITS)
    return replace(tile, splits=max(splits, 1)) if tile.splits == 1 else tile


def is_mirrored(tile: Tile, work: Workload, target: Target) -> bool:
    """Whether Hopper's blocks take tiles in pairs of a long and a short one."""
    return work.is_triangular and tile.splits == 1 and work.tiles(tile) > target.sm_count


def _unsplit_tile(work: Workload, target: Target) -> Tile:
    if work.dtype == F32:
        return replace(_for_dim(FLOAT_TILES, work), packed_heads=work.group)
    if work.is_packed and work.dim <= 64 and 16 < work.keys <= work.queries <= SENTENCE_TOKENS:
        return replace(_for_dim(SENTENCE_TILES, work), packed_heads=work.group)
    if work.queries <= 64 or work.keys == 0:
        tiles = DECODE_TILES if work.queries * work.group <= 16 else SHORT_TILES
        return replace(_for_dim(tiles, work), packed_heads=work.group)
    if target.backend != HOPPER:
        return _for_dim(PORTABLE_TILES, work)
    return min(_for_dim(HOPPER_TILES, work), key=lambda tile: _hopper_time(tile, work, target))


def _hopper_time(tile: Tile, work: Workload, target: Target) -> float:
    """In arbitrary units: the rows that the busiest SM takes, times the keys that they visit."""
    together = 2 if is_mirrored(tile, work, target) else 1
    shares = work.sequences * work.heads * ceil_div(work.queries, together * tile.rows)
    rows = ceil_div(shares, target.sm_count) * together * tile.rows
    keys = work.keys + (2 * tile.rows if work.is_triangular or work.keys < work.queries else 0)
    return (
        rows * (ceil_div(keys, tile.keys) + 1) * tile.keys * tile.cost
    )  # A job starts and ends in one step.


def _for_dim(table: dict[int, Choice], work: Workload) -> Choice:
    return next(choice for dim, choice in table.items() if dim >= work.dim)

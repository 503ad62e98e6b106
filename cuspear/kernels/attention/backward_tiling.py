"""The tiles of attention's backward kernels."""

from typing import NamedTuple

from cuspear.dtypes import F32, DType
from cuspear.runtime.plan import round_up
from cuspear.runtime.target import HOPPER

LARGEST_JOINT_DIM = 128  # Above it, the three gradients do not fit a block's registers together.
SHORT_KEYS = 64  # The most that short_sequences.cuh takes.
COUNTED_ROWS = 128  # Of the tiles that count_tiles.cuh counts.
STRIP_ROWS = 16


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    holds_rows: bool = False  # One operand's, in registers, which spares shared memory and reads of it.
    uses_wgmma: bool = False
    is_paired: bool = False  # Whether two warps have each key, as in paired.cuh.

    @property
    def resident(self) -> int:
        """Blocks on an SM, at up to 255 registers a thread."""
        return max(8 // self.warps, 1)


PREPARE_TILE = Tile(64, 16)

# By the gradients that a launch finds, and then by the largest padded dim that each serves.
# Two strips for each warp halve the reads of shared memory. The more keys, the fewer additions to dq.
HALF_TILES = {
    "qkv": {64: Tile(128, 32), 128: Tile(128, 32, warps=8, holds_rows=True, is_paired=True)},
    "kv": {
        64: Tile(128, 32),
        128: Tile(64, 32, holds_rows=True, is_paired=True),
        192: Tile(64, 32, warps=8, holds_rows=True, is_paired=True),
        256: Tile(64, 16, warps=8, holds_rows=True, is_paired=True),
    },
    "q": {
        64: Tile(128, 32, holds_rows=True),
        128: Tile(64, 64, holds_rows=True),
        256: Tile(64, 32, holds_rows=True),
    },
}
FLOAT_TILES = {
    "kv": {64: Tile(64, 32), 128: Tile(32, 16, is_paired=True), 256: Tile(32, 8, is_paired=True)},
    "q": {64: Tile(64, 32), 128: Tile(64, 16), 256: Tile(32, 8, warps=2)},
}
# Hopper has the shared memory for more rows, which share each tile of columns.
HOPPER_FLOAT_TILES = {
    "kv": FLOAT_TILES["kv"]
    | {128: Tile(64, 32, warps=8, is_paired=True), 256: Tile(64, 16, warps=8, is_paired=True)},
    "q": FLOAT_TILES["q"] | {128: Tile(128, 32, warps=8), 256: Tile(64, 16)},
}


def hopper_tile(dim: int) -> Tile:
    """That of hopper.cuh."""
    return Tile(128, 2 * 64 * 64 // round_up(dim, 64), warps=12)


def one_side_tile(found: str, dtype: DType, dim: int, backend: str, tokens: int | None) -> Tile:
    """`tokens` are those of the longer side, if the host knows them."""
    if (
        tokens is not None and tokens <= 2 * STRIP_ROWS and found != "qkv"
    ):  # Larger tiles would be mostly empty.
        is_paired = found == "kv"
        return Tile(STRIP_ROWS, STRIP_ROWS, 1 + is_paired, holds_rows=dtype != F32, is_paired=is_paired)
    if backend == HOPPER and dtype != F32 and dim > LARGEST_JOINT_DIM:
        if found == "kv":
            return Tile(64, 64, warps=8, uses_wgmma=True, is_paired=True)
        return Tile(128, 64 if dim <= 192 else 48, warps=8, uses_wgmma=True)  # Shared memory takes no more.
    float_tiles = HOPPER_FLOAT_TILES if backend == HOPPER else FLOAT_TILES
    tiles = (float_tiles if dtype == F32 else HALF_TILES)[found]
    return next(tile for most, tile in tiles.items() if most >= dim)

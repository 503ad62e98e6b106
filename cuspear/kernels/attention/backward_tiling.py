"""The tiles of attention's backward kernels."""

from typing import NamedTuple

from cuspear.dtypes import F32, DType
from cuspear.runtime.plan import round_up
from cuspear.runtime.target import HOPPER

LARGEST_JOINT_DIM = 128  # Above it, dk and dv of a warp's keys do not fit its registers together.


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    holds_valued: bool = False  # In registers, which spares shared memory and reads of it.
    uses_wgmma: bool = False

    @property
    def resident(self) -> int:
        """Blocks on an SM, at up to 255 registers a thread."""
        return max(8 // self.warps, 1)


PREPARE_TILE = Tile(64, 16)

# By the gradients that a launch of one_side.cuh finds, and then by the largest padded dim that each serves.
# Two strips for each warp halve the reads of shared memory. The more keys, the fewer additions to dq.
HALF_TILES = {
    "qkv": {64: Tile(128, 32), 128: Tile(128, 32, warps=8, holds_valued=True)},
    "kv": {64: Tile(128, 32), 128: Tile(64, 32, holds_valued=True)},
    "q": {
        64: Tile(128, 32, holds_valued=True),
        128: Tile(64, 64, holds_valued=True),
        256: Tile(64, 32, holds_valued=True),
    },
    "k": {192: Tile(64, 32, holds_valued=True), 256: Tile(64, 16, holds_valued=True)},
    "v": {256: Tile(64, 32)},
}
FLOAT_TILES = {64: Tile(64, 32), 128: Tile(64, 16), 256: Tile(32, 8, warps=2)}


def hopper_tile(dim: int) -> Tile:
    """That of hopper.cuh."""
    return Tile(128, 2 * 64 * 64 // round_up(dim, 64), warps=12)


def one_side_tile(found: str, dtype: DType, dim: int, backend: str) -> Tile:
    if backend == HOPPER and dtype != F32 and dim > LARGEST_JOINT_DIM:
        # As many columns as shared memory takes. dv needs no v there.
        return Tile(128, 64 if dim <= 192 or found == "v" else 48, warps=8, uses_wgmma=True)
    tiles = FLOAT_TILES if dtype == F32 else HALF_TILES[found]
    return next(tile for most, tile in tiles.items() if most >= dim)

"""Sharing out a decode step among warps, blocks and launches. See cuda_src/attention/decode.cuh."""

from dataclasses import replace

from cuspear.dtypes import F32
from cuspear.kernels.attention import flash_tiling
from cuspear.kernels.attention.flash_tiling import Tile, Workload
from cuspear.runtime.plan import round_up
from cuspear.runtime.target import HOPPER, Target

DECODE = "decode"
ROWS = 16
CLUSTERS = (8, 4, 2)
# Clusters must lie within one group of SMs, so some SMs are left over unless they are pairs.
CLUSTERED_SHARE = 0.85
SATURATING_SHARE = 0.25  # Of the SMs, which between them can read as fast as memory delivers.
JOIN_BYTES = 192 * 1024  # One SM reads so much in the time that a launch of combine.cuh adds.

# By the bytes of a row. Each block has 64 KB of the cache on its way. More only lengthens the tail.
TILES = {
    128: Tile(DECODE, ROWS, 32, holds_queries=True),
    256: Tile(DECODE, ROWS, 16, holds_queries=True),
    512: Tile(DECODE, ROWS, 16, stages=1),
    1024: Tile(DECODE, ROWS, 16, warps=2, stages=1),
}


def choose_tile(work: Workload, target: Target) -> Tile | None:
    """None for work that does not suit the kernel."""
    if work.queries * work.group > ROWS:
        return None
    tile = replace(
        next(tile for most, tile in TILES.items() if most >= work.dim * work.dtype.itemsize),
        packed_heads=work.group,
    )
    jobs = work.tiles(tile)
    if work.keys <= tile.keys * tile.stages:
        return replace(tile, warps=1)
    cluster = _cluster(jobs, target) if work.keys > tile.warps * tile.keys * tile.stages else 1
    block_bytes = 2 * work.keys * work.dim * work.dtype.itemsize / cluster
    idle_bandwidth = 1 - jobs * cluster / (SATURATING_SHARE * target.sm_count)
    if cluster > 1 and block_bytes * idle_bandwidth < JOIN_BYTES:
        return replace(tile, warps=2 * tile.warps, cluster=cluster)  # A block has its SM to itself.
    most = min(work.keys // flash_tiling.MIN_KEYS_PER_SPLIT, flash_tiling.MAX_SPLITS)
    splits = 2 * target.sm_count // jobs if 2 * jobs <= target.sm_count else 1
    return replace(tile, splits=max(min(splits, most), 1))


def shared_bytes(tile: Tile, work: Workload) -> int:
    """The size of Decode::Shared, whose members are aligned to 1024 bytes at most."""
    sums_bytes = (work.dim + 8) * F32.itemsize
    stages = 2 * tile.warps * tile.stages * tile.keys * work.row_bytes(tile)
    sums = ROWS * (tile.warps * sums_bytes + 32)
    owned = (ROWS if tile.cluster > 1 else 1) * sums_bytes + 8
    return sum(round_up(n, 1024) for n in (max(stages, sums), ROWS * work.row_bytes(tile), owned))


def _cluster(jobs: int, target: Target) -> int:
    """The largest with which every block can run at once."""
    for cluster in CLUSTERS if target.backend == HOPPER else ():
        if jobs * cluster <= target.sm_count * (CLUSTERED_SHARE if cluster > 2 else 1):
            return cluster
    return 1

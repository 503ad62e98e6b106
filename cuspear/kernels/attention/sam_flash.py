"""The plan for flash attention with SAM's position bias.

Each query has gh + gw bias terms, which the flash kernel adds to its scores, so no n x n array exists. Where
they fit its shared memory it makes them itself; see attention/sam_scores.cuh. The rest is sam_patches.py's.
"""

from collections.abc import Iterator
from dataclasses import replace

from cuspear.dtypes import F32
from cuspear.kernels.attention import flash_parts, flash_tiling
from cuspear.kernels.attention.flash import Attention, plan_attention
from cuspear.kernels.attention.flash_parts import Score
from cuspear.kernels.attention.flash_tiling import Tile, Workload
from cuspear.kernels.attention.sam_patches import plan_patched
from cuspear.kernels.copy import staged_input
from cuspear.runtime.arguments import cuda_type
from cuspear.runtime.plan import Plan, round_up
from cuspear.runtime.target import HOPPER, PORTABLE, SHARED_BYTES, Target
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import can_map

FUSED_WIDTHS = range(1, 129)
FUSED_DIMS = range(8, 129, 8)


def plan_sam_flash(
    plan: Plan,
    out: Tensor,
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rel_pos_h: Tensor,
    rel_pos_w: Tensor,
    grid: tuple[int, int],
    scale: float,
) -> None:
    if out.size == 0:
        return
    q, rel_pos_h, rel_pos_w = (staged_input(plan, x, can_map) for x in (q, rel_pos_h, rel_pos_w))
    call = Attention(q, k, v, flash_parts.window_mask(), flash_parts.scaled(scale))
    tile = _fused_tile(call.workload(), grid, plan.target) if _can_fuse(q, grid, scale) else None
    if tile:
        score = _fused_score(q, rel_pos_h, rel_pos_w, grid, scale)
        plan_attention(plan, out, None, replace(call, score=score), tile)
    else:
        plan_patched(plan, out, call, (rel_pos_h, rel_pos_w), grid, scale)


def _can_fuse(q: Tensor, grid: tuple[int, int], scale: float) -> bool:
    # The terms are divided by the scale, and must stay far from the ends of float32.
    return q.dtype != F32 and q.shape[3] in FUSED_DIMS and grid[1] in FUSED_WIDTHS and 1e-6 < scale < 1e6


def _fused_score(
    q: Tensor, rel_pos_h: Tensor, rel_pos_w: Tensor, grid: tuple[int, int], scale: float
) -> Score:
    name = f"attention::SamBias<{cuda_type(q.dtype)}, {grid[0]}, {grid[1]}>"
    arrays = {"q": q, "rel_pos_h": rel_pos_h, "rel_pos_w": rel_pos_w}
    return Score(
        name, {**arrays, "dim": q.shape[3], "inverse_scale": 1 / scale}, folded_scale=scale, registers=0
    )


def _fused_tile(work: Workload, grid: tuple[int, int], target: Target) -> Tile | None:
    """The first tile of whole grid rows whose terms fit, laid out as SamBias's StripScores has them."""
    height, width = grid
    for tile in _candidates(work, width, target):
        grid_rows = min(max(tile.keys // width, 1), height)
        keys = round_up(grid_rows * width, 16)
        floats = round_up(width, 16) + 8 + (round_up(height, keys // width) | 1)
        fitted = replace(tile, keys=keys, scratch_bytes=4 * floats)
        if flash_tiling.shared_bytes(fitted, work) <= SHARED_BYTES[tile.kernel]:
            return flash_tiling.with_splits(fitted, work, target)
    return None


def _candidates(work: Workload, width: int, target: Target) -> Iterator[Tile]:
    best = target.pinned.get("flash") or flash_tiling.unsplit_tile(work, target)
    if best.kernel == HOPPER and width >= 8:  # The addresses of narrower grids take too many registers.
        for rows in (best.rows, 128) if work.dim <= 64 else (128,):
            for keys, stages in ((128, 3), (128, 2), (64, 2)):
                yield Tile(HOPPER, rows, keys, stages=stages)
    yield from (Tile(PORTABLE, 64, 64, stages=stages, holds_queries=work.dim <= 96) for stages in (2, 1))

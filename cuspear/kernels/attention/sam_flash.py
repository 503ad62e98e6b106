"""The plan for flash attention with SAM's position bias.

Two batched products first make each query's gh + gw bias terms, in float32. The flash kernel adds them to
its scores (cuda_src/attention/sam_scores.cuh), so no n x n array exists.
"""

import math
from dataclasses import replace

from cuspear.dtypes import F32
from cuspear.kernels.attention import flash_parts, flash_tiling
from cuspear.kernels.attention.flash import Attention, plan_attention
from cuspear.kernels.attention.flash_parts import Score
from cuspear.kernels.attention.flash_tiling import Tile
from cuspear.kernels.copy import empty_aligned, staged_input
from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm import Product, plan_product
from cuspear.runtime.plan import Plan
from cuspear.runtime.target import HOPPER
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import can_map

MAX_BIAS_REGISTERS = 48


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
    height, width = grid
    q = staged_input(plan, q, lambda x: can_map(x) and x.merged(0) is not None)
    fields = {
        "by_row": _bias_terms(plan, q, rel_pos_h, grid, axis=0),
        "by_column": _bias_terms(plan, q, rel_pos_w, grid, axis=1),
        "width": divisor(width),
        "height": height,
        "scale": scale,
    }
    call = Attention(q, k, v, flash_parts.window_mask(), Score("attention::SamBias", fields))
    tile = flash_tiling.choose_tile(call.workload(), plan.target)
    if aligned := _aligned_tile(tile, width, call.workload().dim):
        tile = plan.target.pinned.get("flash", aligned)
        call = replace(call, score=Score(f"attention::AlignedSamBias<{width}, {tile.keys}>", fields))
    plan_attention(plan, out, None, call, tile)


def _bias_terms(plan: Plan, q: Tensor, table: Tensor, grid: tuple[int, int], axis: int) -> Tensor:
    """terms[query, j] = q . table[i + j], where i is the query's place along `axis` of the grid.

    Queries with the same i share their rows of the table, so this is a product batched over i.
    """
    side, dim = grid[axis], q.shape[-1]
    terms = empty_aligned(plan, (*q.shape[:3], side), F32)
    table = staged_input(plan, table, can_map)
    windows = replace(table, shape=(side, side, dim), strides=(table.strides[0], *table.strides))
    a, out = (x.reshape(-1, *grid, x.shape[-1]).swapaxes(1, 1 + axis) for x in (q, terms))
    plan_product(plan, Product(out, a, windows.broadcast_to((a.shape[0], *windows.shape))))
    return terms


def _aligned_tile(tile: Tile, width: int, dim: int) -> Tile | None:
    """A tile like `tile` that holds whole rows of the grid and has registers to spare for their bias."""
    unit = math.lcm(width, 16)
    keys = min(tile.keys, 128) // unit * unit
    if keys == 0 or width % 2 or width < 8 or dim > 128:
        return None
    if math.lcm(width, 8) // 2 + 2 * keys // width > MAX_BIAS_REGISTERS:
        return None
    if tile.rows == 192 and unit == width <= 64 < 2 * width:
        return replace(tile, keys=width, stages=4)  # One grid row at a time leaves room for three warpgroups.
    return replace(tile, rows=min(tile.rows, 128 if tile.kernel == HOPPER else 64), keys=keys)

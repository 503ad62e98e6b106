"""SAM's attention on any grid: products store the bias terms, and the keys are listed patch by patch.

See cuda_src/attention/sam_patch_scores.cuh.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from cuspear.dtypes import F32
from cuspear.kernels.attention.flash import Attention, choose_tile, plan_attention
from cuspear.kernels.attention.flash_parts import Score
from cuspear.kernels.copy import empty_aligned, staged_input
from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm import Product, plan_product
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

THREADS = 256
SCORE_REGISTERS = 0.6
# The time for each score, by a patch's width. Narrow ones load more terms.
PATCH_COSTS = {16: 1.0, 8: 1.1, 4: 1.3, 2: 1.3}


class Patches(NamedTuple):
    """A cut of the grid. Its rows and columns are the grid's own, or the other way round."""

    width: int
    row_axis: int  # Of the grid.
    rows: int  # With the padding, as are the columns.
    columns: int


def plan_patched(
    plan: Plan,
    out: Tensor,
    call: Attention,
    tables: tuple[Tensor, Tensor],
    grid: tuple[int, int],
    scale: float,
) -> None:
    """`call` is the attention without the bias."""
    tile = choose_tile(replace(call.workload(), score_registers=SCORE_REGISTERS), plan.target)
    patches = _cheapest_patches(grid, tile.keys)
    q = staged_input(plan, call.q, lambda x: x.merged(0) is not None)
    rows, columns = (
        {
            "terms": _bias_terms(plan, q, tables[axis], grid, axis, padded),
            "length": grid[axis],
            "padded": padded,
            "stride": 1 if axis else grid[1],
        }
        for axis, padded in ((patches.row_axis, patches.rows), (1 - patches.row_axis, patches.columns))
    )
    k, v = _listed(plan, call, patches, rows, columns)
    fields = {
        "by_row": rows["terms"],
        "by_column": columns["terms"],
        "band_keys": divisor(patches.rows * patches.width),
        "scale": scale,
    }
    score = Score(f"attention::PatchedSamBias<{patches.width}>", fields, registers=SCORE_REGISTERS)
    plan_attention(plan, out, None, replace(call, k=k, v=v, score=score), tile)


def _cheapest_patches(grid: tuple[int, int], keys: int) -> Patches:
    cuts = (
        Patches(width, axis, round_up(grid[axis], keys // width), round_up(grid[1 - axis], width))
        for width in PATCH_COSTS
        for axis in (0, 1)
    )
    return min(cuts, key=lambda cut: cut.rows * cut.columns * PATCH_COSTS[cut.width])


def _bias_terms(
    plan: Plan, q: Tensor, table: Tensor, grid: tuple[int, int], axis: int, padded: int
) -> Tensor:
    """terms[query, j] = q . table[i + j], where i is the query's place along `axis` of the grid.

    Queries with the same i share their rows of the table, so this is a product batched over i.
    """
    side, dim = grid[axis], q.shape[-1]
    terms = empty_aligned(plan, (*q.shape[:3], padded), F32)
    windows = replace(table, shape=(side, side, dim), strides=(table.strides[0], *table.strides))
    a, out = (x.reshape(-1, *grid, x.shape[-1]).swapaxes(1, 1 + axis) for x in (q, terms[..., :side]))
    plan_product(plan, Product(out, a, windows.broadcast_to((a.shape[0], *windows.shape))))
    return terms


def _listed(
    plan: Plan, call: Attention, patches: Patches, rows: dict[str, Any], columns: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """k and v in the order of the patches. The same launch pads the terms."""
    batch, heads, _, dim = call.k.shape
    keys = patches.rows * patches.columns
    k, v = (staged_input(plan, x, Tensor.is_vectorized) for x in (call.k, call.v))
    listed_k, listed_v = (empty_aligned(plan, (batch, heads, keys, dim), k.dtype) for _ in "kv")
    chunks = ceil_div(dim * k.dtype.itemsize, VECTOR_BYTES)
    blocks_per_head = ceil_div(keys, THREADS // chunks)
    plan.launch(
        Kernel("attention/sam_patches.cuh", "attention::sam_patches", T=k.dtype, kWidth=patches.width),
        grid=batch * heads * blocks_per_head,
        block=(chunks, THREADS // chunks),
        listed_k=listed_k,
        listed_v=listed_v,
        k=k,
        v=v,
        rows=rows,
        columns=columns,
        band_keys=divisor(patches.rows * patches.width),
        blocks_per_head=divisor(blocks_per_head),
        heads=divisor(heads),
        keys=keys,
    )
    return listed_k, listed_v

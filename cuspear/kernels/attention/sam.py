"""Plans for SAM's attention: fitting its tables to the grid, and the dense baseline."""

import math

from cuspear.dtypes import F32, DType
from cuspear.kernels.attention.sam_flash import plan_sam_flash
from cuspear.kernels.copy import converted, empty_aligned
from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm import Product, plan_product
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

THREADS = 256


def plan_sam(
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
    method: str,
) -> None:
    rel_pos_h = fitted_table(plan, rel_pos_h, 2 * grid[0] - 1, q.dtype)
    rel_pos_w = fitted_table(plan, rel_pos_w, 2 * grid[1] - 1, q.dtype)
    attend = plan_sam_flash if method == "flash" else _plan_dense
    attend(plan, out, q=q, k=k, v=v, rel_pos_h=rel_pos_h, rel_pos_w=rel_pos_w, grid=grid, scale=scale)


def fitted_table(plan: Plan, table: Tensor, rows: int, dtype: DType) -> Tensor:
    source_rows, dim = table.shape
    if source_rows == rows and table.dtype == dtype:
        return table
    resized = empty_aligned(plan, (rows, dim), dtype)
    plan.launch(
        Kernel("attention/resize_table.cuh", "attention::resize_table", To=dtype, From=table.dtype),
        grid=rows,
        block=dim,
        target=resized,
        source=table,
        source_rows=source_rows,
    )
    return resized


def _plan_dense(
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
    """Three passes over all the scores: a product writes them, a softmax rewrites them, a product reads."""

    def q_times(rows: Tensor, alpha: float = 1.0) -> Tensor:
        product = empty_aligned(plan, (*q.shape[:3], rows.shape[-2]), F32)
        rows = rows.broadcast_to((*q.shape[:2], *rows.shape[-2:]))
        plan_product(plan, Product(product, q, rows, alpha=alpha))
        return product

    by_dy, by_dx, scores = q_times(rel_pos_h), q_times(rel_pos_w), q_times(k, scale)
    plan.launch(
        Kernel("attention/sam_dense.cuh", "attention::sam_softmax"),
        grid=math.prod(q.shape[:3]),
        block=THREADS,
        scores=scores,
        by_dy=by_dy,
        by_dx=by_dx,
        heads=q.shape[1],
        height=grid[0],
        width=divisor(grid[1]),
    )
    # TF32 holds any 16-bit value exactly, and the weights as finely as float16 would.
    plan_product(plan, Product(out, scores, converted(plan, v.swapaxes(), F32), tf32=q.dtype != F32))

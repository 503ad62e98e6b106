"""From a product to its launches."""

from dataclasses import replace

from cuspear.dtypes import DType
from cuspear.kernels.copy import empty_aligned, staged_output
from cuspear.kernels.gemm import few_rows, launches, layout, portable
from cuspear.kernels.gemm.product import Product, is_transposed
from cuspear.kernels.gemm.tiling import SMALL, choose_tile, kernel_name, needs_aligned_operands, should_stream
from cuspear.runtime.plan import Plan
from cuspear.runtime.target import Target
from cuspear.runtime.tensor import Tensor

MAX_SIDE = 2**31 - 1024  # Indices are ints, and reach to the end of the last tile.


def plan_gemm(
    plan: Plan,
    out: Tensor,
    *,
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    alpha: float,
    beta: float,
    trans_a: bool,
    trans_b: bool,
    out_dtype: DType,
    tf32: bool,
) -> None:
    # A vector is a matrix of one row or column, whose axis the result lacks.
    restore = (..., None if a.ndim == 1 else slice(None), None if b.ndim == 1 else slice(None))
    addend = c and c.broadcast_to(out.shape)[restore]
    out = out[restore]
    a = a[None] if a.ndim == 1 else a.swapaxes() if trans_a else a
    b = b[None] if b.ndim == 1 else b if trans_b else b.swapaxes()
    a, b = (x.broadcast_to((*out.shape[:-2], *x.shape[-2:])) for x in (a, b))
    plan_product(plan, Product(out, a, b, addend, alpha=alpha, beta=beta, tf32=tf32))


def plan_product(plan: Plan, product: Product) -> None:
    """Compute a product of any rank and strides."""
    if product.out.size == 0:
        return
    product = layout.with_fewest_batch_axes(product)
    if product.out.ndim > 4:
        with staged_output(plan, product.out, lambda _: False) as out:
            plan_product(plan, replace(layout.with_row_major_inputs(plan, product), out=out))
        return
    sides = (product.a.shape[-2], product.b.shape[-2], product.k)
    if max(sides) > MAX_SIDE:
        raise ValueError(f"a product's M, N and K can each be up to {MAX_SIDE}, got {sides}")
    if product.k == 0:
        launches.finish(plan, product, Tensor.absent(4, product.sum_type))
        return

    product = laid_out_for_kernels(plan, product)
    tile = choose_tile(product, plan.target)
    launch = {
        "hopper": launches.hopper,
        "hopper_gather": launches.hopper_gather,
        "portable": portable.mma,
        "fp32": portable.fp32,
    }
    of_its_own = {few_rows.FEW_ROWS: few_rows.launch, SMALL: launches.small}
    multiply = of_its_own.get(replace(tile, splits=1), launch[kernel_name(product, plan.target)])
    if tile.splits == 1:
        multiply(plan, product, tile)
    else:
        parts = empty_aligned(
            plan, (tile.splits, product.batch, product.a.shape[-2], product.b.shape[-2]), product.sum_type
        )
        multiply(plan, Product(parts, product.a, product.b, tf32=product.tf32), tile)
        launches.finish(plan, product, parts)


def laid_out_for_kernels(plan: Plan, product: Product) -> Product:
    """The product that a tile is chosen for, given one with two batch axes."""
    if product.bias is None and not product.gated and _is_faster_swapped(product, plan.target):
        product = product.swapped()
    if needs_aligned_operands(product, plan.target):
        product = layout.with_tensor_core_operands(plan, product)
    return product


def _is_faster_swapped(product: Product, target: Target) -> bool:
    m, n = product.out.shape[-2:]
    if min(m, n) <= few_rows.MAX_ROWS and should_stream(product.swapped() if n < m else product, target):
        return n < m
    return is_transposed(
        product.out
    )  # Rows are faster to write than columns. A lone column becomes a row too.

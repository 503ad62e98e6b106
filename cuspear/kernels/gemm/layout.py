"""Bringing a product of any rank and strides into a layout that the kernels take, copying only if need be."""

from cuspear.kernels.copy import staged_input
from cuspear.kernels.gemm.product import Product, as_stored, is_transposed, without_repeats
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import can_map


def with_fewest_batch_axes(product: Product) -> Product:
    """Merge neighbouring batch axes, and fold those along which b repeats into M. At least two are left."""
    product = product.with_matrices({name: x[None] for name, x in product.matrices().items()})
    for axis in reversed(range(product.out.ndim - 2)):
        matrices = product.matrices()
        if axis == product.out.ndim - 3:  # The next axis is M.
            b = matrices.pop("b")
            if b.strides[axis] == 0 and (merged := _merged(matrices, axis)):
                product = product.with_matrices({**merged, "b": b[..., 0, :, :]})
        elif merged := _merged(matrices, axis):
            product = product.with_matrices(merged)
    padding = (None,) * max(4 - product.out.ndim, 0)
    return product.with_matrices({name: x[padding] for name, x in product.matrices().items()})


def _merged(matrices: dict[str, Tensor], axis: int) -> dict[str, Tensor] | None:
    merged = {name: x.merged(axis) for name, x in matrices.items()}
    return {name: x for name, x in merged.items() if x} if all(merged.values()) else None


def with_row_major_inputs(plan: Plan, product: Product) -> Product:
    """Copy the inputs out in full, after which all of their batch axes merge."""
    inputs = {name: x for name, x in product.matrices().items() if name != "out"}
    return product.with_matrices({name: staged_input(plan, x, lambda _: False) for name, x in inputs.items()})


def with_tensor_core_operands(plan: Plan, product: Product) -> Product:
    """Give each operand a contiguous, aligned axis. Only for 16-bit types can it be M or N rather than K."""
    may_transpose = product.a.dtype.itemsize == 2
    a = _staged(plan, product.a, may_transpose)
    return product.with_matrices({"a": a, "b": _staged(plan, product.b, may_transpose and not product.gated)})


def _staged(plan: Plan, operand: Tensor, may_transpose: bool) -> Tensor:
    distinct = without_repeats(operand)
    if may_transpose and is_transposed(distinct):
        staged = staged_input(plan, as_stored(distinct), can_map).swapaxes()
    else:
        staged = staged_input(plan, distinct, can_map)
    return staged.broadcast_to(operand.shape)

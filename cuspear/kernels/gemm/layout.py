"""Bringing a product of any rank and strides into a layout that the kernels take, copying only if need be."""

from cuspear.kernels.copy import plan_copy, staged_input
from cuspear.kernels.gemm.gather_cost import can_gather
from cuspear.kernels.gemm.product import Product, is_transposed, without_repeats
from cuspear.runtime.plan import Plan, round_up
from cuspear.runtime.target import Target
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import can_map

SECTOR_BYTES = 32  # The unit in which L2 is read.


def with_fewest_batch_axes(product: Product) -> Product:
    """Merge neighbouring batch axes, and fold those along which b repeats into M. At least two are left."""
    matrices = product.matrices()
    for axis in reversed(range(product.out.ndim - 2)):
        b = matrices["b"]
        if axis < b.ndim - 3:
            matrices = _merged(matrices, axis) or matrices
        elif b.strides[axis] == 0:  # The next axis is M.
            merged = _merged({name: x for name, x in matrices.items() if name != "b"}, axis)
            matrices = {**merged, "b": b[..., 0, :, :]} if merged else matrices
    padding = (None,) * max(4 - matrices["out"].ndim, 0)
    return product.with_matrices({name: x[padding] for name, x in matrices.items()})


def _merged(matrices: dict[str, Tensor], axis: int) -> dict[str, Tensor] | None:
    merged = {name: x.merged(axis) for name, x in matrices.items()}
    return {name: x for name, x in merged.items() if x} if all(merged.values()) else None


def with_row_major_inputs(plan: Plan, product: Product) -> Product:
    """Copy the inputs out in full, after which all of their batch axes merge. A shared b's already do."""
    inputs = {name: x for name, x in product.matrices().items() if name != "out"}
    if not any(product.b.strides[:-2]):
        del inputs["b"]
    return product.with_matrices({name: staged_input(plan, x, lambda _: False) for name, x in inputs.items()})


def with_tensor_core_operands(plan: Plan, product: Product) -> Product:
    """Give each operand a contiguous, aligned axis."""
    staged = {}
    for name, (stored, is_swapped) in _stored_operands(product, plan.target).items():
        if not can_map(stored):
            copy = _copy_in_whole_sectors(plan, stored)
            staged[name] = (copy.swapaxes() if is_swapped else copy).broadcast_to(
                getattr(product, name).shape
            )
    return product.with_matrices(staged) if staged else product


def _copy_in_whole_sectors(plan: Plan, operand: Tensor) -> Tensor:
    """TMA would take rows that are 16 bytes apart, but L2 serves it those at a third of the rate."""
    length = operand.shape[-1]
    pitch = round_up(length, SECTOR_BYTES // operand.dtype.itemsize)
    copy = plan.empty((*operand.shape[:-1], pitch), operand.dtype)[..., :length]
    plan_copy(plan, copy, operand)
    return copy


def are_read_in_place(product: Product, target: Target) -> bool:
    """Whether `with_tensor_core_operands` would copy nothing."""
    return all(can_map(stored) for stored, _ in _stored_operands(product, target).values())


def _stored_operands(product: Product, target: Target) -> dict[str, tuple[Tensor, bool]]:
    """Each operand with the axis last that is to be contiguous, and whether that took a swap.

    Only for 16-bit types can it be M or N rather than K, unless b is gathered.
    """
    stored = {}
    for name, operand in (("a", without_repeats(product.a)), ("b", without_repeats(product.b))):
        swaps = is_transposed(operand) and (
            operand.dtype.itemsize == 2 or (name == "b" and can_gather(product, target))
        )
        swaps &= not (name == "b" and product.gated)
        stored[name] = (operand.swapaxes() if swaps else operand, swaps)
    return stored

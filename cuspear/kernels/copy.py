"""Strided copies with conversion, and the staging that lets kernels ask for a layout."""

import contextlib
import math
from collections.abc import Callable, Iterator

from cuspear.dtypes import I32, DType, Shape
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

THREADS = 256
AXES = 5  # Of one launch, after merging neighbours; further ones are walked by the plan.
MAX_EXTENT = 1 << 30


def plan_copy(plan: Plan, target: Tensor, source: Tensor) -> None:
    """target = source, converted to the target's type."""
    if target.size == 0:
        return
    target, source = _merge_axes(target, source)
    if target.ndim > AXES:
        for index in range(target.shape[0]):
            plan_copy(plan, target[index], source[index])
        return
    longest = max(target.shape)
    if longest > MAX_EXTENT:
        for start in range(0, longest, MAX_EXTENT):
            part = (slice(None),) * target.shape.index(longest) + (slice(start, start + MAX_EXTENT),)
            plan_copy(plan, target[part], source[part])
        return

    width = math.gcd(target.shape[-1], target.vector_width(), source.vector_width())
    padding = (None,) * (AXES - target.ndim)
    target, source = target[padding], source[padding]
    plan.launch(
        Kernel("array/copy.cuh", "array::copy", To=target.dtype, From=source.dtype, kWidth=width),
        grid=ceil_div(target.size // width, THREADS),
        block=THREADS,
        target=target,
        source=source,
        shape={f"n{axis}": n for axis, n in enumerate(target.shape)},
    )


def _merge_axes(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Order the axes as the target lies in memory, and merge those that both tensors allow."""
    order = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
    target, source = target.transpose(*order)[None], source.transpose(*order)[None]
    for axis in reversed(range(target.ndim - 1)):
        shape = target.shape
        merged = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
        if target.can_reshape(*merged) and source.can_reshape(*merged):
            target, source = target.reshape(*merged), source.reshape(*merged)
    return target, source


def empty_aligned(plan: Plan, shape: Shape, dtype: DType) -> Tensor:
    """A buffer whose rows are padded so that each starts on a 16-byte boundary."""
    pitch = round_up(shape[-1], VECTOR_BYTES // dtype.itemsize)
    return plan.empty((*shape[:-1], pitch), dtype)[..., : shape[-1]]


def staged_input(plan: Plan, tensor: Tensor, fits: Callable[[Tensor], bool]) -> Tensor:
    """`tensor` if it `fits`, else a row-major copy with aligned rows."""
    if fits(tensor):
        return tensor
    staged = empty_aligned(plan, tensor.shape, tensor.dtype)
    plan_copy(plan, staged, tensor)
    return staged


@contextlib.contextmanager
def staged_output(plan: Plan, tensor: Tensor, fits: Callable[[Tensor], bool]) -> Iterator[Tensor]:
    """Yield `tensor` if it `fits`, else a row-major buffer with aligned rows that is copied there after."""
    staged = tensor if fits(tensor) else empty_aligned(plan, tensor.shape, tensor.dtype)
    yield staged
    if staged is not tensor:
        plan_copy(plan, tensor, staged)


def converted(plan: Plan, tensor: Tensor, dtype: DType) -> Tensor:
    """`tensor` if it has type `dtype`, else a copy that has."""
    if tensor.dtype == dtype:
        return tensor
    result = plan.empty(tensor.shape, dtype)
    plan_copy(plan, result, tensor)
    return result


def index_argument(plan: Plan, indices: Tensor | None) -> Tensor:
    """An optional vector of integers as the View<int, 1> that kernels take."""
    return Tensor.absent(1, I32) if indices is None else converted(plan, indices, I32)

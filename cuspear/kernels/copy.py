"""Strided copies with conversion, and the staging that lets kernels ask for a layout."""

import contextlib
import math
from collections.abc import Callable, Iterator

from cuspear.dtypes import I32, DType, Shape
from cuspear.kernels.runs import Runs
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

AXES = 5  # Of one launch, after merging neighbours; further ones are walked by the plan.
MAX_EXTENT = 1 << 30
TILE_SIDE, TILE_THREADS = 64, 256  # Of a transposition.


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

    if _is_transposition(target, source):
        _plan_transpose(plan, target, source)
        return

    length, full_width = target.shape[-1], VECTOR_BYTES // source.dtype.itemsize
    width = math.gcd(length, target.vector_width(), source.vector_width())
    is_plain = target.dtype == source.dtype and target.strides[-1] == source.strides[-1] == 1
    realigns = is_plain and width * source.dtype.itemsize <= 4 and length > full_width
    if realigns:  # Threads count from the boundary before the target's row.
        runs = Runs(length + full_width - target.vector_width(), full_width, 1)
    else:
        runs = Runs.of(length, width, source.dtype)
    options = {"To": target.dtype, "From": source.dtype, "kRealigns": realigns, **runs.options()}
    padding = (None,) * (AXES - target.ndim)
    target, source = target[padding], source[padding]
    plan.launch(
        Kernel("array/copy.cuh", "array::copy", **options),
        **runs.cover(math.prod(target.shape[:-1])),
        target=target,
        source=source,
        shape={f"n{axis}": n for axis, n in enumerate(target.shape)},
        share=runs.share(),
    )


def _is_transposition(target: Tensor, source: Tensor) -> bool:
    tile = [min(side, TILE_SIDE) for side in target.shape[-2:]]
    fills_tiles = target.ndim in (2, 3) and 4 * math.prod(tile) >= TILE_SIDE**2
    return fills_tiles and target.strides[-1] == source.strides[-2] == 1


def _plan_transpose(plan: Plan, target: Tensor, source: Tensor) -> None:
    if target.ndim == 2:
        target, source = target[None], source[None]
    batch, rows, columns = target.shape
    types = {"To": target.dtype, "From": source.dtype}
    plan.launch(
        Kernel(
            "array/transpose.cuh",
            "array::transpose",
            **types,
            kSide=TILE_SIDE,
            kThreadRows=TILE_THREADS // TILE_SIDE,
        ),
        grid=batch * ceil_div(rows, TILE_SIDE) * ceil_div(columns, TILE_SIDE),
        block=(TILE_SIDE, TILE_THREADS // TILE_SIDE),
        target=target,
        source=source,
        rows=rows,
        columns=columns,
    )


def _merge_axes(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Order the axes as the target lies in memory, and merge those that both tensors allow."""
    order = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
    target, source = target.transpose(*order)[None], source.transpose(*order)[None]
    for axis in reversed(range(target.ndim - 1)):
        if (merged_target := target.merged(axis)) and (merged_source := source.merged(axis)):
            target, source = merged_target, merged_source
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

"""Plans for the sliding window recurrence."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cuspear.kernels.copy import staged_input, staged_output
from cuspear.kernels.scan import STEPS, Patch, Sequences, in_parts, streaming
from cuspear.kernels.scan_box import Lanes, cover_with_boxes, suits_boxes
from cuspear.kernels.scan_bundles import in_bundles, suits_bundles
from cuspear.kernels.scan_step import is_step, plan_step
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

FORWARD = Patch(channels=8, columns=16, rows=8, resident=4)
TIME_MAJOR_FORWARD = Patch(channels=2, columns=1, rows=64, resident=12, time_major=True)
SHIFTED_FORWARD = replace(TIME_MAJOR_FORWARD, channels=4, resident=8, shifted=True)
BACKWARD = Patch(channels=4, columns=16, rows=12, resident=2, backward=True)
TIME_MAJOR_BACKWARD = Patch(channels=4, columns=4, rows=32, resident=3, time_major=True, backward=True)
SHIFTED_BACKWARD = replace(TIME_MAJOR_BACKWARD, shifted=True)


def plan_forward(
    plan: Plan,
    y: Tensor,
    *,
    a: Tensor,
    u: Tensor,
    sums: Tensor | None,
    position: Tensor | None,
    cu_seqlens: Tensor | None,
    layout: str,
    passes: int,
) -> None:
    if u.size == 0:
        return
    a, u, y = _as_bthd(layout, a, u, y)
    heads, dim = u.shape[2:]
    if is_step(u, sums, cu_seqlens):
        plan_step(plan, y, a=a[..., None], u=u, sums=sums, position=position, passes=passes)
        return
    sequences = Sequences.of(plan, u, cu_seqlens, position)
    with _laid_out_alike(plan, [u, a], [y]) as (u, a, y), streaming(plan, sums, position, sequences) as state:
        patch = FORWARD
        if _is_time_major(u):
            is_aligned = not (cu_seqlens or sums) and _has_aligned_blocks(u, a, y)
            patch = TIME_MAJOR_FORWARD if is_aligned else SHIFTED_FORWARD
        patch, types = patch.fitted(u, y), {"T": u.dtype, "Gate": a.dtype}
        # Rows of a batch that are as short as bundles need are as fast in boxes.
        if cu_seqlens and sums is None and suits_bundles(plan, patch, sequences, u):
            patch, sequences = in_bundles(plan, patch, sequences, u)
        elif suits_boxes(patch, sequences, u, y):
            lanes = Lanes.of((TIME_MAJOR_BACKWARD if patch.time_major else BACKWARD).fitted(u, y), u)
            options = lanes.options(patch, plan.target.arch)
            kernel = Kernel("swr/box_forward.cuh", "swr::box_forward", **types, **options)
            cover = cover_with_boxes({"a": a, "u": u, "y": y}, sequences, lanes, patch.time_major)
            plan.launch(kernel, **cover, state=state, passes=passes)
            return
        kernel = Kernel("swr/forward.cuh", "swr::forward", **types, **patch.options(dim))
        cover = patch.cover(sequences, heads, dim)
        plan.launch(kernel, a=a[..., None], u=u, y=y, state=state, **cover, passes=passes)


def plan_backward(
    plan: Plan,
    da: Tensor,
    du: Tensor,
    *,
    a: Tensor,
    u: Tensor,
    dy: Tensor,
    cu_seqlens: Tensor | None,
    layout: str,
    passes: int,
) -> None:
    if a.size == 0:
        return
    a, da, u, dy, du = _as_bthd(layout, a, da, u, dy, du)
    heads, dim = u.shape[2:]
    sequences = Sequences.of(plan, u, cu_seqlens, None)
    with _laid_out_alike(plan, [u, a, dy], [da, du]) as (u, a, dy, da, du):
        patch = BACKWARD
        if _is_time_major(u):
            is_aligned = not cu_seqlens and _has_aligned_blocks(u, a, dy, da, du)
            patch = TIME_MAJOR_BACKWARD if is_aligned else SHIFTED_BACKWARD
        patch = patch.fitted(u, dy, du)
        lanes = Lanes.of(patch, u) if suits_boxes(patch, sequences, u, dy, du) else None
        # Interleaved lanes sum da in another order, which must not depend on the batch.
        if cu_seqlens and not (lanes and lanes.interleaved) and suits_bundles(plan, patch, sequences, u):
            lanes, (patch, sequences) = None, in_bundles(plan, patch, sequences, u)
        with in_parts(plan, da, (lanes or patch).parts(dim)) as parts:
            types = {"T": u.dtype, "Gate": a.dtype, "GateGradient": parts.dtype}
            if lanes:
                options = lanes.options(patch, plan.target.arch)
                kernel = Kernel("swr/box_backward.cuh", "swr::box_backward", **types, **options)
                arrays = {"a": a, "u": u, "dy": dy, "da": parts, "du": du}
                plan.launch(
                    kernel, **cover_with_boxes(arrays, sequences, lanes, patch.time_major), passes=passes
                )
                return
            kernel = Kernel("swr/backward.cuh", "swr::backward", **types, **patch.options(dim))
            cover = patch.cover(sequences, heads, dim)
            plan.launch(kernel, a=a[..., None], u=u, dy=dy, da=parts, du=du, **cover, passes=passes)


def _as_bthd(layout: str, *tensors: Tensor) -> list[Tensor]:
    return [x if layout == "bthd" else x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) for x in tensors]


def _is_time_major(tensor: Tensor) -> bool:
    return tensor.strides[1] == 1


def _has_aligned_blocks(*tensors: Tensor) -> bool:
    return all(x.shape[1] % STEPS == 0 and x.is_vectorized(1) for x in tensors)


@contextlib.contextmanager
def _laid_out_alike(
    plan: Plan, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Iterator[list[Tensor]]:
    """Yield all the tensors. If the first is time-major, so are the others, through copies if need be."""
    if not _is_time_major(inputs[0]):
        yield [*inputs, *outputs]
        return

    def time_last(x: Tensor) -> Tensor:
        return x.transpose(0, *range(2, x.ndim), 1)

    def fits(x: Tensor) -> bool:
        return x.strides[-1] == 1

    with contextlib.ExitStack() as copies_back:
        staged = [staged_input(plan, time_last(x), fits) for x in inputs]
        staged += [copies_back.enter_context(staged_output(plan, time_last(x), fits)) for x in outputs]
        yield _as_bthd("bhdt", *staged)

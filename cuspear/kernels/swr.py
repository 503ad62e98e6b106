"""Plans for the sliding window recurrence."""

from cuspear.kernels.scan import Patch, Sequences, in_parts, streaming
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

# By whether time is the contiguous axis.
FORWARD = {
    False: Patch(channels=8, columns=16, rows=8, resident=4),
    True: Patch(channels=2, columns=1, rows=64, resident=16, time_major=True),
}
BACKWARD = {
    False: Patch(channels=4, columns=16, rows=12, resident=2, backward=True),
    True: Patch(channels=4, columns=4, rows=32, resident=3, time_major=True, backward=True),
}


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
    patch = plan.target.pinned.get("swr", FORWARD[_is_time_major(u)]).fitted(u, y)
    sequences = Sequences.of(plan, u, cu_seqlens, position)
    kernel = Kernel("swr/forward.cuh", "swr::forward", T=u.dtype, Gate=a.dtype, **patch.options(dim))
    with streaming(plan, sums, position, sequences) as state:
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
    patch = plan.target.pinned.get("swr", BACKWARD[_is_time_major(u)]).fitted(u, dy, du)
    cover = patch.cover(Sequences.of(plan, u, cu_seqlens, None), heads, dim)
    with in_parts(plan, da, patch.parts(dim)) as parts:
        types = {"T": u.dtype, "Gate": a.dtype, "GateGradient": parts.dtype}
        kernel = Kernel("swr/backward.cuh", "swr::backward", **types, **patch.options(dim))
        plan.launch(kernel, a=a[..., None], u=u, dy=dy, da=parts, du=du, **cover, passes=passes)


def _as_bthd(layout: str, *tensors: Tensor) -> list[Tensor]:
    return [x if layout == "bthd" else x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) for x in tensors]


def _is_time_major(u: Tensor) -> bool:
    return u.strides[1] == 1

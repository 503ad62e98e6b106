"""Plans for the residual stream of a language model."""

from cuspear.kernels.packing import packing_fields
from cuspear.kernels.rows import RowLayout
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

THREADS = 256


def plan_add_and_norm(
    plan: Plan, total: Tensor, y: Tensor, *, x: Tensor, update: Tensor, weight: Tensor, eps: float
) -> None:
    """The results must be row-major."""
    if y.size == 0:
        return
    layout = RowLayout.of(x.shape[-1], x.dtype)
    total, y, x, update = layout.arrange(plan, total, y, x, update)
    geometry, rows = layout.cover(x)
    plan.launch(
        Kernel("residual/add_and_norm.cuh", "residual::add_and_norm", T=x.dtype, **layout.options()),
        **geometry,
        x=x,
        update=update,
        weight=layout.readable(plan, weight),
        sum=total,
        y=y,
        rows=rows,
        eps=float(eps),
    )


def plan_last_tokens(plan: Plan, y: Tensor, *, x: Tensor, cu_seqlens: Tensor) -> None:
    sequences, _, columns = y.shape
    plan.launch(
        Kernel("residual/last_tokens.cuh", "residual::last_tokens", T=x.dtype),
        grid=sequences,
        block=THREADS,
        x=x[0],
        y=y[:, 0],
        packing=packing_fields(plan, cu_seqlens, *x.shape[:2]),
        columns=columns,
    )

"""The sums over rows that are cut into slices. See cuda_src/norm/moments.cuh."""

from cuspear.dtypes import F32
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.rows import RowLayout
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

JOIN_THREADS = 128


def plan_moments(
    plan: Plan,
    layout: RowLayout,
    x: Tensor,
    *,
    centered: bool,
    dy: Tensor | None = None,
    weight: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: str | None = None,
) -> Tensor:
    """A struct Moments for each row of the arranged `x`. It is absent if `layout` leaves the rows whole."""
    if layout.slices == 1:
        return Tensor.absent(2, F32)
    layout = layout.sliced()  # Whatever slices suit the kernel that follows.
    geometry, rows = layout.cover(x)
    of_slices, of_rows = (
        plan.empty((rows["count"], layout.slices, 4), F32),
        plan.empty((rows["count"], 4), F32),
    )
    kernel = Kernel(
        "norm/moments.cuh",
        "norm::measure_slices",
        T=x.dtype,
        Weight=(weight or x).dtype,
        Gate=(gate or x).dtype,
        kCentered=centered,
        kHasWeight=weight is not None and weight.size > 0,
        kHasDy=dy is not None,
        kGated=gate is not None,
        Activation=ACTIVATION_TYPES[gate_activation if gate else None],
        **layout.options(),
    )
    plan.launch(
        kernel,
        **geometry,
        x=x,
        dy=dy or Tensor.absent(4, x.dtype),
        gate=gate or Tensor.absent(4, x.dtype),
        weight=weight or Tensor.absent(1, x.dtype),
        moments=of_slices,
        rows=rows,
    )
    plan.launch(
        Kernel("norm/moments.cuh", "norm::join_slices", kThreads=JOIN_THREADS),
        grid=rows["count"],
        block=JOIN_THREADS,
        of_rows=of_rows,
        of_slices=of_slices,
        slices=layout.slices,
        slice_length=layout.held,
        columns=layout.columns,
    )
    return of_rows

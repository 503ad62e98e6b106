"""Plans for the ops on grids of tokens, [B, gh, gw, C]."""

import math

from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

THREADS = 128


def plan_neighbourhoods(plan: Plan, out: Tensor, *, x: Tensor, stride: int) -> None:
    batch, height, width, channels = x.shape
    run = math.gcd(channels, x.vector_width(), out.vector_width())
    plan.launch(
        Kernel("grid/neighbourhoods.cuh", "grid::neighbourhoods", T=x.dtype, kWidth=run),
        grid=ceil_div(math.prod(out.shape[:3]) * channels // run, THREADS),
        block=THREADS,
        out=out,
        source=x,
        batch=batch,
        out_height=out.shape[1],
        out_width=out.shape[2],
        height=height,
        width=width,
        channels=channels,
        stride=stride,
    )


def plan_add_positions(plan: Plan, out: Tensor, *, x: Tensor, table: Tensor) -> None:
    batch, height, width, channels = x.shape
    run = math.gcd(channels, *(tensor.vector_width() for tensor in (out, x, table)))
    plan.launch(
        Kernel("grid/add_positions.cuh", "grid::add_positions", T=x.dtype, kWidth=run),
        grid=ceil_div(height * width * channels // run, THREADS),
        block=THREADS,
        out=out,
        source=x,
        table=table,
        batch=batch,
        height=height,
        width=width,
        channels=channels,
        table_height=table.shape[0],
        table_width=table.shape[1],
    )

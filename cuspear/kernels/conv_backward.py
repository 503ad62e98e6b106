"""The plan for the gradients of the causal depthwise convolution."""

import math

from cuspear.dtypes import F32
from cuspear.kernels.conv import as_groups, channels_last
from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.packing import packing_fields
from cuspear.kernels.sum_rows import plan_row_sums
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

CHANNELS = 2  # Of one thread, for 16-bit data and up to 4 taps.
REACH = 72  # Tokens that a thread reads: its own, and the W - 1 after them.
IN_FLIGHT = 24  # Tokens that it loads at a time.
IN_FLIGHT_WITH_STATE = 18
COLUMNS, ROWS = 32, 4  # Of a block's threads: across the channels, and along the tokens.
RESIDENT = 4  # Blocks on an SM, which sets the register budget.


def plan_conv_backward(
    plan: Plan,
    dweight: Tensor,
    new_dx: Tensor | None,
    dbias: Tensor | None,
    dstate: Tensor | None,
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    dy: Tensor,
    dfinal: Tensor | None,
    dx: Tensor | None,
    activation: str | None,
) -> None:
    """dy is [B,T,C]. So is x, or [B,T,G,C/G]; its gradient goes to `dx` or, without that, to `new_dx`."""
    if dweight.size == 0:
        return
    dx = dx or new_dx
    assert dx is not None
    x, dx, dy = as_groups(channels_last(plan, x)), as_groups(dx), channels_last(plan, dy)
    (batch, tokens, count), width = dy.shape, weight.shape[1]
    most = 1 if x.dtype == F32 or width > 4 else CHANNELS
    channels = math.gcd(most, x.shape[-1], *(tensor.vector_width() for tensor in (x, dx, dy)))

    steps, packing = REACH - (width - 1), packing_fields(plan, cu_seqlens, batch, tokens)
    runs = max(ceil_div(tokens, steps), 1)  # A sequence with no tokens still passes its state's gradient on.
    slots = batch * runs if cu_seqlens is None else tokens // steps + packing["count"] + 1
    across, down = ceil_div(count // channels, COLUMNS), ceil_div(slots, ROWS)
    weight_sums = plan.empty((down, count, width), F32)
    bias_sums = plan.empty((down, count), F32) if bias else Tensor.absent(2, F32)
    no_state = Tensor.absent(3, F32)
    kernel = Kernel(
        "conv/backward.cuh",
        "conv::backward",
        T=x.dtype,
        Weight=weight.dtype,
        Bias=(bias or weight).dtype,
        State=(state or no_state).dtype,
        Activation=ACTIVATION_TYPES[activation],
        kWidth=width,
        kChannels=channels,
        kSteps=steps,
        kInFlight=IN_FLIGHT_WITH_STATE if state else IN_FLIGHT,
        kHasBias=bias is not None,
        kHasState=state is not None,
        kColumns=COLUMNS,
        kRows=ROWS,
        kResident=RESIDENT,
    )
    plan.launch(
        kernel,
        grid=across * down,
        block=(COLUMNS, ROWS),
        x=x,
        dx=dx,
        dy=dy,
        weight=weight,
        bias=bias or Tensor.absent(1, weight.dtype),
        state=state or no_state,
        dstate=dstate or no_state,
        dfinal=dfinal or no_state,
        weight_sums=weight_sums,
        bias_sums=bias_sums,
        packing=packing,
        runs=divisor(runs),
        across=divisor(across),
        group_width=divisor(x.shape[-1]),
        channels=count,
    )
    totals, parts = [dweight.reshape(dweight.size)], [weight_sums.reshape(down, dweight.size)]
    if dbias is not None:
        totals, parts = [*totals, dbias], [*parts, bias_sums]
    plan_row_sums(plan, totals, parts)

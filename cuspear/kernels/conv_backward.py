"""The plan for the gradients of the causal depthwise convolution."""

from cuspear.dtypes import F32
from cuspear.kernels.conv import TILE_TOKENS, WARP, as_groups, is_tiled, thread_channels
from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.packing import packing_fields
from cuspear.kernels.sum_rows import plan_row_sums
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.tensor import Tensor

CHANNELS = 2  # Of one thread, for 16-bit data.
THREADS = 128
FEW_RUNS = 8  # Sequences that average fewer waste more on their last runs than crossing costs.
RESIDENT = 4  # Blocks on an SM, which sets the register budget.
# Tokens that a thread reads: its own, and the W - 1 after them. Small inputs need more threads.
REACH, SMALL_REACH, SMALL_SIZE = 72, 24, 2**21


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
    (batch, tokens, count), width = dy.shape, weight.shape[1]
    tiled_x, tiled_dy = is_tiled(x), is_tiled(dy)
    tiles, past = tiled_x + tiled_dy, width - 1
    # A state's gradient takes the last registers of two channels with 8 or 9 taps.
    channels = thread_channels(1 if x.dtype == F32 or (state and width > 7) else CHANNELS, x, dx, dy)
    columns = WARP if tiles else _columns(count // channels)
    reach = TILE_TOKENS - past if tiles else SMALL_REACH if dy.size <= SMALL_SIZE else REACH
    rows, steps, length = THREADS // columns, reach - past, tokens
    shared_bytes = tiles * THREADS * ((TILE_TOKENS + 1) * x.dtype.itemsize + 4)

    packing = packing_fields(plan, cu_seqlens, batch, tokens)
    is_one_row = cu_seqlens is not None or all(map(_has_adjacent_rows, (x, dx, dy)))
    are_short = batch * tokens < FEW_RUNS * steps * packing["count"] and packing["count"] > 1
    crosses = are_short and is_one_row and state is None and columns == WARP
    if crosses and batch > 1:
        batch, tokens = 1, batch * tokens
        x, dx, dy = (t.reshape(1, tokens, *t.shape[2:]) for t in (x, dx, dy))
        packing = packing_fields(plan, None, batch, tokens)
    runs = max(ceil_div(tokens, steps), 1)  # A sequence with no tokens still passes its state's gradient on.
    slots = batch * runs if cu_seqlens is None or crosses else tokens // steps + packing["count"] + 1
    across, down = ceil_div(count // channels, columns), ceil_div(slots, rows)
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
        kInFlight=_in_flight(channels * width, tiles > 0, bool(state or bias)),
        kHasBias=bias is not None,
        kHasState=state is not None,
        kColumns=columns,
        kRows=rows,
        kResident=RESIDENT,
        kCrosses=crosses,
        kTiledX=tiled_x,
        kTiledDy=tiled_dy,
        kSharedBytes=shared_bytes,
    )
    plan.launch(
        kernel,
        grid=across * down,
        block=(columns, rows),
        shared_bytes=shared_bytes,
        x=as_groups(x),
        dx=as_groups(dx),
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
        length=divisor(max(length, 1)),
        channels=count,
    )
    totals, parts = [dweight.reshape(dweight.size)], [weight_sums.reshape(down, dweight.size)]
    if dbias is not None:
        totals, parts = [*totals, dbias], [*parts, bias_sums]
    plan_row_sums(plan, totals, parts)


def _columns(threads: int) -> int:
    """Of a block, for so many `threads` across the channels: a warp, unless over a quarter would idle."""
    columns = WARP
    while 3 * round_up(threads, columns) > 4 * threads:
        columns //= 2
    return columns


def _has_adjacent_rows(x: Tensor) -> bool:
    """Whether the tokens of the whole batch can be one axis."""
    return x.shape[1] == 1 or (x.shape[1] > 1 and x.strides[0] == x.shape[1] * x.strides[1])


def _in_flight(taps: int, is_tiled: bool, has_state_or_bias: bool) -> int:
    """The tokens that a thread loads at a time, in the registers that its `taps` weights leave."""
    if taps > 8:
        return 12 if taps <= 14 else 8
    return 18 if has_state_or_bias else 20 if is_tiled else 24

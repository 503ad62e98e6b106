"""The plan for the causal depthwise convolution: one launch, whatever the planes, packing and state."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cuspear.dtypes import F32
from cuspear.kernels.copy import staged_input
from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.packing import check_counts, packing_fields
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two
from cuspear.runtime.tensor import Tensor

MAX_CHANNELS = 2**30
MIN_TRANSPOSED = 32  # Tokens, and channels, from which a transposition pays.


@dataclass(frozen=True)
class Patch:
    """The shape of a thread block, for 16-bit data and up to 4 taps."""

    channels: int  # Of one thread.
    steps: int  # Tokens of one thread.
    columns: int  # Threads across the channels.
    threads: int
    resident: int  # Thread blocks on an SM, which sets the register budget.


PREFILL = Patch(channels=4, steps=16, columns=64, threads=128, resident=4)
DECODE = Patch(channels=2, steps=1, columns=128, threads=128, resident=1)


def plan_conv(
    plan: Plan,
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    *,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str | None,
) -> None:
    """Each y is [B,T,C]. So is its x, or [B,T,G,C/G] if its channels lie in G separate groups."""
    if not any(y.size for y in ys):
        return
    if weight.shape[0] > MAX_CHANNELS:
        raise ValueError(f"the convolution takes up to {MAX_CHANNELS} channels, got {weight.shape[0]}")
    xs = [as_groups(channels_last(plan, x)) for x in xs]
    (batch, tokens, _), dtype, width = ys[0].shape, ys[0].dtype, weight.shape[1]
    patch = DECODE if tokens == 1 else PREFILL
    most = max(patch.channels // (2 if dtype == F32 or width > 4 else 1), 1)
    channels = math.gcd(most, *(math.gcd(x.shape[-1], x.vector_width()) for x in (*xs, *ys)))

    counts = [y.shape[-1] for y in ys]
    columns = min(patch.columns, next_power_of_two(max(counts) // channels))
    rows, across = patch.threads // columns, ceil_div(max(counts) // channels, columns)
    packing, runs = packing_fields(plan, cu_seqlens, batch, tokens), ceil_div(tokens, patch.steps)
    check_counts("the convolution", batch * tokens, packing["count"])
    slots = batch * runs if cu_seqlens is None else tokens // patch.steps + packing["count"] + 1

    state = state if state and width > 1 else Tensor.absent(3, F32)
    kernel = Kernel(
        "conv/forward.cuh",
        "conv::forward",
        T=dtype,
        Weight=weight.dtype,
        Bias=(bias or weight).dtype,
        State=state.dtype,
        Activation=ACTIVATION_TYPES[activation],
        kWidth=width,
        kChannels=channels,
        kSteps=patch.steps,
        kPlanes=len(xs),
        kHasBias=bias is not None,
        kDenseWeight=_is_dense(weight),
        kDenseState=state.size == 0 or _is_dense(state),
        kThreads=patch.threads,
        kResident=patch.resident,
    )
    starts = itertools.accumulate(counts, initial=0)
    planes: dict[str, Any] = {
        f"planes[{index}]": {
            "x": x,
            "y": y,
            "group_width": divisor(max(x.shape[-1], 1)),
            "channels": y.shape[-1],
            "first_channel": start,
        }
        for index, (x, y, start) in enumerate(zip(xs, ys, starts, strict=False))
    }
    plan.launch(
        kernel,
        grid=(across * ceil_div(slots, rows), len(xs)),
        block=(columns, rows),
        **planes,
        weight=weight,
        bias=bias or Tensor.absent(1, weight.dtype),
        state=state,
        packing=packing,
        runs=divisor(runs),
        across=divisor(across),
    )


def as_groups(x: Tensor) -> Tensor:
    """[B,T,C] as one group."""
    return x if x.ndim == 4 else x[:, :, None]


def channels_last(plan: Plan, x: Tensor) -> Tensor:
    """`x`, or a row-major copy if it is a large view of [B,C,T], which the kernels would read one by one."""
    return staged_input(plan, x, lambda x: x.strides[1] != 1 or min(x.shape[1], x.shape[-1]) < MIN_TRANSPOSED)


def _is_dense(taps: Tensor) -> bool:
    """Whether the last two axes, channel and tap, are one run of memory that starts on a 16-byte boundary."""
    merged = taps.merged(taps.ndim - 2)
    return merged is not None and merged.is_vectorized()

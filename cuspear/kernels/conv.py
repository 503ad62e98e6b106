"""The plan for the causal depthwise convolution: one launch, whatever the planes, packing and state."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cuspear.dtypes import F32
from cuspear.kernels.copy import staged_input, staged_output
from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.packing import check_counts, packing_fields
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two
from cuspear.runtime.tensor import Tensor

MAX_CHANNELS = 2**30
MIN_TILED = 32  # Tokens, and channels, from which a view of [B,C,T] fills enough of a tile.
TILE_TOKENS = 63  # See TokenTile in cuda_src/conv/tokens.cuh.
WARP = 32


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
TILED = Patch(channels=1, steps=TILE_TOKENS, columns=WARP, threads=128, resident=6)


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
    tiled_x = all(map(is_tiled, xs))
    tiled_y = tiled_x and all(map(is_tiled, ys))
    with contextlib.ExitStack() as stack:
        # The planes of a launch share one layout.
        xs = [staged_input(plan, x, lambda x: tiled_x or not is_tiled(x)) for x in xs]
        ys = [stack.enter_context(staged_output(plan, y, lambda y: tiled_y or not is_tiled(y))) for y in ys]
        _plan_planes(plan, ys, xs, weight, bias, state, cu_seqlens, activation)


def _plan_planes(
    plan: Plan,
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str | None,
) -> None:
    (batch, tokens, _), dtype, width = ys[0].shape, ys[0].dtype, weight.shape[1]
    tiled_x, tiled_y = is_tiled(xs[0]), is_tiled(ys[0])
    patch = replace(TILED, steps=TILED.steps - (width - 1)) if tiled_x else DECODE if tokens == 1 else PREFILL
    most = max(patch.channels // (2 if dtype == F32 or width > 4 else 1), 1)
    channels = thread_channels(most, *xs, *ys)

    counts = [y.shape[-1] for y in ys]
    columns = patch.columns if tiled_x else min(patch.columns, next_power_of_two(max(counts) // channels))
    rows, across = patch.threads // columns, ceil_div(max(counts) // channels, columns)
    packing, runs = packing_fields(plan, cu_seqlens, batch, tokens), ceil_div(tokens, patch.steps)
    check_counts("the convolution", batch * tokens, packing["count"])
    crosses = cu_seqlens is not None and state is None and patch is PREFILL and columns >= WARP
    slots = batch * runs if cu_seqlens is None or crosses else tokens // patch.steps + packing["count"] + 1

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
        kCrosses=crosses,
        kTiledX=tiled_x,
        kTiledY=tiled_y,
    )
    starts = itertools.accumulate(counts, initial=0)
    planes: dict[str, Any] = {
        f"planes[{index}]": {
            "x": as_groups(x),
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


def is_tiled(x: Tensor) -> bool:
    """Whether it is a view of [B,C,T] that a warp moves through shared memory."""
    return x.ndim == 3 and x.strides[1] == 1 and min(x.shape[1:]) >= MIN_TILED


def thread_channels(most: int, *tensors: Tensor) -> int:
    """How many channels a thread can take at once in all of these."""
    return math.gcd(most, *(math.gcd(x.shape[-1], x.vector_width()) for x in tensors))


def _is_dense(taps: Tensor) -> bool:
    """Whether the last two axes, channel and tap, are one run of memory that starts on a 16-byte boundary."""
    merged = taps.merged(taps.ndim - 2)
    return merged is not None and merged.is_vectorized()

"""The plan for sequences of a few tokens without a state; see cuda_src/kda/short.cuh."""

import math

from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda.inputs import COLUMN_RUN, WARP, Fields, Inputs
from cuspear.kernels.packing import MAX_COUNT
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two
from cuspear.runtime.tensor import Tensor

THREADS = 128


def plan_short(plan: Plan, out: Tensor, inputs: Inputs, packing: Fields, longest: int) -> None:
    """Takes sequences of up to `longest` tokens, and the tokens past the last. Rows must be aligned."""
    key_dim, (heads, value_dim) = inputs.k.shape[-1], out.shape[2:]
    tokens = max(next_power_of_two(longest), 2)
    channels = COLUMN_RUN * ceil_div(key_dim, COLUMN_RUN * WARP)
    lanes = min(next_power_of_two(ceil_div(max(key_dim, value_dim), channels)), WARP)
    parts = ceil_div(value_dim, lanes * channels)
    jobs = (packing["count"] + (inputs.cu_seqlens is not None)) * heads * parts
    if jobs > MAX_COUNT:
        raise ValueError(f"kda takes up to {MAX_COUNT} heads in all sequences together, got {jobs}")
    kernel = Kernel(
        "kda/short.cuh",
        "kda::short_sequences",
        **inputs.options(),
        kPaddedKeys=lanes * channels,
        kTokens=tokens,
        kLanes=lanes,
        kChannels=channels,
        kColumnRun=math.gcd(value_dim, COLUMN_RUN),
        kThreads=THREADS,
    )
    plan.launch(
        kernel,
        grid=ceil_div(jobs * lanes, THREADS),
        block=THREADS,
        inputs=inputs.fields(),
        v=inputs.v,
        o=out,
        packing=packing,
        parts=divisor(parts),
        heads=divisor(heads),
        value_dim=value_dim,
        longest=longest,
    )

"""The host's side of cuda_src/kda/schedule.cuh and deal.cuh. Time is counted in chunks of a wide block."""

import math

from cuspear.dtypes import F32, I32
from cuspear.kernels.kda.inputs import CHUNK, STRIP, Fields, Inputs
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

DEAL_THREADS = 512
SHORT_ROW, LONG_ROW = 4, 8  # The ints of a Totals or a Cut, and of a Piece or a Segment.
STATE_CHUNKS = 2  # To load and store a state.
LAUNCH_CHUNKS = 16  # The three further launches of a scan in segments.
NARROW_CHUNK, CORRECTION, JOIN = 0.59, 0.3, 1.3  # See the struct Costs.

NO_SCHEDULE = {
    **dict.fromkeys(("totals", "pieces", "cuts", "segments"), Tensor.absent(2, I32)),
    "handed_over": Tensor.absent(3, F32),
    "ready": Tensor.absent(2, I32),
}


def time_in_segments(inputs: Inputs, sequences: int, longest: int, scanners: int, blocks: int) -> float:
    """An estimate, for when every sequence is cut. `longest` is in chunks."""
    batch, tokens, heads, value_dim = inputs.v.shape
    values, transitions = (
        heads * ceil_div(dim, STRIP * scanners) / blocks for dim in (value_dim, inputs.k.shape[-1])
    )
    chunks = batch * ceil_div(tokens, CHUNK)
    # A segment's chunks are a block's share of all work, in which the first segments have no transitions.
    segment = max(chunks * (values + transitions) / (1 + sequences * transitions), math.sqrt(JOIN * longest))
    corrected = max(chunks - sequences * segment, 0) * heads / blocks
    return segment + CORRECTION * corrected + JOIN * longest / segment + LAUNCH_CHUNKS


def most_segments(inputs: Inputs, scanners: int, blocks: int) -> int:
    """Of a head. Each but a sequence's last is at least a block's share of the uncut work."""
    heads, value_dim = inputs.v.shape[2:]
    return 2 * ((blocks - 1) // (heads * ceil_div(value_dim, STRIP * scanners)))


def plan_schedule(
    plan: Plan,
    inputs: Inputs,
    packing: Fields,
    *,
    keys: int,
    skipped: int,
    blocks: int,
    directions: int,
    scanners: int,
    narrow_scanners: int,
    segments: int,
) -> Fields:
    """Launch the kernel that deals, and return the struct Schedule."""
    heads, value_dim = inputs.v.shape[2:]
    value_strips, key_strips = ceil_div(value_dim, STRIP), ceil_div(inputs.k.shape[-1], STRIP)
    pieces = packing["count"] * directions * ceil_div(value_strips, narrow_scanners)
    pieces += segments * (ceil_div(value_strips, scanners) + ceil_div(key_strips, scanners))
    schedule = {
        "totals": plan.empty((1, SHORT_ROW), I32),
        "pieces": plan.empty((pieces, LONG_ROW), I32),
        "cuts": plan.empty((blocks + 1, SHORT_ROW), I32),
        "segments": plan.empty((segments, LONG_ROW), I32) if segments else NO_SCHEDULE["segments"],
        "handed_over": plan.empty((blocks, scanners, STRIP * keys), F32),
        "ready": plan.empty((blocks, scanners), I32),
    }
    costs = {"narrow_chunk": NARROW_CHUNK, "correction": CORRECTION, "join": JOIN}
    plan.launch(
        Kernel("kda/deal.cuh", "kda::deal", kThreads=DEAL_THREADS),
        grid=1,
        block=DEAL_THREADS,
        schedule=schedule,
        packing=packing,
        skipped=skipped,
        blocks=blocks,
        heads=heads,
        directions=directions,
        scanners=scanners,
        narrow_scanners=narrow_scanners,
        value_strips=value_strips,
        key_strips=key_strips,
        start_chunks=STATE_CHUNKS if inputs.state else 0,
        costs={name: round(100 * cost) for name, cost in costs.items()},
    )
    return schedule

"""Attention's backward pass for short sequences: short_sequences.cuh and count_tiles.cuh."""

from typing import Any

from cuspear.dtypes import I32
from cuspear.kernels.attention.backward_jobs import most_counted_tiles
from cuspear.kernels.attention.backward_tiling import SHORT_KEYS, STRIP_ROWS
from cuspear.kernels.attention.flash import Attention
from cuspear.kernels.attention.flash_tiling import padded_dim
from cuspear.kernels.divisor import divisor
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two, round_up
from cuspear.runtime.tensor import Tensor

WARPS = SHORT_KEYS // STRIP_ROWS
FEW_STEPS = 4  # They take about as long as the launches that splitting them would need.


def _typical(call: Attention) -> tuple[int, int, int]:
    """The number of sequences, and the mean queries and keys of one."""
    sequences, _, queries, _ = call.q.shape
    if not call.cu_seqlens:
        return sequences, queries, call.k.shape[2]
    sequences = max(call.cu_seqlens.size - 1, 1)
    return sequences, ceil_div(queries, sequences), ceil_div(queries, sequences)


def short_sequences_suit(call: Attention, sm_count: int) -> bool:
    """Whether the keys fit a block, and blocks that each take all the queries of their keys fill the card."""
    sequences, queries, keys = _typical(call)
    steps = ceil_div(queries * call.q.shape[1] // call.k.shape[1], SHORT_KEYS)
    return keys <= SHORT_KEYS and (steps <= FEW_STEPS or sequences * call.k.shape[1] >= 2 * sm_count)


def launch_short(
    plan: Plan, call: Attention, dout: Tensor, gradients: dict[str, Any], packing: dict[str, Any]
) -> None:
    sequences, _, keys = _typical(call)
    batch, heads, key_count, dim = call.k.shape
    # A block takes as many heads as it has teams, unless that leaves too few blocks. Any packed sequence may
    # be short enough for the smallest teams.
    teams = WARPS if call.cu_seqlens else WARPS // next_power_of_two(ceil_div(keys, STRIP_ROWS))
    while teams > 1 and (teams >= 2 * batch * heads or sequences * heads < 4 * teams * plan.target.sm_count):
        teams //= 2
    blocks = ceil_div(batch * heads, teams)
    shared_bytes = SHORT_KEYS * (4 * round_up(dim, 64) + 2 * SHORT_KEYS) * dout.dtype.itemsize
    plan.launch(
        Kernel(
            "attention/backward/short_sequences.cuh",
            "attention::backward::short_sequences",
            T=dout.dtype,
            kDim=padded_dim(dim),
            Score=call.score.cuda_type,
            kSharedBytes=shared_bytes,
        ),
        grid=blocks * (packing["count"] + 1 if call.cu_seqlens else 1),
        block=32 * WARPS,
        shared_bytes=shared_bytes,
        queries={"scored": call.q, "valued": dout},
        keys={"scored": call.k, "valued": call.v},
        dq=gradients["q"],
        dk=gradients["k"],
        dv=gradients["v"],
        packing=packing,
        window=call.mask.fields,
        score=call.score.fields,
        group=divisor(call.q.shape[1] // heads),
        heads=divisor(heads),
        blocks=divisor(blocks),
        series=batch * heads,
        series_per_block=teams,
        key_count=key_count,
        dim=dim,
        rate=call.rate,
    )


def count_long_tiles(plan: Plan, packing: dict[str, Any]) -> Tensor:
    """A Side's `first_tiles`, for the packed sequences that `launch_short` leaves."""
    first_tiles = plan.empty((packing["count"] + 2,), I32)
    plan.launch(
        Kernel("attention/backward/count_tiles.cuh", "attention::backward::count_tiles"),
        grid=1,
        block=1024,
        packing=packing,
        first_tiles=first_tiles,
        most_tiles=most_counted_tiles(packing),
    )
    return first_tiles

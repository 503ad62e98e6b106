"""How the scans over chunks, forward and backward, share out the card; see cuda_src/kda/scan_block.cuh."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cuspear.dtypes import BF16, F16, I32
from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda.inputs import CHUNK, STRIP, WARP, Fields, Inputs, slot_count
from cuspear.kernels.packing import check_counts
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.target import Target
from cuspear.runtime.tensor import Tensor

KEY_RUN = 8  # The channels that a lane loads at once.
ROWS_AHEAD = 4  # Chunks of v that a scanner has asked for.
MAX_BLOCK_CHUNKS = 32  # Of average sequences that share a block. More would let uneven lengths pile up.
BLOCK_START_CHUNKS = 3  # What it costs a block to fill its ring.
FLAG_THREADS = 256
U8 = np.dtype(np.uint8)


def takes_chunks(inputs: Inputs) -> bool:
    """Whether the chunked kernels take these types and sizes. Both back ends run the same ones."""
    key_dim, value_dim = inputs.k.shape[-1], inputs.v.shape[-1]
    fits = key_dim % KEY_RUN == value_dim % STRIP == 0 and value_dim > 0
    return fits and inputs.v.dtype in (BF16, F16)


def padded_keys(inputs: Inputs) -> int:
    return max(round_up(inputs.k.shape[-1], WARP), 2 * WARP)


@dataclass(frozen=True)
class Roles:
    """The warps of a block, and the shared memory between them."""

    scanners: int
    stages: int
    prepared_ahead: bool = False
    warps: int = 12  # Which leaves each thread 168 registers.

    @property
    def producers(self) -> int:
        """One or two scanners have their schedulers to themselves."""
        free = self.warps // 4 * (4 - self.scanners) if self.scanners <= 2 else self.warps - self.scanners
        return min(free, self.stages)

    def shared_bytes(self, keys: int) -> int:
        rows = self.scanners * ROWS_AHEAD * CHUNK * STRIP * 2
        return self.stages * (_chunk_bytes(keys) + 16) + rows + 4 * keys

    def fitted(self, target: Target, keys: int, strips: int) -> "Roles":
        """These roles, cut down to the head's size and the card's shared memory."""
        roles = self if keys <= 128 else replace(self, scanners=min(self.scanners, 4), warps=8)
        roles = replace(roles, scanners=ceil_div(strips, ceil_div(strips, roles.scanners)))
        while roles.shared_bytes(keys) > target.shared_bytes:
            roles = replace(roles, stages=roles.stages - 1)
        return roles


WIDE = Roles(scanners=8, stages=8)
NARROW = Roles(scanners=4, stages=10)
NARROW_AHEAD = Roles(scanners=4, stages=10, prepared_ahead=True)
NARROWEST_AHEAD = Roles(scanners=2, stages=8, prepared_ahead=True)


def plan_scans(
    plan: Plan, kernel: Kernel, inputs: Inputs, packing: Fields, directions: int, **members: Any
) -> None:
    """Launch `kernel`, whose struct is a Scans and then `members`. The rows of `inputs` must be aligned."""
    keys, count, (_, _, heads, value_dim) = padded_keys(inputs), packing["count"], inputs.v.shape
    strips = value_dim // STRIP
    roles = _choose_roles(plan.target, directions * count * heads, strips)
    roles = roles.fitted(plan.target, keys, strips)
    parts = ceil_div(strips, roles.scanners)
    sequence_blocks = directions * heads * parts
    stride = _choose_stride(plan.target, count, sequence_blocks, ceil_div(inputs.average_tokens, CHUNK))
    ahead = _plan_ahead(plan, inputs, roles, count, stride * sequence_blocks)
    options = {
        **dict(kernel.options),
        **inputs.options(),
        "kPaddedKeys": keys,
        "kChunkBytes": _chunk_bytes(keys),
        "kDirections": directions,
        "kWarps": roles.warps,
        "kScanners": roles.scanners,
        "kProducers": roles.producers,
        "kStages": roles.stages,
        "kRowsAhead": ROWS_AHEAD,
        "kPreparedAhead": roles.prepared_ahead,
        "kSharedBytes": roles.shared_bytes(keys),
    }
    plan.launch(
        Kernel(kernel.header, kernel.name, **options),
        grid=ahead["blocks"] + stride * sequence_blocks,
        block=WARP * roles.warps,
        shared_bytes=roles.shared_bytes(keys),
        scans={
            "inputs": inputs.fields(),
            "ahead": ahead,
            "packing": packing,
            "heads": divisor(max(heads, 1)),
            "parts": divisor(parts),
            "strips": strips,
            "stride": stride,
        },
        **members,
    )


def _choose_roles(target: Target, scans: int, strips: int) -> Roles:
    """The narrowest blocks that fit the card at once; or half of it, which leaves SMs to prepare ahead."""
    for roles in NARROWEST_AHEAD, NARROW_AHEAD, NARROW:
        blocks = scans * ceil_div(strips, roles.scanners)
        if 0 < blocks * (2 if roles.prepared_ahead else 1) <= target.sm_count:
            return roles
    return WIDE if strips > NARROW.scanners else NARROW


def _choose_stride(target: Target, count: int, sequence_blocks: int, chunks: int) -> int:
    """Into how many groups to deal `count` sequences of `chunks` each. A group shares its blocks."""

    def cost(each: int) -> int:
        waves = ceil_div(ceil_div(count, each) * sequence_blocks, target.sm_count)
        return waves * (each * max(chunks, 1) + BLOCK_START_CHUNKS)

    each = min(range(1, max(MAX_BLOCK_CHUNKS // max(chunks, 1), 1) + 1), key=cost)
    return max(ceil_div(count, each), 1)


def _chunk_bytes(keys: int) -> int:
    """The size of a PreparedChunk: Qp and Kp in 16 bits, and the rest in floats."""
    return 2 * CHUNK * keys * 2 + 4 * (CHUNK * keys + keys + 2 * CHUNK * CHUNK + 2 * CHUNK)


def _plan_ahead(plan: Plan, inputs: Inputs, roles: Roles, sequences: int, scan_blocks: int) -> Fields:
    """The struct Ahead, with its flags lowered."""
    slots, heads = slot_count(inputs, CHUNK), inputs.v.shape[2]
    chunks, ready, blocks = Tensor.absent(3, U8), Tensor.absent(2, I32), 0
    if roles.prepared_ahead:
        jobs = slots * heads
        check_counts("kda", jobs, sequences)
        chunks = plan.empty((slots, heads, _chunk_bytes(padded_keys(inputs))), U8)
        ready = plan.empty((slots, heads), I32)
        blocks = min(max(plan.target.sm_count - scan_blocks, 1), ceil_div(jobs, roles.warps))
        plan.launch(
            Kernel("kda/chunk_ahead.cuh", "kda::lower_flags"),
            grid=ceil_div(jobs, FLAG_THREADS),
            block=FLAG_THREADS,
            flags=ready.reshape(jobs),
            count=jobs,
        )
    return {
        "chunks": chunks,
        "ready": ready,
        "slots": slots,
        "blocks": blocks,
        "sequences": divisor(max(sequences, 1)),
        "heads": divisor(max(heads, 1)),
        "each": ceil_div(slots, max(sequences, 1)),
    }

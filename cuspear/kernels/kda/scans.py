"""How the scans over chunks, forward and backward, share out the card; see cuda_src/kda/scan_block.cuh."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cuspear.dtypes import I32
from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda.inputs import CHUNK, STRIP, WARP, Fields, Inputs, slot_count
from cuspear.kernels.kda.schedule import (
    DEAL_THREADS,
    LAUNCH_CHUNKS,
    NARROW_CHUNK,
    NO_SCHEDULE,
    most_segments,
    plan_schedule,
    time_in_segments,
)
from cuspear.kernels.packing import check_counts
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.target import Target
from cuspear.runtime.tensor import Tensor

ROWS_AHEAD = 4  # Chunks of v that a scanner has asked for.
MAX_BLOCK_CHUNKS = 32  # Of average sequences that share a block. More would let uneven lengths pile up.
BLOCK_START_CHUNKS = 3  # What it costs a block to fill its ring.
DEALT_CHUNK = 1.25  # The most that following a schedule stretches a chunk.
ROUTE_BYTES, STINT_BYTES = 288, 48
FLAG_THREADS = 256
U8 = np.dtype(np.uint8)


def padded_keys(inputs: Inputs) -> int:
    return max(round_up(inputs.k.shape[-1], WARP), 2 * WARP)


@dataclass(frozen=True)
class Roles:
    """The warps of a block, and the shared memory between them."""

    scanners: int
    stages: int
    chunk_time: float  # Relative to a wide block's.
    prepared_ahead: bool = False
    is_dealt: bool = False
    warps: int = 12  # Which leaves each thread 168 registers.

    @property
    def narrow_scanners(self) -> int:
        """What a schedule may choose instead. Under a third of the warps would wait for the producers."""
        return (
            ceil_div(self.scanners, 2) if self.is_dealt and 3 * self.scanners > self.warps else self.scanners
        )

    @property
    def producers(self) -> int:
        """One or two scanners have their schedulers to themselves."""
        if self.scanners <= 2 and not self.is_dealt:
            return min(self.warps // 4 * (4 - self.scanners), self.stages)
        return min(self.warps - self.narrow_scanners, self.stages)

    def shared_bytes(self, keys: int, itemsize: int) -> int:
        rows = self.scanners * ROWS_AHEAD * CHUNK * STRIP * itemsize
        biases, routes = self.producers * (4 * keys + 16), ROUTE_BYTES * (self.warps if self.is_dealt else 1)
        parked = 2 * STINT_BYTES * self.warps
        return self.stages * (_chunk_bytes(keys, itemsize) + 16) + rows + biases + routes + parked

    def fitted(self, target: Target, inputs: Inputs) -> "Roles":
        """These roles, cut down to the head's size and the card's shared memory."""
        keys, strips = padded_keys(inputs), _strips(inputs)
        is_light = keys * inputs.v.dtype.itemsize <= 256  # Else a scanner needs more registers.
        scanners, warps = (self.scanners, self.warps) if is_light else (min(self.scanners, 4), 8)
        roles = replace(self, scanners=ceil_div(strips, ceil_div(strips, scanners)), warps=warps)
        while roles.shared_bytes(keys, inputs.v.dtype.itemsize) > target.shared_bytes:
            roles = replace(roles, stages=roles.stages - 1)
        return roles


DEALT = Roles(scanners=8, stages=8, chunk_time=1, is_dealt=True)
WIDE = Roles(scanners=8, stages=8, chunk_time=1)
NARROW = Roles(scanners=4, stages=10, chunk_time=NARROW_CHUNK)
NARROW_AHEAD = Roles(scanners=4, stages=10, chunk_time=0.33, prepared_ahead=True)
NARROWEST_AHEAD = Roles(scanners=2, stages=8, chunk_time=0.3, prepared_ahead=True)


@dataclass(frozen=True)
class Layout:
    """A launch of scans, once those that it depends on are planned."""

    roles: Roles
    blocks: int
    shared_bytes: int
    segments: int  # The most that a head may have.
    options: Fields
    scans: Fields  # The struct Scans.

    @classmethod
    def of(
        cls, plan: Plan, inputs: Inputs, packing: Fields, directions: int, skipped: int, may_cut: bool
    ) -> "Layout":
        """Sequences of up to `skipped` tokens are left out. The rows of `inputs` must be aligned."""
        target, count, (heads, value_dim) = plan.target, packing["count"], inputs.v.shape[2:]
        keys, itemsize, scans = padded_keys(inputs), inputs.v.dtype.itemsize, directions * count * heads
        roles, segments = _choose_roles(target, inputs, count, scans, may_cut)
        parts = ceil_div(_strips(inputs), roles.scanners)
        sequence_blocks, chunks = directions * heads * parts, ceil_div(inputs.average_tokens, CHUNK)
        stride = (
            0 if roles.is_dealt else ceil_div(count, _grouping(target, count, sequence_blocks, chunks)[1])
        )
        blocks, schedule = stride * sequence_blocks, NO_SCHEDULE
        if roles.is_dealt:
            blocks = _dealt_blocks(target)
            schedule = plan_schedule(
                plan,
                inputs,
                packing,
                keys=keys,
                skipped=skipped,
                blocks=blocks,
                directions=directions,
                scanners=roles.scanners,
                narrow_scanners=roles.narrow_scanners,
                segments=segments,
            )
        ahead = _plan_ahead(plan, inputs, roles, count, blocks)
        shared_bytes = roles.shared_bytes(keys, itemsize)
        options = {
            **inputs.options(),
            "kPaddedKeys": keys,
            "kChunkBytes": _chunk_bytes(keys, itemsize),
            "kDirections": directions,
            "kWarps": roles.warps,
            "kScanners": roles.scanners,
            "kProducers": roles.producers,
            "kStages": roles.stages,
            "kRowsAhead": ROWS_AHEAD,
            "kPreparedAhead": roles.prepared_ahead,
            "kDealt": roles.is_dealt,
            "kSharedBytes": shared_bytes,
        }
        fields = {
            "inputs": inputs.fields(),
            "ahead": ahead,
            "schedule": schedule,
            "packing": packing,
            "heads": divisor(max(heads, 1)),
            "parts": divisor(parts),
            "stride": stride,
            "value_dim": value_dim,
            "skipped": skipped,
        }
        return cls(roles, ahead["blocks"] + blocks, shared_bytes, segments, options, fields)

    def launch(self, plan: Plan, kernel: Kernel, **members: Any) -> None:
        """Launch `kernel`, whose struct is a Scans and then `members`."""
        plan.launch(
            Kernel(kernel.header, kernel.name, **dict(kernel.options) | self.options),
            grid=self.blocks,
            block=WARP * self.roles.warps,
            shared_bytes=self.shared_bytes,
            scans=self.scans,
            **members,
        )


def plan_scans(
    plan: Plan,
    kernel: Kernel,
    inputs: Inputs,
    packing: Fields,
    directions: int,
    skipped: int = -1,
    **members: Any,
) -> None:
    """For a kernel that takes sequences whole."""
    Layout.of(plan, inputs, packing, directions, skipped, may_cut=False).launch(plan, kernel, **members)


def _strips(inputs: Inputs) -> int:
    return ceil_div(inputs.v.shape[-1], STRIP)


def _dealt_blocks(target: Target) -> int:
    return min(target.sm_count, DEAL_THREADS // 2 - 1)


def _choose_roles(target: Target, inputs: Inputs, count: int, scans: int, may_cut: bool) -> tuple[Roles, int]:
    """The roles, and how many segments a head may have.

    The narrowest blocks that fit the card at once are taken, or half of it, which leaves SMs to prepare
    ahead. The work is dealt if that would end it sooner, or if it is too much for that and may be uneven.
    """
    wide, tokens = WIDE.fitted(target, inputs), inputs.v.shape[1]
    if scans == 0:
        return wide, 0
    dealt, blocks = DEALT.fitted(target, inputs), _dealt_blocks(target)
    longest = ceil_div(tokens + inputs.average_tokens, 2 * CHUNK)  # Packed ones are seldom of one length.
    segments = most_segments(inputs, dealt.scanners, blocks) if may_cut else 0
    for roles in NARROWEST_AHEAD, NARROW_AHEAD, NARROW, WIDE:
        roles = roles.fitted(target, inputs)
        needed = scans * ceil_div(_strips(inputs), roles.scanners)
        if needed * (2 if roles.prepared_ahead else 1) <= target.sm_count:
            if not segments:
                return roles, 0
            unit = 1 if dealt.scanners > NARROW.scanners else NARROW_CHUNK
            in_segments = unit * time_in_segments(inputs, count, longest, dealt.scanners, blocks)
            return (dealt, segments) if in_segments < longest * roles.chunk_time else (roles, 0)
    if inputs.cu_seqlens is not None and tokens > MAX_BLOCK_CHUNKS * CHUNK:
        return dealt, segments
    # Even sequences lose only what their last wave leaves idle.
    chunks, needed = ceil_div(inputs.average_tokens, CHUNK), scans * ceil_div(_strips(inputs), wide.scanners)
    in_waves = _grouping(target, count, needed // count, chunks)[0]
    return dealt if DEALT_CHUNK * (needed * chunks / blocks + LAUNCH_CHUNKS) < in_waves else wide, 0


def _grouping(target: Target, count: int, sequence_blocks: int, chunks: int) -> tuple[int, int]:
    """The least time for `count` sequences of `chunks` each, and how many then share their blocks."""

    def time(each: int) -> int:
        waves = ceil_div(ceil_div(count, each) * sequence_blocks, target.sm_count)
        return waves * (each * max(chunks, 1) + BLOCK_START_CHUNKS)

    return min((time(each), each) for each in range(1, max(MAX_BLOCK_CHUNKS // max(chunks, 1), 1) + 1))


def _chunk_bytes(keys: int, itemsize: int) -> int:
    """The size of a PreparedChunk: Qp and Kp in the type of the data, and the rest in floats."""
    return 2 * CHUNK * keys * itemsize + 4 * (CHUNK * keys + keys + 2 * CHUNK * CHUNK + 2 * CHUNK)


def _plan_ahead(plan: Plan, inputs: Inputs, roles: Roles, sequences: int, scan_blocks: int) -> Fields:
    """The struct Ahead, with its flags lowered."""
    slots, heads = slot_count(inputs, CHUNK), inputs.v.shape[2]
    chunks, ready, blocks = Tensor.absent(3, U8), Tensor.absent(2, I32), 0
    if roles.prepared_ahead:
        jobs = slots * heads
        check_counts("kda", jobs, sequences)
        chunks = plan.empty((slots, heads, _chunk_bytes(padded_keys(inputs), inputs.v.dtype.itemsize)), U8)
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

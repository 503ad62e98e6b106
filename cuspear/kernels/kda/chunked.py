"""The plan for the delta rule in chunks, on tensor cores. cuda_src/kda/chunk.cuh has the maths."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cuspear.dtypes import BF16, F16, F32, I32
from cuspear.kernels.copy import staged_input, staged_output
from cuspear.kernels.kda.inputs import Inputs
from cuspear.kernels.packing import check_counts, packing_fields
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.target import Target
from cuspear.runtime.tensor import Tensor

CHUNK = 16  # Tokens.
STRIP = 16  # The value columns of one scanner.
HEAD_DIMS = (64, 128)
WARP = 32
WARPS = 12  # Of a block, which leaves each thread 168 registers.
VALUES_AHEAD = 4  # Chunks of v that a scanner has asked for.
FLAG_THREADS = 256
U8 = np.dtype(np.uint8)


@dataclass(frozen=True)
class Roles:
    """The warps of a block of the scan; see cuda_src/kda/chunk_scan.cuh."""

    scanners: int
    producers: int
    stages: int
    prepared_ahead: bool = False

    def shared_bytes(self, key_dim: int) -> int:
        values = self.scanners * VALUES_AHEAD * CHUNK * STRIP * 2
        return self.stages * (_chunk_bytes(key_dim) + 16) + values + 4 * key_dim

    def fitted(self, target: Target, key_dim: int, value_dim: int) -> "Roles":
        """These roles, cut down to the head's strips and the card's shared memory."""
        scanners = min(self.scanners, value_dim // STRIP)
        for stages in range(self.stages, 1, -1):
            roles = Roles(scanners, min(self.producers, stages - 1), stages, self.prepared_ahead)
            if roles.shared_bytes(key_dim) <= target.shared_bytes:
                break
        return roles


WHOLE_HEAD = Roles(scanners=8, producers=4, stages=8)
HALF_HEAD = Roles(scanners=4, producers=8, stages=10)
HALF_HEAD_AHEAD = Roles(scanners=4, producers=8, stages=10, prepared_ahead=True)
QUARTER_HEAD_AHEAD = Roles(scanners=2, producers=6, stages=8, prepared_ahead=True)


def can_run(inputs: Inputs, target: Target) -> bool:
    """Whether the chunked kernels take these types and sizes. Both back ends run the same ones."""
    q, k, v = inputs.q, inputs.k, inputs.v
    return q.dtype == k.dtype == v.dtype in (BF16, F16) and {k.shape[-1], v.shape[-1]} <= set(HEAD_DIMS)


def plan_chunked(plan: Plan, out: Tensor, inputs: Inputs) -> None:
    if out.size == 0:
        return
    key_dim, (batch, tokens, heads, value_dim) = inputs.k.shape[-1], inputs.v.shape
    packing = packing_fields(plan, inputs.cu_seqlens, batch, tokens)
    count = packing["count"]
    check_counts("kda", batch * tokens, count)
    roles = plan.target.pinned.get("kda_chunked") or _choose_roles(plan.target, count * heads)
    roles = roles.fitted(plan.target, key_dim, value_dim)

    kernel = Kernel(
        "kda/chunk_scan.cuh",
        "kda::chunk_scan",
        T=inputs.v.dtype,
        kKeyDim=key_dim,
        **inputs.gate_options(),
        kChunkBytes=_chunk_bytes(key_dim),
        kValuesAhead=VALUES_AHEAD,
        kWarps=WARPS,
        kPreparedAhead=roles.prepared_ahead,
        kScanners=roles.scanners,
        kProducers=roles.producers,
        kStages=roles.stages,
        kSharedBytes=roles.shared_bytes(key_dim),
    )
    parts = value_dim // (STRIP * roles.scanners)
    spans = count + (inputs.cu_seqlens is not None)  # Tokens past the last packed sequence are one more.
    ahead: dict[str, Any] = {
        "chunks": Tensor.absent(3, U8),
        "ready": Tensor.absent(2, I32),
        "slots": 0,
        "blocks": 0,
    }
    if roles.prepared_ahead:
        ahead = _plan_ahead(plan, inputs, count, count * heads * parts)
    v = staged_input(plan, inputs.v, Tensor.is_vectorized)
    with staged_output(plan, out, Tensor.is_vectorized) as written:
        plan.launch(
            kernel,
            grid=ahead["blocks"] + spans * heads * parts,
            block=WARP * WARPS,
            shared_bytes=roles.shared_bytes(key_dim),
            inputs=_chunk_inputs(plan, inputs),
            ahead=ahead,
            v=v,
            out=written,
            state=Tensor.absent(4, F32) if inputs.state is None else inputs.state,
            packing=packing,
            heads=heads,
            parts=parts,
        )


def _choose_roles(target: Target, scans: int) -> Roles:
    """`scans` is the number of states: sequences times heads."""
    if 2 * scans > target.sm_count:
        return WHOLE_HEAD
    if 4 * scans > target.sm_count:
        return HALF_HEAD
    # Half of the card is left for preparing chunks.
    return HALF_HEAD_AHEAD if 8 * scans > target.sm_count else QUARTER_HEAD_AHEAD


def _chunk_bytes(key_dim: int) -> int:
    """The size of a PreparedChunk: Qp and Kp in 16 bits, and the rest in floats."""
    return 2 * CHUNK * key_dim * 2 + 4 * (CHUNK * key_dim + key_dim + 2 * CHUNK * CHUNK + 2 * CHUNK)


def _chunk_inputs(plan: Plan, inputs: Inputs) -> dict[str, Any]:
    """The struct ChunkInputs."""
    g = inputs.g
    return {
        "q": staged_input(plan, inputs.q, Tensor.is_vectorized),
        "k": staged_input(plan, inputs.k, Tensor.is_vectorized),
        "g": staged_input(plan, g, Tensor.is_vectorized) if inputs.has_channel_gates else g[..., None],
        "beta": inputs.beta,
        "activations": inputs.activations(),
        "group": inputs.v.shape[2] // inputs.k.shape[2],
    }


def _plan_ahead(plan: Plan, inputs: Inputs, sequences: int, scan_blocks: int) -> dict[str, Any]:
    """The struct Ahead, with its flags lowered."""
    batch, tokens, heads, _ = inputs.v.shape
    slots = batch * ceil_div(tokens, CHUNK) if inputs.cu_seqlens is None else tokens // CHUNK + sequences
    jobs = slots * heads
    check_counts("kda", jobs, sequences)
    ready = plan.empty((slots, heads), I32)
    plan.launch(
        Kernel("kda/chunk_ahead.cuh", "kda::lower_flags"),
        grid=ceil_div(jobs, FLAG_THREADS),
        block=FLAG_THREADS,
        flags=ready.reshape(jobs),
        count=jobs,
    )
    return {
        "chunks": plan.empty((slots, heads, _chunk_bytes(inputs.k.shape[-1])), U8),
        "ready": ready,
        "slots": slots,
        "blocks": min(max(plan.target.sm_count - scan_blocks, 1), ceil_div(jobs, WARPS)),
    }

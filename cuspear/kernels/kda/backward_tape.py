"""The scans that record what the delta rule's gradients need; see cuda_src/kda_backward/tape.cuh."""

from dataclasses import replace
from typing import Any, NamedTuple

from cuspear.dtypes import F32, DType
from cuspear.kernels.kda.chunked import CHUNK, STRIP, WARP, Roles
from cuspear.kernels.kda.inputs import Inputs
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.target import Target
from cuspear.runtime.tensor import Tensor

PLAIN_SPAN_CHUNKS, PLAIN_WARPS = 4, 4
STRENGTH_THREADS = 256

WHOLE_HEAD = Roles(scanners=8, producers=4, stages=8)
HALF_HEAD = Roles(scanners=4, producers=8, stages=12)

Fields = dict[str, Any]


class Tape(NamedTuple):
    fields: Fields  # The struct Tape.
    options: Fields  # Of the kernels that write and read it.
    slots: int
    strips: int


def chunk_inputs(inputs: Inputs) -> Fields:
    """The struct ChunkInputs."""
    return {
        "q": inputs.q,
        "k": inputs.k,
        "g": inputs.g if inputs.has_channel_gates else inputs.g[..., None],
        "beta": inputs.beta,
        "activations": inputs.activations(),
        "group": inputs.v.shape[2] // inputs.k.shape[2],
    }


def plan_chunked_tape(plan: Plan, inputs: Inputs, dy: Tensor, states: Fields, packing: Fields) -> Tape:
    """The rows of dy and of the inputs must be aligned."""
    key_dim, (heads, value_dim) = inputs.k.shape[-1], dy.shape[2:]
    tape = _start_tape(plan, inputs, packing, span_chunks=key_dim // WARP, kept=dy.dtype)
    scans = 2 * packing["count"] * heads
    roles = plan.target.pinned.get("kda_scans") or _choose_roles(plan.target, scans)
    roles = roles.fitted(plan.target, key_dim, value_dim)
    parts = tape.strips // roles.scanners
    prepared = replace(inputs, beta=tape.fields["strengths"], beta_sigmoid=False, scale=1.0)
    kernel = Kernel(
        "kda_backward/chunk_scans.cuh",
        "kda::chunk_scans",
        **tape.options,
        **prepared.gate_options(),
        kScanners=roles.scanners,
        kProducers=roles.producers,
        kStages=roles.stages,
        kSharedBytes=roles.shared_bytes(key_dim),
    )
    plan.launch(
        kernel,
        grid=scans * parts,
        block=WARP * (roles.scanners + roles.producers),
        shared_bytes=roles.shared_bytes(key_dim),
        inputs=chunk_inputs(prepared),
        v=inputs.v,
        dy=dy,
        states=states,
        tape=tape.fields,
        packing=packing,
        scale=inputs.scale,
        heads=heads,
        parts=parts,
    )
    return tape


def _choose_roles(target: Target, scans: int) -> Roles:
    return WHOLE_HEAD if 2 * scans > target.sm_count else HALF_HEAD


def plan_plain_tape(plan: Plan, inputs: Inputs, dy: Tensor, states: Fields, packing: Fields) -> Tape:
    heads, value_dim = dy.shape[2:]
    tape = _start_tape(plan, inputs, packing, span_chunks=PLAIN_SPAN_CHUNKS, kept=F32)
    plan.launch(
        Kernel("kda_backward/plain_scans.cuh", "kda::plain_scans", **tape.options, **inputs.gate_options()),
        grid=2 * packing["count"] * heads * tape.strips,
        block=WARP * PLAIN_WARPS,
        inputs=chunk_inputs(inputs),
        v=inputs.v,
        dy=dy,
        states=states,
        tape=tape.fields,
        packing=packing,
        heads=heads,
        strips=tape.strips,
        value_dim=value_dim,
    )
    return tape


def _start_tape(plan: Plan, inputs: Inputs, packing: Fields, span_chunks: int, kept: DType) -> Tape:
    """Allocate a tape, and fill in its strengths."""
    key_dim, (batch, tokens, heads, value_dim) = inputs.k.shape[-1], inputs.v.shape
    span, strips = span_chunks * CHUNK, max(ceil_div(value_dim, STRIP), 1)
    is_packed = inputs.cu_seqlens is not None
    # Tokens past the last packed sequence have slots too.
    slots = tokens // span + packing["count"] + 1 if is_packed else batch * ceil_div(tokens, span)
    fields = {
        **{
            name: plan.empty((batch, heads, strips, tokens, STRIP), F32)[..., 0]
            for name in ("updates", "recalls")
        },
        **{
            name: plan.empty((slots, heads, strips, key_dim * STRIP), kept)[..., 0]
            for name in ("entries", "exits")
        },
        **{
            name: plan.empty((batch, heads, tokens), F32).swapaxes()
            for name in ("strengths", "key_factors", "query_factors")
        },
    }
    plan.launch(
        Kernel("kda_backward/strengths.cuh", "kda::strengths", Beta=inputs.beta.dtype),
        grid=ceil_div(inputs.beta.size, STRENGTH_THREADS),
        block=STRENGTH_THREADS,
        beta=inputs.beta,
        strengths=fields["strengths"],
        batch=batch,
        tokens=tokens,
        heads=heads,
        beta_sigmoid=int(inputs.beta_sigmoid),
    )
    options = {"T": inputs.v.dtype, "kKeyDim": key_dim, "kSpanChunks": span_chunks, "Kept": kept}
    return Tape(fields, options, slots, strips)

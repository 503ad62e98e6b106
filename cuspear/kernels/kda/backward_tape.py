"""The scans that record what the delta rule's gradients need; see cuda_src/kda_backward/tape.cuh."""

from dataclasses import replace
from typing import NamedTuple

from cuspear.dtypes import F32, DType
from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda.inputs import CHUNK, STRIP, WARP, Fields, Inputs, slot_count
from cuspear.kernels.kda.recurrent import STAGED_TOKENS, walking_tile
from cuspear.kernels.kda.scans import padded_keys, plan_scans
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.tensor import Tensor

LONG_SPAN, SHORT_SPAN = 4, 2  # In chunks.
PLAIN_SPAN = 3  # A thread holds the weights of a span's other chunks in registers.
STRENGTH_THREADS = 256


class Tape(NamedTuple):
    fields: Fields  # The struct Tape.
    slots: int
    span_chunks: int
    padded_keys: int

    @property
    def options(self) -> Fields:
        """Of the kernels that write and read it."""
        kept = self.fields["entries"].dtype
        return {"kSpanChunks": self.span_chunks, "kPaddedKeys": self.padded_keys, "Kept": kept}


def plan_chunked_tape(plan: Plan, inputs: Inputs, dy: Tensor, states: Fields, packing: Fields) -> Tape:
    """The rows of dy and of the inputs must be aligned."""
    keys = padded_keys(inputs)
    # Fewer keys leave too few threads to stage a long span, and more leave too few registers to sum one.
    is_long = keys == 128 and inputs.average_tokens > SHORT_SPAN * CHUNK
    tape = _start_tape(plan, inputs, LONG_SPAN if is_long else SHORT_SPAN, keys, kept=dy.dtype)
    plan_scans(
        plan,
        Kernel("kda_backward/chunk_scans.cuh", "kda::chunk_scans", **tape.options),
        _with_strengths(inputs, tape),
        packing,
        directions=2,
        recording={"v": inputs.v, "dy": dy, **states, "tape": tape.fields, "scale": inputs.scale},
    )
    return tape


def plan_plain_tape(plan: Plan, inputs: Inputs, dy: Tensor, states: Fields, packing: Fields) -> Tape:
    heads, value_dim = dy.shape[2:]
    tape = _start_tape(plan, inputs, PLAIN_SPAN, round_up(inputs.k.shape[-1], WARP), kept=F32)
    tile = walking_tile(inputs.k.shape[-1])
    scanned, parts = _with_strengths(inputs, tape), max(ceil_div(value_dim, tile.columns), 1)
    # Without columns the scans still record the norms. They load a value that they ignore, so one must exist.
    v, dy = (inputs.v, dy) if value_dim else (inputs.q[:, :, :1, :1],) * 2
    options = {**tape.options, **scanned.options(), **tile.options(), "kTokens": STAGED_TOKENS}
    plan.launch(
        Kernel("kda_backward/plain_scans.cuh", "kda::plain_scans", **options),
        grid=2 * packing["count"] * heads * parts,
        block=tile.threads,
        inputs=scanned.fields(),
        recording={"v": v, "dy": dy, **states, "tape": tape.fields, "scale": inputs.scale},
        packing=packing,
        parts=divisor(parts),
        heads=divisor(max(heads, 1)),
        value_dim=value_dim,
    )
    return tape


def _with_strengths(inputs: Inputs, tape: Tape) -> Inputs:
    return replace(inputs, beta=tape.fields["strengths"], beta_sigmoid=False, scale=1.0)


def _start_tape(plan: Plan, inputs: Inputs, span_chunks: int, keys: int, kept: DType) -> Tape:
    """Allocate a tape, and fill in its strengths."""
    batch, tokens, heads, value_dim = inputs.v.shape
    slots, strips = slot_count(inputs, span_chunks * CHUNK), max(ceil_div(value_dim, STRIP), 1)
    fields = {}
    for name in "updates", "recalls":
        fields[name] = plan.empty((batch, heads, strips, tokens, STRIP), F32)[..., 0]
    for name in "entries", "exits":
        fields[name] = plan.empty((slots, heads, strips, keys * STRIP), kept)[..., 0]
    for name in "strengths", "key_factors", "query_factors":
        fields[name] = plan.empty((batch, heads, tokens), F32).swapaxes()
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
    return Tape(fields, slots, span_chunks, keys)

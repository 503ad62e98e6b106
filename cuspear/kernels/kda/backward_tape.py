"""The scans that record what the delta rule's gradients need; see cuda_src/kda_backward/tape.cuh."""

from dataclasses import replace
from typing import NamedTuple

from cuspear.dtypes import F32
from cuspear.kernels.kda.inputs import CHUNK, STRIP, Fields, Inputs, slot_count
from cuspear.kernels.kda.scans import padded_keys, plan_scans
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

STRENGTH_THREADS = 256


class Tape(NamedTuple):
    fields: Fields  # The struct Tape.
    slots: int


def plan_tape(
    plan: Plan, inputs: Inputs, dy: Tensor, states: Fields, packing: Fields, span_chunks: int, skipped: int
) -> Tape:
    """Record the sequences of more than `skipped` tokens. Rows must be aligned, those of dy too."""
    batch, tokens, heads, value_dim = inputs.v.shape
    slots, numbering = _number_spans(inputs, span_chunks * CHUNK, skipped)
    strips, fields = ceil_div(value_dim, STRIP), {}
    for name in "updates", "recalls":
        fields[name] = plan.empty((batch, heads, strips, tokens, STRIP), F32)[..., 0]
    records = _count_records(inputs, span_chunks * CHUNK, slots, states["entry"].size > 0)
    for name in "entries", "exits":
        shape = records, heads, strips, padded_keys(inputs) * STRIP
        fields[name] = plan.empty(shape, dy.dtype)[..., 0] if records else Tensor.absent(3, dy.dtype)
    for name in "strengths", "key_factors", "query_factors":
        fields[name] = plan.empty((batch, heads, tokens), F32).swapaxes()
    ends = {
        "has_first_entries": int(states["entry"].size > 0),
        "has_last_exits": int(states["dfinal"].size > 0),
    }
    tape = Tape({**fields, **numbering, "skipped": skipped, **ends}, slots)
    if value_dim == 0:
        return tape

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
    plan_scans(
        plan,
        Kernel("kda_backward/chunk_scans.cuh", "kda::chunk_scans", kSpanChunks=span_chunks),
        replace(inputs, beta=fields["strengths"], beta_sigmoid=False, scale=1.0),
        packing,
        directions=2,
        skipped=skipped,
        recording={"v": inputs.v, "dy": dy, "states": states, "tape": tape.fields, "scale": inputs.scale},
    )
    return tape


def _count_records(inputs: Inputs, span_tokens: int, slots: int, has_state: bool) -> int:
    """See Tape::first_record."""
    batch, tokens = inputs.v.shape[:2]
    if tokens <= span_tokens:
        return 0
    if has_state:
        return slots
    return slots - batch + 1 if inputs.cu_seqlens is None else ceil_div(tokens, span_tokens)


def _number_spans(inputs: Inputs, span_tokens: int, skipped: int) -> tuple[int, Fields]:
    """The number of slots, and how packed sequences find theirs.

    A slot for each multiple of the span's length that a sequence covers, and a spare one, are enough. So are
    those for each multiple of 16 if it is longer than that, and they are fewer when sequences are many.
    """
    slots, multiples = slot_count(inputs, span_tokens), inputs.v.shape[1] // CHUNK
    if inputs.cu_seqlens is not None and CHUNK <= skipped < span_tokens and multiples < slots:
        return multiples, {"slot_shift": CHUNK.bit_length() - 1, "spare_slots": 0}
    return slots, {"slot_shift": span_tokens.bit_length() - 1, "spare_slots": 1}

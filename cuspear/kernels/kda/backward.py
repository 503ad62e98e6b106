"""Plans for the gradients of the delta rule. cuda_src/kda_backward/tape.cuh has the maths."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from cuspear.dtypes import F32
from cuspear.kernels.copy import converted, staged_input
from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda import CHUNKED, FEW_TOKENS
from cuspear.kernels.kda.backward_tape import plan_tape
from cuspear.kernels.kda.inputs import CHUNK, COLUMN_RUN, STRIP, WARP, Fields, Inputs
from cuspear.kernels.kda.scans import padded_keys
from cuspear.kernels.sum_rows import plan_sum_rows
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two, round_up
from cuspear.runtime.tensor import Tensor

SUM_THREADS = 256
FEWEST_UNROLLED = 4  # Tokens.
# The threads on an SM of the kernel for short sequences, by the most tokens that it takes.
SHORT_THREADS, SHORT_THREADS_WITH_STATE = {4: 1024, 8: 384, 16: 384}, {4: 512, 8: 384}
SHORT_STATIC_BYTES = 16 * 1024  # Room for its struct ShortShared.


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    state: Tensor | None


def plan_kda_backward(plan: Plan, *results: Any, dy: Tensor, dstate: Tensor | None, **others: Any) -> None:
    grads = Gradients(*results)
    inputs = Inputs.of(**others)
    packing = inputs.packing(plan, "kda_vjp")
    run = COLUMN_RUN if dy.shape[-1] % COLUMN_RUN == 0 else 1
    given = {"entry": inputs.state, "dfinal": dstate and converted(plan, dstate, F32)}
    states = {
        name: staged_input(plan, x, lambda x: x.has_runs(run)) if x else Tensor.absent(4, F32)
        for name, x in given.items()
    } | {"dentry": grads.state or Tensor.absent(4, F32)}

    # A sequence that fits a chunk needs no tape. With a state, the longer of those end sooner on it.
    tokens, launches, longest = dy.shape[1], [], CHUNK if inputs.state is None else FEW_TOKENS
    short = _by_sequences(inputs, packing, longest, run)
    has_room = short.shared_bytes + SHORT_STATIC_BYTES <= plan.target.shared_bytes
    skipped = longest if has_room and plan.target.pinned.get("kda") != CHUNKED else -1
    if tokens > skipped:
        inputs, dy = inputs.aligned(plan), staged_input(plan, dy, Tensor.is_vectorized)
        launches.append(_by_spans(plan, inputs, dy, states, packing, skipped))
    if skipped > 0 and (tokens <= skipped or inputs.cu_seqlens is not None):
        launches.append(short)
    _plan_gradients(plan, grads, inputs, dy, states, packing, launches)


class _Blocks(NamedTuple):
    """A launch of one of the kernels that write gradients."""

    name: str
    options: Fields
    members: Fields  # Of its struct, after the GradientArgs.
    per_head: int
    threads: int
    shared_bytes: int = 0
    sum_parts: int = 1  # Partial sums of the gate's gradients that a block leaves for each channel.


def _by_spans(
    plan: Plan, inputs: Inputs, dy: Tensor, states: Fields, packing: Fields, skipped: int
) -> _Blocks:
    """Record a tape, for the kernel that reads it."""
    keys, itemsize = padded_keys(inputs), dy.dtype.itemsize
    slices = 1 if keys <= 128 else 2  # For each warp, so that a block's threads have 255 registers.
    chunks = _span_chunks(keys, itemsize, dy.shape[1])
    tape = plan_tape(plan, inputs, dy, states, packing, chunks, skipped)
    shared_bytes, at_once = _span_bytes(keys, chunks, itemsize), 2 // slices
    options = {
        "kSpanChunks": chunks,
        "kPaddedKeys": keys,
        "kSlices": slices,
        "kWholeStrips": dy.shape[-1] % STRIP == 0,
        "kFromEnds": inputs.state is not None and dy.shape[1] <= chunks * CHUNK,
        "kSharedBytes": shared_bytes,
    }
    return _Blocks(
        "span_gradients", options, {"tape": tape.fields}, tape.slots, at_once * keys, shared_bytes, at_once
    )


def _span_chunks(keys: int, itemsize: int, tokens: int) -> int:
    """As many as a block has the threads to stage and the registers to sum."""
    if itemsize == F32.itemsize:
        return 2 if keys <= 128 else 1
    return 4 if keys == 128 and tokens > 2 * CHUNK else 2


def _span_bytes(keys: int, chunks: int, itemsize: int) -> int:
    """The size of SpanGradients::Shared."""
    summing = chunks * 3 * CHUNK * STRIP + 2 * keys * (24 * max(chunks - 1, 1) + 12)
    regrouped = 3 * CHUNK * (keys + 8) * itemsize // F32.itemsize + keys
    finishing = chunks * (regrouped + 2 * CHUNK * CHUNK) + 3 * keys
    return F32.itemsize * (max(summing, finishing) + 5 * chunks * CHUNK)


def _by_sequences(inputs: Inputs, packing: Fields, longest: int, state_run: int) -> _Blocks:
    """For those that are not on the tape. Packed ones may have any length, and so may the unused tail."""
    is_packed, keys = inputs.cu_seqlens is not None, max(round_up(inputs.k.shape[-1], WARP), WARP)
    most = longest if is_packed else min(max(next_power_of_two(inputs.v.shape[1]), FEWEST_UNROLLED), longest)
    options: Fields = {
        "kPaddedKeys": keys,
        "kFewest": FEWEST_UNROLLED if is_packed else most,
        "kMost": most,
        "kHasState": inputs.state is not None,
    }
    threads, shared_bytes = SHORT_THREADS[most], 0
    if inputs.state is not None:
        threads, shared_bytes = SHORT_THREADS_WITH_STATE[most], _strips_bytes(keys, most)
        options |= {"kStateRun": state_run, "kSharedBytes": shared_bytes}
    options["kResident"] = threads // keys
    blocks = packing["count"] + is_packed
    return _Blocks("short_gradients", options, {"v": inputs.v}, blocks, keys, shared_bytes)


def _strips_bytes(keys: int, tokens: int) -> int:
    """The size of StripsShared."""
    return F32.itemsize * ((2 * keys + 3 * tokens) * (WARP + 4) + 4 * tokens * keys)


def _plan_gradients(
    plan: Plan,
    grads: Gradients,
    inputs: Inputs,
    dy: Tensor,
    states: Fields,
    packing: Fields,
    launches: list[_Blocks],
) -> None:
    key_dim, (heads, value_dim) = inputs.k.shape[-1], dy.shape[2:]
    ends = list(itertools.accumulate(blocks.sum_parts * blocks.per_head * heads for blocks in launches))
    gate_sums = plan.empty((2, ends[-1], key_dim), F32) if grads.A_log else Tensor.absent(3, F32)
    with _for_each_head(plan, grads.q, heads) as dq, _for_each_head(plan, grads.k, heads) as dk:
        for blocks, first_sum in zip(launches, [0, *ends], strict=False):
            options = {**blocks.options, **inputs.options(), "KeyGradient": dq.dtype}
            plan.launch(
                Kernel(f"kda_backward/{blocks.name}.cuh", f"kda::{blocks.name}", **options),
                grid=blocks.per_head * heads,
                block=blocks.threads,
                shared_bytes=blocks.shared_bytes,
                gradients={
                    "inputs": inputs.fields(),
                    "dy": dy,
                    "dq": dq,
                    "dk": dk,
                    "dv": grads.v,
                    "dg": grads.g if inputs.has_channel_gates else grads.g[..., None],
                    "dbeta": grads.beta,
                    "states": states,
                    "gate_sums": gate_sums[:, first_sum:],
                    "packing": packing,
                    "heads": divisor(max(heads, 1)),
                    "value_dim": value_dim,
                },
                **blocks.members,
            )
    if grads.A_log and heads:
        _plan_gate_sum(plan, grads.A_log, gate_sums[1])
    if grads.dt_bias and heads:
        _plan_gate_sum(plan, grads.dt_bias, gate_sums[0])


def _plan_gate_sum(plan: Plan, target: Tensor, partial: Tensor) -> None:
    """target [H,K] or [H] = `partial` [rows * H, K] summed over the rest."""
    heads, key_dim = target.shape[0], partial.shape[-1]
    rows = partial.size // (heads * key_dim)
    by_channel = target if target.ndim == 2 else plan.empty((heads, key_dim), F32)
    plan_sum_rows(plan, by_channel.reshape(heads * key_dim), partial.reshape(rows, heads * key_dim))
    if target.ndim == 1:
        plan_sum_rows(plan, target, by_channel.swapaxes())


@contextlib.contextmanager
def _for_each_head(plan: Plan, target: Tensor, heads: int) -> Iterator[Tensor]:
    """Yield where each of `heads` heads writes its gradient of q or k. Groups are summed afterwards."""
    batch, tokens, key_heads, key_dim = target.shape
    if key_heads == heads:
        yield target
        return
    source = plan.empty((batch, tokens, heads, key_dim), F32)
    yield source
    width = math.gcd(key_dim, source.vector_width(), target.vector_width())
    plan.launch(
        Kernel("kda_backward/sum_heads.cuh", "kda::sum_heads", T=target.dtype, kWidth=width),
        grid=ceil_div(target.size // width, SUM_THREADS),
        block=SUM_THREADS,
        source=source,
        target=target,
        batch=batch,
        tokens=tokens,
        key_heads=key_heads,
        key_dim=key_dim,
        group=heads // key_heads,
    )

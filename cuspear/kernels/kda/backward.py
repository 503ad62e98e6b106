"""Plans for the gradients of the delta rule. cuda_src/kda_backward/tape.cuh has the maths."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from cuspear.dtypes import F32
from cuspear.kernels.copy import converted, staged_input
from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda import CHUNKED
from cuspear.kernels.kda.backward_tape import Tape, plan_chunked_tape, plan_plain_tape
from cuspear.kernels.kda.inputs import CHUNK, STRIP, Fields, Inputs
from cuspear.kernels.kda.scans import takes_chunks
from cuspear.kernels.sum_rows import plan_sum_rows
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

SUM_THREADS = 256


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
    states = {
        "entry": inputs.state or Tensor.absent(4, F32),
        "dfinal": converted(plan, dstate, F32) if dstate else Tensor.absent(4, F32),
        "dentry": grads.state or Tensor.absent(4, F32),
    }

    if takes_chunks(inputs) and plan.target.pinned.get("kda", CHUNKED) == CHUNKED:
        inputs, dy = inputs.aligned(plan), staged_input(plan, dy, Tensor.is_vectorized)
        tape = plan_chunked_tape(plan, inputs, dy, states, packing)
        blocks = _by_spans(tape)
    else:
        tape = plan_plain_tape(plan, inputs, dy, states, packing)
        blocks = _by_chunks(tape)
    _plan_gradients(plan, grads, inputs, dy, tape, packing, blocks)


class _Blocks(NamedTuple):
    """One of the two kernels that turn a tape into gradients."""

    name: str
    options: Fields
    threads: int
    shared_bytes: int
    per_slot: int  # For each head.
    sum_parts: int  # Partial sums of the gate's gradients that a block leaves for each channel.


def _by_spans(tape: Tape) -> _Blocks:
    keys, chunks = tape.padded_keys, tape.span_chunks
    slices = 1 if keys <= 128 else 2  # For each warp, so that a block's threads have 255 registers.
    # In floats: the rows and what is parked, which outweigh what follows them, and the factors.
    rows, parked = chunks * 3 * CHUNK * STRIP, 2 * keys * (24 * (chunks - 1) + 12)
    shared_bytes = F32.itemsize * (rows + parked + 5 * chunks * CHUNK)
    options, at_once = {"kSlices": slices, "kSharedBytes": shared_bytes}, 2 // slices
    return _Blocks("span_gradients", options, at_once * keys, shared_bytes, per_slot=1, sum_parts=at_once)


def _by_chunks(tape: Tape) -> _Blocks:
    return _Blocks("plain_gradients", {}, tape.padded_keys, 0, per_slot=tape.span_chunks, sum_parts=1)


def _plan_gradients(
    plan: Plan,
    grads: Gradients,
    inputs: Inputs,
    dy: Tensor,
    tape: Tape,
    packing: Fields,
    blocks: _Blocks,
) -> None:
    key_dim, (heads, value_dim) = inputs.k.shape[-1], dy.shape[2:]
    grid = tape.slots * blocks.per_slot * heads
    gate_sums = Tensor.absent(4, F32)
    if grads.A_log:
        gate_sums = plan.empty((2, blocks.sum_parts, grid, key_dim), F32)
    with _for_each_head(plan, grads.q, heads) as dq, _for_each_head(plan, grads.k, heads) as dk:
        kernel = Kernel(
            f"kda_backward/{blocks.name}.cuh",
            f"kda::{blocks.name}",
            **tape.options,
            **inputs.options(),
            **blocks.options,
            KeyGradient=dq.dtype,
        )
        plan.launch(
            kernel,
            grid=grid,
            block=blocks.threads,
            shared_bytes=blocks.shared_bytes,
            inputs=inputs.fields(),
            dy=dy,
            tape=tape.fields,
            dq=dq,
            dk=dk,
            dv=grads.v,
            dg=grads.g if inputs.has_channel_gates else grads.g[..., None],
            dbeta=grads.beta,
            gate_sums=gate_sums,
            packing=packing,
            heads=divisor(max(heads, 1)),
            value_dim=value_dim,
        )
    if grads.A_log and heads:
        _plan_gate_sum(plan, grads.A_log, gate_sums[1])
    if grads.dt_bias and heads:
        _plan_gate_sum(plan, grads.dt_bias, gate_sums[0])


def _plan_gate_sum(plan: Plan, target: Tensor, partial: Tensor) -> None:
    """target [H,K] or [H] = `partial` [parts, rows * H, K] summed over the rest."""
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

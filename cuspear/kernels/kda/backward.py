"""Plans for the gradients of the delta rule. cuda_src/kda_backward/tape.cuh has the maths."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from cuspear.dtypes import F32
from cuspear.kernels.copy import converted, staged_input, staged_output
from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda import CHUNKED, chunked
from cuspear.kernels.kda.backward_tape import Tape, chunk_inputs, plan_chunked_tape, plan_plain_tape
from cuspear.kernels.kda.chunked import CHUNK, STRIP, WARP
from cuspear.kernels.kda.inputs import Inputs
from cuspear.kernels.packing import check_counts, packing_fields
from cuspear.kernels.sum_rows import plan_sum_rows
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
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


def plan_kda_backward(
    plan: Plan,
    *results: Any,
    q: Tensor,
    dy: Tensor,
    dstate: Tensor | None,
    scale: float | None,
    **others: Any,
) -> None:
    """A result that is None may have a target among the arguments instead, such as `dq`."""
    targets = (others.pop(f"d{name}", None) for name in Gradients._fields)
    grads = Gradients(*(target or result for target, result in zip(targets, results, strict=True)))
    inputs = Inputs(q=q, scale=q.shape[-1] ** -0.5 if scale is None else float(scale), **others)
    batch, tokens = q.shape[:2]
    packing = packing_fields(plan, inputs.cu_seqlens, batch, tokens)
    check_counts("kda_vjp", batch * tokens, packing["count"])
    states = {
        "entry": inputs.state or Tensor.absent(4, F32),
        "dfinal": converted(plan, dstate, F32) if dstate else Tensor.absent(4, F32),
        "dentry": grads.state or Tensor.absent(4, F32),
    }

    if chunked.can_run(inputs, plan.target) and plan.target.pinned.get("kda", CHUNKED) == CHUNKED:
        names = ["q", "k", "v", "g"] if inputs.has_channel_gates else ["q", "k", "v"]
        staged: dict[str, Any] = {
            name: staged_input(plan, getattr(inputs, name), Tensor.is_vectorized) for name in names
        }
        inputs, dy = replace(inputs, **staged), staged_input(plan, dy, Tensor.is_vectorized)
        tape = plan_chunked_tape(plan, inputs, dy, states, packing)
        with staged_output(plan, grads.v, Tensor.is_vectorized) as dv:
            _plan_gradients(plan, grads._replace(v=dv), inputs, dy, tape, packing, _by_spans(q.shape[-1]))
    else:
        tape = plan_plain_tape(plan, inputs, dy, states, packing)
        _plan_gradients(plan, grads, inputs, dy, tape, packing, _by_chunks(q.shape[-1], tape))


class _Blocks(NamedTuple):
    """One of the two kernels that turn a tape into gradients."""

    name: str
    options: dict[str, Any]
    threads: int
    shared_bytes: int
    per_slot: int  # For each head.
    sum_parts: int  # Partial sums of the gate's gradients that a block leaves for each channel.


def _by_spans(key_dim: int) -> _Blocks:
    chunks = key_dim // WARP
    # In floats: the rows and what each thread parks, which outweigh what follows them, and the factors.
    rows, parked = chunks * 3 * CHUNK * STRIP, 24 * (chunks - 1) + 12
    shared_bytes = F32.itemsize * (rows + 2 * key_dim * parked + 5 * chunks * CHUNK)
    options = {"kSharedBytes": shared_bytes}
    return _Blocks("span_gradients", options, 2 * key_dim, shared_bytes, per_slot=1, sum_parts=2)


def _by_chunks(key_dim: int, tape: Tape) -> _Blocks:
    chunks = tape.options["kSpanChunks"]
    return _Blocks("plain_gradients", {}, round_up(key_dim, WARP), 0, per_slot=chunks, sum_parts=1)


def _plan_gradients(
    plan: Plan,
    grads: Gradients,
    inputs: Inputs,
    dy: Tensor,
    tape: Tape,
    packing: dict[str, Any],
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
            **inputs.gate_options(),
            **blocks.options,
            KeyGradient=dq.dtype,
        )
        plan.launch(
            kernel,
            grid=grid,
            block=blocks.threads,
            shared_bytes=blocks.shared_bytes,
            inputs=chunk_inputs(inputs),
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

"""The gradients of attention, a block of queries at a time, so that memory is linear in length.

With weights p = softmax(scale * q @ k.T + bias) and out = p @ v:

    dv = p.T @ dout    dp = dout @ v.T    ds = scale * p * (dp - sum(p * dp))    dq = ds @ k    dk = ds.T @ q
"""

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.reference.attention import (
    Bias,
    Window,
    by_group,
    exponentiated,
    grouped_product,
    resolved_scale,
    scored_blocks,
    stored_bias,
)
from cuspear.reference.sequences import sequences


def flash_attention_backward(
    q: Array,
    k: Array,
    v: Array,
    dout: Array,
    mask: Array,
    cu_seqlens: Array,
    scale: float | None,
    window: Window,
    layout: str,
) -> tuple[Array, ...]:
    """dq, dk and dv. Tokens that belong to no sequence get 0."""
    gradients = tuple(np.zeros(x.shape, compute_type(q.dtype)) for x in (q, k, v))
    arrays = [x.swapaxes(1, 2) if layout == "bthd" else x for x in (*gradients, q, k, v, dout)]
    if mask is not None:
        mask = np.broadcast_to(mask, (*arrays[0].shape[:3], arrays[1].shape[2]))
    for (_, tokens), _ in sequences(cu_seqlens):
        dq, dk, dv, *inputs = (x[:, :, tokens] for x in arrays)
        bias = None if mask is None else stored_bias(mask[:, :, tokens, tokens])
        _add_gradients(dq, dk, dv, inputs, bias, resolved_scale(scale, q.shape[3]), window)
    return gradients


def _add_gradients(
    dq: Array, dk: Array, dv: Array, inputs: list[Array], bias: Bias | None, scale: float, window: Window
) -> None:
    """For whole sequences, in the layout [B,H,T,D]. `inputs` are q, k, v and dout."""
    q, k, v, dout = (np.asarray(x, dq.dtype) for x in inputs)
    groups = k.shape[1]
    for here, there, scores in scored_blocks(q, k, scale, window, bias):
        weights, total, _ = exponentiated(scores)
        p = weights / np.where(total == 0, 1, total)
        dp = grouped_product(dout[here], v[there].mT)
        ds = scale * p * (dp - (p * dp).sum(axis=3, keepdims=True))
        dq[here] = grouped_product(ds, k[there])
        dk[there] += by_group(ds, groups).mT @ by_group(q[here], groups)
        dv[there] += by_group(p, groups).mT @ by_group(dout[here], groups)

"""The gradients of attention, a block of queries at a time, so that memory is linear in length.

With weights p = softmax(scale * q @ k.T + bias) and out = p @ v:

    dv = p.T @ dout    dp = dout @ v.T    ds = scale * p * (dp - sum(p * dp))    dq = ds @ k    dk = ds.T @ q
"""

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.reference.attention import BLOCK_QUERIES, Window, resolved_scale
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
        own_mask = None if mask is None else mask[:, :, tokens, tokens]
        _add_gradients(dq, dk, dv, inputs, own_mask, resolved_scale(scale, q.shape[3]), window)
    return gradients


def _add_gradients(
    dq: Array, dk: Array, dv: Array, inputs: list[Array], mask: Array, scale: float, window: Window
) -> None:
    """For whole sequences, in the layout [B,H,T,D]. `inputs` are q, k, v and dout."""
    q, k, v, dout = (np.asarray(x, dq.dtype) for x in inputs)
    (batch, heads, query_count, _), (kv_heads, key_count) = q.shape, k.shape[1:3]
    before, after = (query_count + key_count if reach is None else reach for reach in window)

    def stacked(x: Array) -> Array:
        """x [B,Hq,M,N] with the heads of each group in one matrix."""
        return x.reshape(batch, kv_heads, heads // kv_heads * x.shape[2], x.shape[3])

    def grouped_product(a: Array, b: Array) -> Array:
        return (stacked(a) @ b).reshape(*a.shape[:3], b.shape[3])

    for start in range(0, query_count, BLOCK_QUERIES):
        queries = slice(start, start + BLOCK_QUERIES)
        own = range(key_count - query_count, key_count)[queries]
        keys = slice(max(own[0] - before, 0), min(own[-1] + after + 1, key_count))
        if keys.start >= keys.stop:
            continue
        here, there = np.s_[:, :, queries], np.s_[:, :, keys]
        scores = grouped_product(q[here], k[there].swapaxes(2, 3)) * scale
        if mask is not None:
            term = mask[:, :, queries, keys]
            scores = np.where(term, scores, -np.inf) if term.dtype == bool else scores + term.astype(q.dtype)
        ahead = np.arange(keys.start, keys.stop) - np.array(own)[:, None]
        np.copyto(scores, -np.inf, where=(ahead < -before) | (ahead > after))

        p = _softmax(scores)
        dp = grouped_product(dout[here], v[there].swapaxes(2, 3))
        ds = scale * p * (dp - (p * dp).sum(axis=3, keepdims=True))
        dq[here] = grouped_product(ds, k[there])
        dk[there] += stacked(ds).swapaxes(2, 3) @ stacked(q[here])
        dv[there] += stacked(p).swapaxes(2, 3) @ stacked(dout[here])


def _softmax(scores: Array) -> Array:
    """A row with no keys gives zeros."""
    peak = scores.max(axis=3, keepdims=True)
    weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    total = weights.sum(axis=3, keepdims=True)
    return weights / np.where(total == 0, 1, total)

"""softmax(scale * q @ k.T + bias) @ v, a block of queries at a time, so that memory is linear in length.

Query i of a sequence with Tq queries and Tk keys sits at key position i + Tk - Tq.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from cuspear.dtypes import Array, compute_type

Window: TypeAlias = tuple[int | None, int | None]  # Keys seen before and after a query's own position.
Bias: TypeAlias = Callable[[slice, slice], Array]  # From ranges of queries and keys to [B,Hq,queries,keys].

UNLIMITED: Window = (None, None)
BLOCK_QUERIES = 64


def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    cu_seqlens: Array,
    kv_lengths: Array,
    scale: float | None,
    window: Window,
    layout: str,
    return_lse: bool,
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. A row with no keys gives 0 and -inf; one past its cache gives NaN."""
    if layout == "bthd":
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    dtype, capacity = compute_type(q.dtype), k.shape[2]
    out, lse = np.zeros(q.shape, dtype), np.full(q.shape[:3], -np.inf, dtype)
    if mask is not None:
        mask = np.broadcast_to(mask, (*q.shape[:3], capacity))

    for (rows, queries), (kv_rows, keys) in _sequences(cu_seqlens, kv_lengths, capacity):
        here, there = (rows, slice(None), queries), (kv_rows, slice(None), keys)
        if keys.stop > capacity:
            out[here] = lse[here] = np.nan
        else:
            bias = None if mask is None else _mask_as_bias(mask[(*here, keys)])
            out[here], lse[here] = attend(q[here], k[there], v[there], scale, window, bias)
    return out.swapaxes(1, 2) if layout == "bthd" else out, lse


def attend(
    q: Array, k: Array, v: Array, scale: float | None, window: Window = UNLIMITED, bias: Bias | None = None
) -> tuple[Array, Array]:
    """The output and the log-sum-exp of whole sequences: q [B,Hq,Tq,D], k and v [B,Hkv,Tk,D].

    A bias is added to the scores, unless it is of bools: then it hides the keys where it is False.
    """
    dtype = compute_type(q.dtype)
    (batch, heads, query_count, dim), (kv_heads, key_count) = q.shape, k.shape[1:3]
    k, v = np.asarray(k, dtype), np.asarray(v, dtype)
    out, lse = np.zeros(q.shape, dtype), np.full(q.shape[:3], -np.inf, dtype)
    before, after = (query_count + key_count if reach is None else reach for reach in window)

    def grouped_product(a: Array, b: Array) -> Array:
        """a [B,Hq,M,K] times b [B,Hkv,K,N], with the heads of a group stacked into one matrix."""
        stacked = a.reshape(batch, kv_heads, heads // kv_heads * a.shape[2], a.shape[3])
        return (stacked @ b).reshape(*a.shape[:3], b.shape[3])

    for start in range(0, query_count, BLOCK_QUERIES):
        queries = slice(start, min(start + BLOCK_QUERIES, query_count))
        own = range(key_count - query_count, key_count)[queries]
        keys = slice(max(own[0] - before, 0), min(own[-1] + after + 1, key_count))
        if keys.start >= keys.stop:
            continue
        scores = grouped_product(np.asarray(q[:, :, queries], dtype), k[:, :, keys].swapaxes(2, 3))
        scores *= resolved_scale(scale, dim)
        if bias is not None:
            term = bias(queries, keys)
            if term.dtype == bool:
                np.copyto(scores, -np.inf, where=~term)
            else:
                scores += np.asarray(term, dtype)
        if window != UNLIMITED:
            ahead = np.arange(keys.start, keys.stop) - np.array(own)[:, None]
            np.copyto(scores, -np.inf, where=(ahead < -before) | (ahead > after))

        peak = scores.max(axis=3, keepdims=True)
        scores -= np.where(peak == -np.inf, 0, peak)
        weights = np.exp(scores, out=scores)
        total = weights.sum(axis=3, keepdims=True)
        out[:, :, queries] = np.where(total == 0, 0, grouped_product(weights, v[:, :, keys]) / total)
        lse[:, :, queries] = (peak + np.log(total))[..., 0]
    return out, lse


def plain_attention(q: Array, k: Array, v: Array, is_causal: bool, scale: float | None) -> Array:
    """What the naive and the tiled kernels compute."""
    return attend(q, k, v, scale, (None, 0) if is_causal else UNLIMITED)[0]


def resolved_scale(scale: float | None, dim: int) -> float:
    return float(dim**-0.5 if scale is None else scale)


def _mask_as_bias(mask: Array) -> Bias:
    return lambda queries, keys: mask[:, :, queries, keys]


def _sequences(
    cu_seqlens: Array, kv_lengths: Array, capacity: int
) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice]]]:
    """The (batch rows, tokens) of each sequence in q, and in k and v. Those of one length come together."""
    everything = slice(None)
    if cu_seqlens is None and kv_lengths is None:
        yield (everything, everything), (everything, slice(0, capacity))
        return
    for n in range(kv_lengths.size if cu_seqlens is None else cu_seqlens.size - 1):
        row = slice(n, n + 1)
        if cu_seqlens is None:
            queries = row, everything
        else:
            queries = everything, slice(int(cu_seqlens[n]), int(cu_seqlens[n + 1]))
        yield queries, queries if kv_lengths is None else (row, slice(0, max(int(kv_lengths[n]), 0)))

"""softmax(scale * q @ k.T + bias) @ v, a block of queries at a time, so that memory is linear in length.

Query i of a sequence with Tq queries and Tk keys sits at key position i + Tk - Tq.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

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
            bias = None if mask is None else stored_bias(mask[(*here, keys)])
            out[here], lse[here] = attend(q[here], k[there], v[there], scale, window, bias)
    return out.swapaxes(1, 2) if layout == "bthd" else out, lse


def attend(
    q: Array, k: Array, v: Array, scale: float | None, window: Window = UNLIMITED, bias: Bias | None = None
) -> tuple[Array, Array]:
    """The output and the log-sum-exp of whole sequences: q [B,Hq,Tq,D], k and v [B,Hkv,Tk,D].

    A bias is added to the scores, unless it is of bools: then it hides the keys where it is False.
    """
    dtype = compute_type(q.dtype)
    k, v = np.asarray(k, dtype), np.asarray(v, dtype)
    out, lse = np.zeros(q.shape, dtype), np.full(q.shape[:3], -np.inf, dtype)
    for here, there, scores in scored_blocks(q, k, scale, window, bias):
        weights, total, peak = exponentiated(scores)
        out[here] = np.where(total == 0, 0, grouped_product(weights, v[there]) / total)
        lse[here] = (peak + np.log(total))[..., 0]
    return out, lse


def scored_blocks(
    q: Array, k: Array, scale: float | None, window: Window, bias: Bias | None
) -> Iterator[tuple[Any, Any, Array]]:
    """For each block of queries that sees a key: its index, that of its keys, and its scores in k's type."""
    query_count, key_count = q.shape[2], k.shape[2]
    before, after = (query_count + key_count if reach is None else reach for reach in window)
    for start in range(0, query_count, BLOCK_QUERIES):
        queries = slice(start, min(start + BLOCK_QUERIES, query_count))
        own = range(key_count - query_count, key_count)[queries]
        keys = slice(max(own[0] - before, 0), min(own[-1] + after + 1, key_count))
        if keys.start >= keys.stop:
            continue
        scores = grouped_product(np.asarray(q[:, :, queries], k.dtype), k[:, :, keys].mT)
        scores *= resolved_scale(scale, q.shape[3])
        if bias is not None:
            term = bias(queries, keys)
            if term.dtype == bool:
                np.copyto(scores, -np.inf, where=~term)
            else:
                scores += np.asarray(term, k.dtype)
        if window != UNLIMITED:
            ahead = np.arange(keys.start, keys.stop) - np.array(own)[:, None]
            np.copyto(scores, -np.inf, where=(ahead < -before) | (ahead > after))
        yield np.s_[:, :, queries], np.s_[:, :, keys], scores


def exponentiated(scores: Array) -> tuple[Array, Array, Array]:
    """exp(scores - peak) in place, and each row's total and peak. A row that sees no key has a total of 0."""
    peak = scores.max(axis=3, keepdims=True)
    scores -= np.where(peak == -np.inf, 0, peak)
    weights = np.exp(scores, out=scores)
    return weights, weights.sum(axis=3, keepdims=True), peak


def by_group(x: Array, groups: int) -> Array:
    """x [B,Hq,M,N] with the heads of each group stacked into one matrix."""
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, groups, heads // groups * rows, columns)


def grouped_product(a: Array, b: Array) -> Array:
    """a [B,Hq,M,K] times b [B,Hkv,K,N]."""
    return (by_group(a, b.shape[1]) @ b).reshape(*a.shape[:3], b.shape[3])


def plain_attention(q: Array, k: Array, v: Array, is_causal: bool, scale: float | None) -> Array:
    """What the naive and the tiled kernels compute."""
    return attend(q, k, v, scale, (None, 0) if is_causal else UNLIMITED)[0]


def resolved_scale(scale: float | None, dim: int) -> float:
    return float(dim**-0.5 if scale is None else scale)


def stored_bias(bias: Array) -> Bias:
    """One that is an array [B,Hq,Tq,Tk]."""
    return lambda queries, keys: bias[:, :, queries, keys]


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

"""What a text encoder does before, between and after its layers, on packed tokens."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.reference.attention import attend, stored_bias
from cuspear.reference.norm import layer_norm

POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.max(axis=0),
}


def pack_tokens(mask: Array) -> tuple[Array, Array, Array]:
    kept = mask != 0
    found = np.flatnonzero(kept)
    rows, sources = np.full((2, mask.size), -1, np.int32)
    rows[found], sources[: found.size] = np.arange(found.size), found
    cu_seqlens = np.searchsorted(found, np.arange(len(mask) + 1) * mask.shape[1])
    return rows.reshape(mask.shape), sources, cu_seqlens


def embed_tokens(
    ids: Array,
    sources: Array,
    words: Array,
    positions: Array,
    offset: Array,
    weight: Array,
    bias: Array,
    eps: float,
    padding_id: int | None,
) -> Array:
    if padding_id is None:
        places = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    else:
        places = padding_id + np.cumsum(ids != padding_id, axis=1) * (ids != padding_id)
    sources = np.where((sources >= 0) & (sources < ids.size), sources, 0)
    x = words[ids.ravel()[sources]].astype(compute_type(words.dtype))
    if offset is not None:
        x += offset.astype(x.dtype)
    return layer_norm(x + positions[places.ravel()[sources]].astype(x.dtype), weight, bias, eps)


def take_rows(x: Array, rows: Array) -> Array:
    y = np.zeros((len(rows), x.shape[1]), x.dtype)
    known = (rows >= 0) & (rows < len(x))
    y[known] = x[rows[known]]
    return y


def pool(x: Array, cu_seqlens: Array, mode: str) -> Array:
    y = np.zeros((len(cu_seqlens) - 1, x.shape[1]), compute_type(x.dtype))
    for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        if start < end:
            y[row] = POOLINGS[mode](x[start:end].astype(y.dtype))
    return y


def relative_attention(qkv: Array, table: Array, places: Array, cu_seqlens: Array) -> Array:
    out, reach = np.zeros(qkv[:, 0].shape, compute_type(qkv.dtype)), len(table) // 2
    for start, end in pairwise(cu_seqlens.tolist()):
        q, k, v = qkv[start:end].transpose(1, 2, 0, 3)[:, None]
        own = places[start:end].astype(np.int64)
        bias = table.T[None, :, np.clip(own - own[:, None], -reach, reach) + reach]
        out[start:end] = attend(q, k, v, None, bias=stored_bias(bias))[0][0].swapaxes(0, 1)
    return out

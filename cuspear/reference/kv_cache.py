"""Turning a call's queries and keys by their positions, and appending its keys and values to a cache."""

import numpy as np

from cuspear.dtypes import I32, Array
from cuspear.reference.rope import indices_in_sequence, rope

MAX_LENGTH = 2**31 - 1  # Of a sequence in a ring: its length is an int32.


def append(
    qkv: Array,
    keys: Array,
    values: Array,
    length: Array,
    cu_seqlens: Array,
    theta: float | None,
    is_ring: bool,
) -> tuple[Array, Array, Array]:
    """(q, kv_lengths, recent), with `keys`, `values` and `length` updated. See ops/kv_cache.py."""
    (batch, tokens, _, dim), (sequences, kv_heads, capacity, _) = qkv.shape, keys.shape
    q, k, v = np.split(qkv, [qkv.shape[2] - 2 * kv_heads, qkv.shape[2] - kv_heads], axis=2)
    if cu_seqlens is None:
        spans = [(n, slice(0, tokens)) for n in range(sequences)]
    else:
        spans = [(0, slice(int(cu_seqlens[n]), int(cu_seqlens[n + 1]))) for n in range(sequences)]
    earlier = [max(int(count), 0) for count in length]
    if theta is not None:
        positions = np.tile(indices_in_sequence(tokens, cu_seqlens), (batch, 1))
        for span, count in zip(spans, earlier, strict=True):
            positions[span] += count
        q, k = rope(q, positions, theta), rope(k, positions, theta)

    recent = None
    if is_ring and (tokens != 1 or cu_seqlens is not None):
        recent = np.zeros((2, sequences, kv_heads, capacity - 1 + tokens, dim), keys.dtype)
    kv_lengths = np.empty(sequences, I32)
    for n, (span, start) in enumerate(zip(spans, earlier, strict=True)):
        count = span[1].stop - span[1].start
        end = start + count
        if end > (MAX_LENGTH if is_ring else capacity):
            kv_lengths[n] = MAX_LENGTH
            continue
        kept = min(start, capacity - 1) if is_ring else start
        for which, (cache, new) in enumerate([(keys[n], k[span]), (values[n], v[span])]):
            if recent is not None:
                recent[which, n, :, :kept] = cache[:, np.arange(start - kept, start) % capacity]
                recent[which, n, :, kept : kept + count] = new.swapaxes(0, 1)
            stored = np.arange(max(start, end - capacity), end)
            cache[:, stored % capacity] = new[stored - start].swapaxes(0, 1)
        kv_lengths[n], length[n] = kept + count, end
    return q, kv_lengths, recent

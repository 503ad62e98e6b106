"""The sliding window recurrence: y_t = a_t * y_{t-1} + u_t, restarted where the previous block begins.

Blocks are 16 tokens, counted from the start of a sequence. Two sums run through each:

    at its start:   y <- w (0 with one pass);   w <- 0
    at each token:  y <- a_t * y + u_t;         w <- a_t * w + u_t

w never looks outside its block, so all blocks advance together, first for w and then for y. Each value comes
from the same operations as in a walk token by token, so cutting a sequence into calls changes no bit.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from cuspear.dtypes import Array, compute_type

BLOCK = 16
# Padding that leaves a sum as it is: 1 * y + -0.0 keeps even the sign of a zero.
NEUTRAL_GATE, NEUTRAL_INPUT = 1.0, -0.0


def swr(
    a: Array,
    u: Array,
    sums: Array = None,
    position: Array = None,
    cu_seqlens: Array = None,
    layout: str = "bthd",
    passes: int = 2,
) -> Array:
    """y, before it is rounded. `sums` [N,2,H,D], holding y and w, and `position` [N] advance in place."""
    dtype = compute_type(u.dtype)
    result = np.zeros(u.shape, dtype)
    a, u, y = (_token_major(x, layout) for x in (np.asarray(a, dtype), np.asarray(u, dtype), result))
    if sums is None:
        count = len(u) if cu_seqlens is None else len(cu_seqlens) - 1
        sums, position = np.zeros((count, 2, *u.shape[2:]), dtype), np.zeros(count, np.int32)

    for tokens, rows, offset in _groups(position % BLOCK, cu_seqlens):
        length = a[tokens].shape[1]
        if length == 0:
            continue
        gates = _to_blocks(a[tokens][..., None], offset, NEUTRAL_GATE)
        inputs = _to_blocks(u[tokens], offset, NEUTRAL_INPUT)
        ys, ws = _running_sums(gates, inputs, sums[rows], offset, passes)
        y[tokens] = _from_blocks(ys[:, :, 1:], offset, length)
        sums[rows, 0], sums[rows, 1] = ys[:, -1, -1], ws[:, -1, -1]
        position[rows] = (offset + length) % BLOCK
    return result


def swr_backward(
    a: Array, u: Array, dy: Array, cu_seqlens: Array = None, layout: str = "bthd", passes: int = 2
) -> tuple[Array, Array]:
    """(da, du). With p and q the gradients of the sums y and w, from the last token to the first:

    at a block's end:  q <- p (0 with one pass);   p <- 0
    at each token:     p <- p + dy_t;   du_t = p + q;   da_t = sum over channels of p * y_{t-1} + q * w_{t-1}
                       p <- a_t * p;    q <- a_t * q

    Nothing is divided by a gate, so gates of 0 are safe.
    """
    dtype = compute_type(u.dtype)
    results = np.zeros(a.shape, dtype), np.zeros(u.shape, dtype)
    a, u, dy, da, du = (_token_major(np.asarray(x, dtype), layout) for x in (a, u, dy, *results))
    count = len(u) if cu_seqlens is None else len(cu_seqlens) - 1

    for tokens, _, _ in _groups(np.zeros(count, int), cu_seqlens):
        batch, length = a[tokens].shape[:2]
        if length == 0:
            continue
        gates = _to_blocks(a[tokens][..., None], 0, NEUTRAL_GATE)
        inputs = _to_blocks(u[tokens], 0, NEUTRAL_INPUT)
        ys, ws = _running_sums(gates, inputs, np.zeros((batch, 2, *u.shape[2:]), dtype), 0, passes)
        ps, qs = _running_gradients(gates, _to_blocks(dy[tokens], 0, NEUTRAL_INPUT), passes)
        du[tokens] = _from_blocks(ps + qs, 0, length)
        da[tokens] = _from_blocks(ps * ys[:, :, :-1] + qs * ws[:, :, :-1], 0, length).sum(axis=-1)
    return results


def _running_sums(gates: Array, inputs: Array, entry: Array, offset: int, passes: int) -> tuple[Array, Array]:
    """y and w, [B,blocks,17,H,D]: at each block's start and after each token, resuming from `entry`."""
    y, w = np.zeros((2, *inputs.shape[:2], *inputs.shape[3:]), inputs.dtype)
    if offset:
        y[:, 0], w[:, 0] = entry[:, 0], entry[:, 1]
    elif passes == 2:
        y[:, 0] = entry[:, 1]
    ws = _scan(gates, inputs, w)
    if passes == 2:
        y[:, 1:] = ws[:, :-1, -1]
    return _scan(gates, inputs, y), ws


def _scan(gates: Array, inputs: Array, start: Array) -> Array:
    sums = [start]
    for i in range(BLOCK):
        sums.append(gates[:, :, i] * sums[-1] + inputs[:, :, i])
    return np.stack(sums, axis=2)


def _running_gradients(gates: Array, dy: Array, passes: int) -> tuple[Array, Array]:
    """p and q at each token, [B,blocks,16,H,D]."""
    ps, qs = dy.copy(), np.zeros_like(dy)
    for i in reversed(range(BLOCK - 1)):
        ps[:, :, i] += gates[:, :, i + 1] * ps[:, :, i + 1]
    if passes == 2:
        qs[:, :-1, -1] = gates[:, 1:, 0] * ps[:, 1:, 0]
    for i in reversed(range(BLOCK - 1)):
        qs[:, :, i] = gates[:, :, i + 1] * qs[:, :, i + 1]
    return ps, qs


def _groups(offsets: Array, cu_seqlens: Array) -> Iterator[tuple[Any, Any, int]]:
    """Sequences whose blocks line up: an index of their tokens, one of their state rows, and their offset."""
    if cu_seqlens is None:
        for offset in np.unique(offsets).tolist():
            rows = np.flatnonzero(offsets == offset)
            yield rows, rows, offset
    else:
        for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            yield np.s_[:, start:end], np.s_[row : row + 1], int(offsets[row])


def _token_major(x: Array, layout: str) -> Array:
    """A view with the axes [B,T,H] or [B,T,H,D]."""
    return x if layout == "bthd" else np.moveaxis(x, -1, 1)


def _to_blocks(x: Array, offset: int, padding: float) -> Array:
    """[B,T,H,D] as [B,blocks,16,H,D], its first token `offset` places into the first block."""
    batch, length, heads, dim = x.shape
    blocks = -(-(offset + length) // BLOCK)
    padded = np.full((batch, blocks * BLOCK, heads, dim), padding, x.dtype)
    padded[:, offset : offset + length] = x
    return padded.reshape(batch, blocks, BLOCK, heads, dim)


def _from_blocks(x: Array, offset: int, length: int) -> Array:
    batch, blocks, _, heads, dim = x.shape
    return x.reshape(batch, blocks * BLOCK, heads, dim)[:, offset : offset + length]

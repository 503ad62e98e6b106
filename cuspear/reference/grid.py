"""Ops on grids of tokens, [B, gh, gw, C]."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cuspear.dtypes import Array, compute_type
from cuspear.reference.sam import sam_attention


def neighbourhoods(x: Array, stride: int) -> Array:
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    taps = sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::stride, ::stride]
    return taps.reshape(*taps.shape[:3], 9 * x.shape[3])


def add_positions(x: Array, table: Array) -> Array:
    dtype = compute_type(x.dtype)
    down, across = (cubic_weights(table.shape[i], x.shape[1 + i]).astype(dtype) for i in range(2))
    return np.asarray(x, dtype) + across @ np.tensordot(down, np.asarray(table, dtype), 1)


def cubic_weights(source: int, target: int) -> Array:
    """The matrix [target, source] of Pillow's bicubic filter, which widens when it shrinks."""
    ratio = source / target
    t = np.abs(np.arange(source) + 0.5 - (np.arange(target)[:, None] + 0.5) * ratio) / max(ratio, 1)
    weights = np.select([t < 1, t < 2], [(1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2])
    return weights / weights.sum(1, keepdims=True)


def grid_attention(
    qkv: Array, padding: Array, rel_pos_h: Array, rel_pos_w: Array, window: int | None
) -> Array:
    batch, height, width, _, heads, dim = qkv.shape
    rows, columns = (window, window) if window else (height, width)
    down, across = -(-height // rows), -(-width // columns)
    padded = np.tile(padding, (batch, down * rows, across * columns, 1, 1, 1))
    padded[:, :height, :width] = qkv

    windows = padded.reshape(batch, down, rows, across, columns, 3, heads, dim)
    windows = windows.transpose(5, 0, 1, 3, 6, 2, 4, 7)
    q, k, v = windows.reshape(3, batch * down * across, heads, rows * columns, dim)
    out = sam_attention(q, k, v, rel_pos_h, rel_pos_w, (rows, columns), None, "flash")
    out = out.reshape(batch, down, across, heads, rows, columns, dim).transpose(0, 1, 4, 2, 5, 3, 6)
    return out.reshape(batch, down * rows, across * columns, heads * dim)[:, :height, :width]

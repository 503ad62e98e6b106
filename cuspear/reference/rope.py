"""Rotary embedding: columns i and i + D/2 turn by the angle position * theta^(-2i/D)."""

import numpy as np

from cuspear.dtypes import Array, compute_type


def rope(x: Array, positions: Array, theta: float, direction: int = 1) -> Array:
    """x [B,T,H,D] turned by `positions`, which broadcast to [B,T]. A `direction` of -1 turns back."""
    half = x.shape[3] // 2
    # In float64: at position 131072 a float32 angle is off by up to 0.008.
    angles = positions[..., None, None] * float(theta) ** (-np.arange(half) / max(half, 1))
    return turned(np.asarray(x, compute_type(x.dtype)), direction * angles)


def turned(x: Array, angles: Array) -> Array:
    """Columns i and i + D/2 of x [..., D] turned by angles [..., D/2]."""
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def rope_from_start(x: Array, cu_seqlens: Array, theta: float) -> Array:
    """`rope` with each token at its index in its sequence."""
    return rope(x, indices_in_sequence(x.shape[1], cu_seqlens), theta)


def rope_in_place(x: Array, cu_seqlens: Array, theta: float, direction: int) -> None:
    x[...] = rope(x, indices_in_sequence(x.shape[1], cu_seqlens), theta, direction)


def indices_in_sequence(tokens: int, cu_seqlens: Array) -> Array:
    """How many tokens of its sequence come before each token. Those after the last sequence form another."""
    indices = np.arange(tokens)
    if cu_seqlens is None:
        return indices
    starts = cu_seqlens.astype(indices.dtype)
    return indices - starts[np.searchsorted(starts, indices, side="right") - 1]

"""The two fusions of the GLM vision tower."""

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.reference.activations import activate
from cuspear.reference.norm import rms_norm


def norm_and_turn(
    qkv: Array, q_weight: Array, k_weight: Array, positions: Array, eps: float, theta: float
) -> None:
    """Replace q and k by their RMS norms, turned by the angles of a patch's row and then of its column."""
    quarter = qkv.shape[3] // 4
    angles = positions[:, :, None] * float(theta) ** (-np.arange(quarter) / quarter)
    angles = angles.reshape(len(positions), 1, 2 * quarter)
    cos, sin = (wave(angles).astype(compute_type(qkv.dtype)) for wave in (np.cos, np.sin))
    for part, weight in enumerate([q_weight, k_weight]):
        first, second = np.split(rms_norm(qkv[:, part], weight, eps=eps), 2, axis=2)
        qkv[:, part] = np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)


def limited_swiglu(x: Array, limit: float) -> Array:
    gate, up = np.split(np.asarray(x, compute_type(x.dtype)), 2, axis=1)
    return activate("silu", np.minimum(gate, limit)) * np.clip(up, -limit, limit)

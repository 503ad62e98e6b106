"""The two fusions of the GLM vision tower."""

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.reference.activations import activate
from cuspear.reference.norm import rms_norm
from cuspear.reference.rope import turned


def norm_and_turn(
    qkv: Array, q_weight: Array, k_weight: Array, positions: Array, eps: float, theta: float
) -> None:
    """Replace q and k by their RMS norms, turned by the angles of a patch's row and then of its column."""
    quarter = qkv.shape[3] // 4
    angles = positions[:, :, None] * float(theta) ** (-np.arange(quarter) / quarter)
    angles = angles.reshape(len(positions), 1, 2 * quarter)
    for part, weight in enumerate([q_weight, k_weight]):
        qkv[:, part] = turned(rms_norm(qkv[:, part], weight, eps=eps), angles)


def limited_swiglu(x: Array, limit: float) -> Array:
    gate, up = np.split(np.asarray(x, compute_type(x.dtype)), 2, axis=1)
    return activate("silu", np.minimum(gate, limit)) * np.clip(up, -limit, limit)

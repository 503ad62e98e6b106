"""What nn.KDA and nn.GatedDeltaNet do between their projections:

    q, k, v = conv_silu(q, k, v);    z = rms_norm(kda(q, k, v, g, beta), gate)

Each step's result is rounded to the type of the data, as separate calls would round it.
"""

from typing import Any

import numpy as np

from cuspear.delta_layout import Layout
from cuspear.dtypes import Array
from cuspear.reference.conv import causal_conv1d_planes
from cuspear.reference.kda import kda
from cuspear.reference.linear import linear
from cuspear.reference.norm import rms_norm


def mix(
    projected: Array,
    conv_weight: Array,
    gate_weight: Array,
    A_log: Array,
    dt_bias: Array,
    norm_weight: Array,
    conv_state: Array,
    state: Array,
    cu_seqlens: Array,
    layout: Layout,
    lower_bound: float | None,
    eps: float,
) -> Array:
    """z [B,T,heads*dim], before it is rounded. Both states advance in place."""
    rows, dtype, parts = projected.shape[:2], projected.dtype, layout.split(projected)
    heads, key_heads, dim = layout.heads, layout.key_heads, layout.dim

    counts = key_heads, key_heads, heads
    xs = [x.reshape(*rows, count * dim) for x, count in zip(parts[:3], counts, strict=True)]
    ys = causal_conv1d_planes(xs, conv_weight[:, 0], None, conv_state, cu_seqlens, "silu")
    q, k, v = (y.astype(dtype).reshape(*rows, count, dim) for y, count in zip(ys, counts, strict=True))
    beta = parts.scalars[..., 0, :].reshape(*rows, heads)
    if layout.low_rank_gates:
        weights = np.split(gate_weight, 2)
        g, gate = (
            linear(parts.low_rank[:, :, i], weights[i], None).astype(dtype).reshape(v.shape) for i in (0, 1)
        )
        dt_bias = dt_bias.reshape(heads, dim)
    else:
        g, gate = parts.scalars[..., 1, :].reshape(beta.shape), parts.gate.reshape(v.shape)

    options: dict[str, Any] = {"normalize_qk": True, "beta_sigmoid": True, "lower_bound": lower_bound}
    o = kda(q, k, v, g, beta, A_log, dt_bias, state, cu_seqlens, **options).astype(dtype)
    z = rms_norm(o, norm_weight, gate, eps, layout.gate_activation)
    return z.reshape(*rows, heads * dim)

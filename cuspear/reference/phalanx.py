"""What the Phalanx layer does between its projections: z = c * swr(sigmoid(a), sigmoid(b) * v) + v.

v, b, c and a are column ranges of one array [B,T,total], given by `widths`. Neighbouring heads share b and c
in `kv_heads` groups. Rows past the last packed sequence give 0, forward and backward.
"""

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.phalanx_layout import Widths
from cuspear.reference.activations import sigmoid
from cuspear.reference.linear import linear
from cuspear.reference.swr import swr, swr_backward


def mix(
    projected: Array, sums: Array, position: Array, cu_seqlens: Array, widths: Widths, passes: int
) -> Array:
    """z [B,T,heads*head_dim], before it is rounded."""
    v, b, c, a = _per_head(projected, widths)
    y = swr(a, b * v, sums, position, cu_seqlens, passes=passes)
    return _without_unowned_rows(_merge_heads(c * y + v), cu_seqlens)


def mix_backward(projected: Array, dz: Array, cu_seqlens: Array, widths: Widths, passes: int) -> Array:
    """The gradient of `projected`."""
    v, b, c, a = _per_head(projected, widths)
    dz = np.asarray(dz, v.dtype).reshape(v.shape)
    y = swr(a, b * v, cu_seqlens=cu_seqlens, passes=passes)
    da, du = swr_backward(a, b * v, dz * c, cu_seqlens, passes=passes)

    columns = widths.columns
    dprojected = np.empty(projected.shape, v.dtype)
    dprojected[..., columns["v"]] = _merge_heads(dz + du * b)
    dprojected[..., columns["b"]] = _merge_heads(_sum_groups(du * v * b * (1 - b), widths))
    dprojected[..., columns["c"]] = _merge_heads(_sum_groups(dz * y, widths))
    dprojected[..., columns["a"]] = da * a * (1 - a)
    return _without_unowned_rows(dprojected, cu_seqlens)


def project_and_mix(
    x: Array,
    weight: Array,
    bias: Array,
    sums: Array,
    position: Array,
    cu_seqlens: Array,
    widths: Widths,
    passes: int,
) -> Array:
    """`mix` of the projection of x, which is rounded to the type of x as it is in training."""
    return mix(linear(x, weight, bias).astype(x.dtype), sums, position, cu_seqlens, widths, passes)


def _per_head(projected: Array, widths: Widths) -> tuple[Array, Array, Array, Array]:
    """v, sigmoid(b) and c as [B,T,H,D], and sigmoid(a) as [B,T,H]."""
    projected = np.asarray(projected, compute_type(projected.dtype))
    v, b, c, a = (projected[..., widths.columns[name]] for name in "vbca")

    def for_each_head(x: Array, groups: int) -> Array:
        return x.reshape(*x.shape[:2], groups, widths.head_dim).repeat(widths.heads // groups, axis=2)

    groups = widths.kv_heads
    return (
        for_each_head(v, widths.heads),
        for_each_head(sigmoid(b), groups),
        for_each_head(c, groups),
        sigmoid(a),
    )


def _sum_groups(x: Array, widths: Widths) -> Array:
    group = widths.heads // widths.kv_heads
    return x.reshape(*x.shape[:2], widths.kv_heads, group, widths.head_dim).sum(axis=3)


def _merge_heads(x: Array) -> Array:
    batch, tokens, heads, dim = x.shape
    return x.reshape(batch, tokens, heads * dim)


def _without_unowned_rows(x: Array, cu_seqlens: Array) -> Array:
    if cu_seqlens is not None:
        x[:, int(cu_seqlens[-1]) :] = 0
    return x

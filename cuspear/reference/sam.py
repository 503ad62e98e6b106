"""SAM's attention. For query i at (yi, xi) and key j at (yj, xj) on a grid of gh x gw, with unscaled q:

score[i, j] = scale * q_i . k_j + q_i . rel_pos_h[yi - yj + gh - 1] + q_i . rel_pos_w[xi - xj + gw - 1]
"""

import numpy as np

from cuspear.dtypes import Array, DType, compute_type
from cuspear.reference.attention import attend


def sam_attention(
    q: Array,
    k: Array,
    v: Array,
    rel_pos_h: Array,
    rel_pos_w: Array,
    grid: tuple[int, int],
    scale: float | None,
    method: str,
) -> Array:
    height, width = grid
    ys, xs = np.divmod(np.arange(height * width), width)
    table_h, table_w = resized(rel_pos_h, 2 * height - 1, q.dtype), resized(rel_pos_w, 2 * width - 1, q.dtype)

    def term(table: Array, places: Array, queries: slice, keys: slice) -> Array:
        by_distance = np.asarray(q[:, :, queries], table.dtype) @ table.T
        distances = places[queries, None] - places[keys] + len(table) // 2
        return by_distance[:, :, np.arange(len(distances))[:, None], distances]

    def bias(queries: slice, keys: slice) -> Array:
        return term(table_h, ys, queries, keys) + term(table_w, xs, queries, keys)

    return attend(q, k, v, scale, bias=bias)[0]


def resized(table: Array, rows: int, data_type: DType) -> Array:
    """`table` interpolated linearly to `rows` rows and rounded to the data's type, as tensor cores need it.

    Row i samples position (i + 0.5) * len(table) / rows - 0.5, clamped to the table.
    """
    dtype = compute_type(data_type)
    table = np.asarray(table, dtype)
    if len(table) != rows:
        positions = np.clip((np.arange(rows) + 0.5) * len(table) / rows - 0.5, 0, len(table) - 1)
        below = positions.astype(int)
        above, share = np.minimum(below + 1, len(table) - 1), (positions - below).astype(dtype)[:, None]
        table = (1 - share) * table[below] + share * table[above]
    return table.astype(data_type).astype(dtype)

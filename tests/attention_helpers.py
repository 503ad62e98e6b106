"""What the tests of attention share: the formulas written out in float64, and small worked inputs."""

import numpy as np
from array_helpers import fetch
from gemm_helpers import normal

from cuspear.dtypes import BF16, F64
from cuspear.testing.families.attention import flash_tolerance

DIM = 64  # Tests share it where they can, and so share compiled kernels.
NAN, INF = np.nan, np.inf


def formula(q, k, v, *, is_causal=False, window=None, mask=None, scale=None):
    """(output, lse) for [B,H,T,D], one query at a time and from only the keys that it sees."""
    q, k, v = (np.asarray(x, F64) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    before, after = (INF if reach is None else reach for reach in window or (None, None))
    bias = 0.0 if mask is None else np.where(mask, 0.0, -INF) if mask.dtype == bool else mask.astype(F64)
    bias = np.broadcast_to(bias, (*q.shape[:3], keys))
    out, lse = np.zeros(q.shape), np.full(q.shape[:3], -INF)
    for b, h, i in np.ndindex(q.shape[:3]):
        ahead = np.arange(keys) - (i + keys - queries)
        seen = (-before <= ahead) & (ahead <= (0 if is_causal else after)) & (bias[b, h, i] > -INF)
        if seen.any():
            scores = k[b, h, seen] @ q[b, h, i] * (q.shape[3] ** -0.5 if scale is None else scale)
            scores += bias[b, h, i, seen]
            lse[b, h, i] = np.logaddexp.reduce(scores)
            out[b, h, i] = np.exp(scores - lse[b, h, i]) @ v[b, h, seen]
    return out, lse


def rotated(x, positions, theta=10000.0):
    """Rotary embedding of [B,T,H,D] as a product of complex numbers."""
    x, half = np.asarray(x, F64), x.shape[3] // 2
    angles = np.asarray(positions)[..., None, None] / theta ** (np.arange(0, 2 * half, 2) / (2 * half))
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=3)


def random_qkv(batch, heads, kv_heads, queries, keys, dim=DIM, dtype=BF16, seed=0):
    k, v = (normal((batch, kv_heads, keys, dim), dtype, 3 * seed + n) for n in (1, 2))
    return normal((batch, heads, queries, dim), dtype, 3 * seed, scale=2.0), k, v


def along_first(values, dim=DIM, dtype=BF16):
    """[1,1,T,dim] with `values` in column 0, and zeros elsewhere."""
    x = np.zeros((1, 1, len(values), dim), dtype)
    x[0, 0, :, 0] = values
    return x


def filled(values, dim=DIM, dtype=BF16):
    """[1,1,T,dim] with each of `values` in all columns."""
    return np.array(values, dtype).reshape(1, 1, -1, 1).repeat(dim, axis=3)


def assert_tokens(result, values):
    """Each token of a result of one head is filled with its value, which has four decimals or is exact."""
    wanted = np.broadcast_to(np.array(values, F64)[:, None], result.shape)
    np.testing.assert_allclose(fetch(result), wanted, rtol=flash_tolerance(result.dtype), atol=5e-5)


def assert_near(result, expected, tolerance=None):
    """The largest error is within `tolerance` of the largest finite value; NaNs and infinities match."""
    tolerance = flash_tolerance(result.dtype) if tolerance is None else tolerance
    largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    np.testing.assert_allclose(fetch(result), expected, rtol=0, atol=tolerance * largest, strict=True)


def assert_lse(result, expected):
    """An error in a logarithm matters by its size, not by its share."""
    assert result.dtype == np.float32
    np.testing.assert_allclose(fetch(result), expected, rtol=1e-5, atol=1e-5, strict=True)

"""What the tests of the recurrence share."""

import numpy as np
from array_helpers import fetch, put

from cuspear.dtypes import F32, F64

DIM = 16  # The tuned head size. Most tests keep to it, and so share compiled kernels.
LAYOUTS = ["bthd", "bhdt"]


def in_layout(x, layout):
    """A view in `layout` of gates or data whose axes are [B,T,H] or [B,T,H,D]."""
    return x if layout == "bthd" else x.transpose(0, *range(2, x.ndim), 1)


def random_inputs(shape, dtype=F32, seed=0):
    """Host a, u and dy for u [B,T,H,D]. Gates are near 1, where a wrong window shows."""
    rng = np.random.default_rng(seed)
    a, (u, dy) = rng.uniform(0.8, 1, shape[:3]), rng.standard_normal((2, *shape))
    return a.astype(dtype), u.astype(dtype), dy.astype(dtype)


def gates(device, values, dtype=F32):
    """[1,T,1] from a value for each token."""
    return put(device, np.reshape(values, (1, -1, 1)), dtype)


def tokens(device, values, dtype=F32):
    """[1,T,1,DIM] from a value for each token."""
    return put(device, np.reshape(values, (1, -1, 1, 1)).repeat(DIM, axis=3), dtype)


def assert_tokens(result, expected):
    """Every channel of each token has the expected value."""
    got = fetch(result)
    assert got.shape[:2] == (1, len(expected))
    np.testing.assert_array_equal(
        np.moveaxis(got, 1, -1), np.broadcast_to(expected, np.moveaxis(got, 1, -1).shape)
    )


def window_sum(a, u, passes=2):
    """The definition, sharing nothing with the reference: y_t = sum over s of a_{s+1} * ... * a_t * u_s."""
    a, u = a.astype(F64), u.astype(F64)
    y = np.zeros_like(u)
    for t in range(u.shape[1]):
        decay = np.ones_like(a[:, t])
        for s in reversed(range(max(0, 16 * (t // 16 - passes + 1)), t + 1)):
            y[:, t] += decay[..., None] * u[:, s]
            decay = decay * a[:, s]
    return y

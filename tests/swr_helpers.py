"""What the tests of the recurrence, its layer and the array tools share.

Test data is made on the host and written with the library's own copy, so CuPy never has to compile a kernel.
"""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import cuspear as cs
from cuspear.dtypes import F32, F64
from cuspear.ops.dispatch import copy
from cuspear.runtime import libraries, memory

DATA = Path(__file__).parent / "data"
DIM = 16  # The tuned head size. Most tests keep to it, and so share compiled kernels.
LAYOUTS = ["bthd", "bhdt"]


def fetch(array):
    """A NumPy copy in float64, which holds every value of the other types."""
    return cs.asnumpy(array).astype(F64)


def put(device, values, dtype=None):
    """A new row-major array on `device`."""
    return cs.asarray(np.array(values, order="C"), dtype=dtype, device=device)


def overwrite(target, values):
    copy(put(memory.device_of(target), np.broadcast_to(values, target.shape), target.dtype), out=target)


def strided(data, device, values):
    """`values` in a buffer of NaN, with its axes stored in any order, with gaps or backwards."""
    order = data.draw(st.permutations(range(values.ndim)))
    stored = values.transpose(order)
    steps = [data.draw(st.sampled_from([1, 1, 2, -1])) for _ in order]
    start = data.draw(st.integers(0, 1))
    shape = [start + n * abs(step) for n, step in zip(stored.shape, steps, strict=True)]
    host = np.full(shape, np.nan, values.dtype)
    inside, stepped = (slice(start, None),) * values.ndim, tuple(slice(None, None, step) for step in steps)
    host[inside][stepped] = stored
    return put(device, host)[inside][stepped].transpose(np.argsort(order).tolist())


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


def assert_same(result, expected):
    np.testing.assert_array_equal(fetch(result), fetch(expected), strict=True)


def assert_same_state(state, expected):
    for got, wanted in zip(state.arrays(), expected.arrays(), strict=True):
        assert_same(got, wanted)


def assert_close(result, expected, tolerance, what=""):
    """The largest error is within `tolerance` of the largest value."""
    got, wanted = fetch(result), fetch(expected)
    assert got.shape == wanted.shape, what
    assert np.abs(got - wanted).max(initial=0) <= tolerance * np.abs(wanted).max(initial=0), what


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


def numerical_gradient(loss, x, step=1e-6):
    """Central differences of `loss()` for each element of the float64 array `x`, which it reads."""
    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        original = x[index]
        x[index] = original + step
        above = loss()
        x[index] = original - step
        gradient[index] = (above - loss()) / (2 * step)
        x[index] = original
    return gradient


class Guarded:
    """A `view` that holds `values`, inside a buffer of NaN that reaches past both ends of every axis."""

    def __init__(self, device, values):
        margins = [1] * (values.ndim - 1) + [16]
        self._inside = tuple(slice(m, m + n) for m, n in zip(margins, values.shape, strict=True))
        host = np.full([n + 2 * m for m, n in zip(margins, values.shape, strict=True)], np.nan, values.dtype)
        host[self._inside] = values
        self._buffer = put(device, host)
        self.view = self._buffer[self._inside]

    def assert_untouched_outside(self):
        values = fetch(self._buffer)
        values[self._inside] = np.nan
        assert np.isnan(values).all()


@pytest.fixture
def large_gpu():
    """For arrays of over 2^31 elements. Their memory goes back to the driver afterwards."""
    if cs.device_info().memory_bytes < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    yield
    libraries.cupy().get_default_memory_pool().free_all_blocks()

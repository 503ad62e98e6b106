"""Making, moving and comparing the arrays of any test.

Test data is made on the host and written with the library's own copy, so CuPy never has to compile a kernel.
"""

from pathlib import Path

import numpy as np
from hypothesis import strategies as st

import cuspear as cs
from cuspear.dtypes import F64
from cuspear.ops.dispatch import copy
from cuspear.runtime import memory

DATA = Path(__file__).parent / "data"


def fetch(array):
    """A NumPy copy in float64, which holds every value of the other types."""
    return cs.asnumpy(array).astype(F64)


def put(device, values, dtype=None):
    """A new row-major array on `device`."""
    return cs.asarray(np.array(values, order="C"), dtype=dtype, device=device)


def draw(*shape, dtype=F64, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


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


def assert_same(result, expected):
    np.testing.assert_array_equal(fetch(result), fetch(expected), strict=True)


def signed_values(array):
    """The values and their signs, which tell -0 from 0. All NaNs are alike."""
    values = fetch(array)
    return np.stack([values, np.signbit(values) & ~np.isnan(values)])


def assert_same_state(state, expected):
    for got, wanted in zip(state.arrays(), expected.arrays(), strict=True):
        assert_same(got, wanted)


def assert_close(result, expected, tolerance, what=""):
    """The largest error is within `tolerance` of the largest value."""
    got, wanted = fetch(result), fetch(expected)
    assert got.shape == wanted.shape, what
    assert np.abs(got - wanted).max(initial=0) <= tolerance * np.abs(wanted).max(initial=0), what


def relative_error(result, expected):
    """The largest error over the largest value."""
    got, wanted = fetch(result), fetch(expected)
    assert got.shape == wanted.shape
    return np.abs(got - wanted).max() / np.abs(wanted).max()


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


def assert_differentiates(loss, pairs):
    """For each (array, gradient): nudging any one element of the array changes `loss()` as that one says."""
    for array, gradient in pairs:
        assert_close(gradient, numerical_gradient(loss, array), 1e-6)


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

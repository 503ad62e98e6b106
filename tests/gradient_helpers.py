"""What the tests of gradients share."""

import numpy as np

import cuspear as cs
from cuspear.dtypes import F64


def wide(x):
    return cs.asnumpy(x, dtype=F64)


def draw(*shape, dtype=F64, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def put(x, device, dtype=None):
    return cs.asarray(np.array(x), dtype=dtype, device=device)


def assert_near(got, want, tolerance):
    """The largest error is within `tolerance` of the largest value."""
    got, want = wide(got), wide(want)
    assert got.shape == want.shape
    assert np.abs(got - want).max(initial=0) <= tolerance * np.abs(want).max(initial=0)


def assert_differentiates(loss, pairs, step=1e-6):
    """For each (array, gradient): nudging any one element of the array changes `loss()` as that one says."""
    for array, gradient in pairs:
        slopes = np.empty(array.shape)
        for index in np.ndindex(array.shape):
            kept = array[index]
            array[index] = kept + step
            above = loss()
            array[index] = kept - step
            slopes[index] = (above - loss()) / (2 * step)
            array[index] = kept
        assert_near(gradient, slopes, 1e-6)

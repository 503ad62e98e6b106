"""cs.State: rows, views, copies and nesting."""

import numpy as np
import pytest
from array_helpers import assert_same, assert_same_state, fetch, put

import cuspear as cs
from cuspear.dtypes import F32, I32


@pytest.fixture
def state(device):
    """Four rows, where every value of row i is i + 1."""

    def inner():
        return cs.State(sums=put(device, np.outer([1, 2, 3, 4], np.ones(8)), F32))

    return cs.State(position=put(device, [1, 2, 3, 4], I32), first=inner(), layers=[inner(), inner()])


def assert_rows(state, expected):
    arrays = [state.position, state.first.sums, *(layer.sums for layer in state.layers)]
    assert len(state) == len(expected)
    for array in arrays:
        assert_same(fetch(array).T, np.broadcast_to(expected, array.shape[::-1]))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [(None, [0, 0, 0, 0]), ([3, 1], [1, 0, 3, 0]), (np.array([0]), [0, 2, 3, 4]), ([], [1, 2, 3, 4])],
)
def test_reset_clears_the_given_rows_at_every_depth(state, rows, expected):
    state.reset(rows)
    assert_rows(state, expected)


@pytest.mark.parametrize(
    ("rows", "error"),
    [([0, 4], ValueError), ([0, -1], ValueError), ([0, 1.0], TypeError), ([True], TypeError), (1, TypeError)],
)
def test_reset_with_a_bad_row_clears_none(state, rows, error):
    with pytest.raises(error, match=r"State\.reset: .*rows must be"):
        state.reset(rows)
    assert_rows(state, [1, 2, 3, 4])


def test_slices_write_through(state):
    assert_rows(state[1:3], [2, 3])
    state[1:3].reset([1])
    assert_rows(state, [1, 2, 0, 4])
    state[::3].reset()
    assert_rows(state, [0, 2, 0, 0])


@pytest.mark.parametrize("index", [1, [0, 2]])
def test_indexing_that_would_copy_or_drop_the_rows_is_refused(index):
    with pytest.raises(TypeError, match="takes a slice of rows"):
        cs.swr_state(4, 1, device="cpu")[index]


def test_copy_is_independent(state):
    duplicate = state.copy()
    state.reset()
    assert_rows(duplicate, [1, 2, 3, 4])


def test_a_strided_view_streams_in_place_and_reset_starts_afresh(device):
    a, u = put(device, np.ones((2, 5, 1)), F32), put(device, np.ones((2, 5, 1, 16)), F32)
    state = cs.swr_state(3, 1, device=device)
    cs.swr(a, u, state=state[::2])
    assert_same(state.position, [5, 0, 5])
    assert_same(fetch(state.sums)[:, 0, 0, 0], [5, 0, 5])
    state.reset([0, 2])
    assert_same_state(state, cs.swr_state(3, 1, device=device))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"x": np.zeros(2), "y": np.zeros(3)}, ValueError, "the same number of rows"),
        ({"x": np.zeros(())}, ValueError, "the same number of rows"),
        ({}, ValueError, "needs arrays"),
        ({"x": 3}, TypeError, "x must be a NumPy, CuPy or other DLPack array"),
        ({"copy": np.zeros(2)}, ValueError, "cannot be called copy"),
    ],
)
def test_bad_fields_are_refused(fields, error, message):
    with pytest.raises(error, match=message):
        cs.State(**fields)


def test_repr_shows_shapes():
    nested = cs.State(layers=[cs.swr_state(3, 4, device="cpu")])
    assert repr(nested) == "State(layers=[State(sums=float32[3, 2, 4, 16] on cpu, position=int32[3] on cpu)])"

"""Rotary embedding: worked values, far positions, views, and what it refuses."""

import numpy as np
import pytest
from array_helpers import assert_differentiates, draw
from attention_helpers import assert_near, rotated
from gemm_helpers import LAYOUTS, Place, normal
from hypothesis import given, settings, strategies as st

import cuspear as cs
from cuspear.dtypes import BF16, F32
from cuspear.testing.case import ROUNDED_ONCE


def test_a_column_pairs_with_the_one_half_a_head_away(device):
    x = Place(device).put(np.array([1, 2, 0, 0], F32).reshape(1, 1, 1, 4))
    wanted = np.array([np.cos(3), 2 * np.cos(0.3), np.sin(3), 2 * np.sin(0.3)])
    assert_near(cs.rope(x, [[3]], theta=100)[0, 0, 0], wanted, 1e-6)


@pytest.mark.parametrize("theta", [10000.0, 500000.0])
def test_angles_are_accurate_at_any_position(device, theta):
    positions = [0, 1, 131071, 131072, 10**7 + 1, 2**31 - 1, -(2**31)]
    x = normal((2, len(positions), 2, 128), F32)
    assert_near(cs.rope(Place(device).put(x), positions, theta=theta), rotated(x, positions, theta), 2e-6)


@settings(max_examples=25)
@given(
    size=st.tuples(
        st.integers(0, 3), st.integers(0, 70), st.integers(0, 20), st.sampled_from([2, 16, 80, 8192])
    ),
    rows=st.sampled_from(["each", "one", "none"]),
)
def test_any_size_follows_the_formula(device, size, rows):
    batch, tokens, heads, dim = size
    x = normal((batch, tokens, min(heads, 1) if dim > 256 else heads, dim))
    shape = {"each": (batch, tokens), "one": (1, tokens), "none": (tokens,)}[rows]
    positions, put = np.random.default_rng(0).integers(0, 200000, shape, np.int32), Place(device).put
    assert_near(cs.rope(put(x), put(positions)), rotated(x, positions), ROUNDED_ONCE[BF16])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_view_is_read_and_written(device, layout):
    place, x, positions = Place(device), normal((2, 17, 3, 64)), np.arange(34, dtype=np.int32).reshape(2, 17)
    wanted = cs.asnumpy(cs.rope(place.put(x), positions), dtype=BF16)
    views = place.view(x, layout), place.view(positions, layout)
    place.check_writes(lambda out: cs.rope(*views, out=out), wanted, layout)


def test_out_may_be_the_input(device):
    x = normal((1, 40, 3, 64), F32)
    placed = Place(device).put(x)
    assert_near(cs.rope(placed, range(40), out=placed), rotated(x, range(40)))


def test_the_gradient_follows_finite_differences():
    x, dy, positions = draw(2, 3, 2, 4), draw(2, 3, 2, 4, seed=1), [7, -(2**31), 131072]
    dx = cs.rope_vjp(x, positions, theta=50)[1](dy).x
    assert_differentiates(lambda: (cs.rope(x, positions, theta=50) * dy).sum(), [(x, dx)])


def test_the_pullback_turns_back_even_if_out_was_the_input(device):
    x = normal((1, 40, 3, 64), F32)
    placed = Place(device).put(x)
    y, pullback = cs.rope_vjp(placed, range(40), out=placed)
    assert_near(pullback(y).x, x.astype(float))


X = np.zeros((2, 3, 1, 4), F32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"x must have shape \[B, T, H, D\]"),
        ({"x": X[..., :3]}, ValueError, "the head dim of x must be even"),
        ({"x": np.zeros((2, 3, 1, 8194), F32)}, ValueError, "the head dim of x .* at most 8192"),
        ({"positions": None}, TypeError, "positions must be an array"),
        ({"positions": [0, 1]}, ValueError, r"positions must have shape \[2, 3\], got \[2\]"),
        ({"positions": [0.0, 1.0, 2.0]}, TypeError, "positions must hold integers"),
        ({"positions": [0, 1, 2**31]}, ValueError, "positions must fit in int32"),
        ({"theta": 0}, ValueError, "theta must be positive"),
        ({"theta": None}, TypeError, "theta must be a real number"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, error, message):
    with pytest.raises(error, match=f"^rope: {message}"):
        cs.rope(**{"x": X, "positions": [0, 1, 2], **changes})

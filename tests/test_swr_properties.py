"""swr on drawn shapes, strides, packings and chunkings."""

from itertools import pairwise

import numpy as np
from array_helpers import assert_close, assert_same, assert_same_state, fetch, put, strided
from hypothesis import given, strategies as st
from swr_helpers import LAYOUTS, in_layout, random_inputs, window_sum

import cuspear as cs
from cuspear.dtypes import F32, F64
from cuspear.testing.case import ROUNDED_ONCE

# Each type and head size is another set of kernels to compile, so these keep to float32 and two sizes.
TOLERANCE = ROUNDED_ONCE[F32]
dims = st.sampled_from([16, 3])
heads = st.integers(1, 5)
lengths = st.sampled_from([0, 1, 15, 16, 17, 32]) | st.integers(0, 150)
layouts = st.sampled_from(LAYOUTS)
passes = st.sampled_from([2, 1])


def assert_gradients(grads, a, u, dy, layout="bthd", **options):
    """Against the oracle. A gate's gradient is a sum whose terms can cancel, so they set its scale."""
    a, u, dy = (x.astype(F64) for x in (a, u, dy))
    expected = cs.swr_vjp(a, u, **options)[1](dy)
    scale = cs.swr_vjp(a, np.abs(u), **options)[1](np.abs(dy)).a
    assert_close(grads.u, in_layout(expected.u, layout), TOLERANCE)
    assert (
        np.abs(fetch(grads.a) - in_layout(expected.a, layout)) <= TOLERANCE * in_layout(scale, layout)
    ).all()


@given(st.tuples(st.integers(1, 3), lengths, heads, dims), layouts, passes)
def test_any_shape_matches_the_definition(device, shape, layout, passes):
    a, u, dy = random_inputs(shape)
    y, pullback = cs.swr_vjp(
        *(put(device, in_layout(x, layout)) for x in (a, u)), layout=layout, passes=passes
    )
    assert_close(y, in_layout(window_sum(a, u, passes), layout), TOLERANCE)
    assert_gradients(pullback(put(device, in_layout(dy, layout))), a, u, dy, layout, passes=passes)


@given(st.tuples(st.integers(1, 2), st.integers(1, 50), st.integers(1, 3), dims), st.data())
def test_any_strides_match_the_definition(device, shape, data):
    a, u, dy = random_inputs(shape)
    out = strided(data, device, np.full(shape, np.nan, F32))
    _, pullback = cs.swr_vjp(strided(data, device, a), strided(data, device, u), out=out)
    assert_close(out, window_sum(a, u), TOLERANCE)
    assert_gradients(pullback(strided(data, device, dy)), a, u, dy)


@given(st.lists(lengths, min_size=1, max_size=6), st.integers(0, 20), heads, dims, layouts, passes)
def test_any_packing_matches_separate_sequences(device, sizes, unowned, heads, dim, layout, passes):
    bounds = np.cumsum([0, *sizes])
    a, u, dy = random_inputs((1, bounds[-1] + unowned, heads, dim))
    expected = np.zeros(u.shape), np.zeros(a.shape), np.zeros(u.shape)
    for start, end in pairwise(bounds):
        part = np.s_[:, start:end]
        y, pullback = cs.swr_vjp(a[part].astype(F64), u[part].astype(F64), passes=passes)
        for whole, piece in zip(expected, (y, *pullback(dy[part])), strict=True):
            whole[part] = piece

    a, u, dy = (put(device, in_layout(x, layout)) for x in (a, u, dy))
    y, pullback = cs.swr_vjp(a, u, layout=layout, passes=passes, cu_seqlens=bounds)
    for result, wanted in zip((y, *pullback(dy)), expected, strict=True):
        assert_close(result, in_layout(wanted, layout), TOLERANCE)


@given(st.lists(lengths, min_size=1, max_size=5), heads, dims, layouts, passes)
def test_any_chunking_gives_the_same_bits(device, sizes, heads, dim, layout, passes):
    a, u, _ = random_inputs((2, sum(sizes), heads, dim))

    def run(part, state):
        inputs = (put(device, in_layout(x[:, part], layout)) for x in (a, u))
        return cs.swr(*inputs, layout=layout, passes=passes, state=state)

    at_once, in_chunks = (cs.swr_state(2, heads, dim, device=device) for _ in range(2))
    whole = run(np.s_[:], at_once)
    chunks = [fetch(run(slice(*edges), in_chunks)) for edges in pairwise(np.cumsum([0, *sizes]))]
    assert_same(np.concatenate(chunks, axis=layout.index("t")), whole)
    assert_same(run(np.s_[:], None), whole)
    assert_same_state(in_chunks, at_once)


@given(st.lists(st.tuples(lengths, lengths), min_size=1, max_size=4), st.integers(1, 20), passes)
def test_rows_at_different_positions_advance_independently(device, prompts, steps, passes):
    """Each row is prefilled through its own view, then all are extended packed, then all as a batch."""
    rows = len(prompts)
    a, u, _ = random_inputs((rows, max(map(sum, prompts)) + steps, 2, 16))
    expected = window_sum(a, u, passes)
    state = cs.swr_state(rows, 2, device=device)

    def check(select, **options):
        y = cs.swr(put(device, select(a)), put(device, select(u)), passes=passes, **options)
        assert_close(y, select(expected), TOLERANCE)

    for row, (first, _) in enumerate(prompts):
        check(lambda x, part=np.s_[row : row + 1, :first]: x[part], state=state[row : row + 1])
    check(
        lambda x: np.concatenate([x[row, n : n + more] for row, (n, more) in enumerate(prompts)])[None],
        state=state,
        cu_seqlens=np.cumsum([0, *(more for _, more in prompts)]),
    )
    check(lambda x: np.stack([x[row, n : n + steps] for row, n in enumerate(map(sum, prompts))]), state=state)

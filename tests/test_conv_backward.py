"""The gradients of the convolution: worked values, states, packing, views and refusals."""

from itertools import pairwise

import numpy as np
import pytest
from array_helpers import assert_close, assert_differentiates, draw, fetch, put
from gemm_helpers import LAYOUTS, Place
from hypothesis import given, settings, strategies as st

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32
from cuspear.testing.case import ROUNDED_ONCE

NAN = np.nan


def one_channel(device, x, taps, dy, *, dfinal=None, state=None, **options):
    """The gradients as flat lists, from a value for each token and a row of taps for each state."""
    x, dy = (put(device, np.reshape(values, (1, -1, 1)), F32) for values in (x, dy))
    state, dfinal = (rows and put(device, np.array(rows)[:, None], F32) for rows in (state, dfinal))
    d = cs.causal_conv1d_vjp(x, put(device, [taps], F32), state=state, **options)[1](dy, dfinal)
    return d._make(None if array is None else fetch(array).ravel().tolist() for array in d)


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize(("batch", "cu_seqlens"), [(2, None), (1, [0, 0, 1, 6])])
def test_the_gradients_follow_finite_differences(width, batch, cu_seqlens):
    inputs = draw(batch, 7, 2), draw(2, width), draw(2), draw(3 if cu_seqlens else batch, 2, width - 1)
    dy, dfinal = draw(batch, 7, 2, seed=1), draw(*inputs[3].shape, seed=1)
    options = {"activation": "silu", "cu_seqlens": cu_seqlens}

    def loss():
        state = inputs[3].copy()
        return (cs.causal_conv1d(*inputs[:3], state=state, **options) * dy).sum() + (state * dfinal).sum()

    gradients = cs.causal_conv1d_vjp(*inputs[:3], state=inputs[3].copy(), **options)[1](dy, dfinal)
    assert_differentiates(loss, zip(inputs, gradients, strict=True))


def test_a_chunk_shorter_than_the_kernel_passes_the_states_gradient_on(device):
    d = one_channel(device, [10], [1, 1, 1, 1], [0], state=[[1, 2, 3]], dfinal=[[1, 2, 3]])
    assert (d.x, d.state, d.weight, d.bias) == ([3], [0, 1, 2], [0, 0, 0, 0], None)


def test_the_pullback_uses_the_state_on_entry(device):
    assert one_channel(device, [10], [1, 1, 1, 1], [1], state=[[1, 2, 3]]).weight == [1, 2, 3, 10]


def test_silu_does_not_overflow(device):
    assert one_channel(device, [-100, 100], [0, 1], [1, 1], activation="silu").x == pytest.approx([0, 1])


def test_the_weights_gradient_is_summed_in_float32(device):
    x = put(device, np.ones((1, 4096, 8)), BF16)
    dweight = cs.causal_conv1d_vjp(x, put(device, np.ones((8, 4)), F32))[1](x).weight
    assert dweight.dtype == F32 and fetch(dweight).tolist() == [[4093, 4094, 4095, 4096]] * 8


def test_the_taps_meet_later_tokens_in_reverse(device):
    d = one_channel(device, [1, 0, 0, 0, 0], [1, 2, 3, 4], [0, 0, 0, 1, 0])
    assert (d.x, d.weight) == ([1, 2, 3, 4, 0], [1, 0, 0, 0])


def test_empty_sequences_pass_their_gradient_through(device):
    states = {"state": [[9], [8], [7], [6]], "dfinal": [[10], [20], [30], [40]]}
    d = one_channel(device, [1, 2, 5], [1, 1], [1, 1, 1], cu_seqlens=[0, 0, 2, 2, 3], **states)
    assert (d.x, d.state, d.weight) == ([2, 21, 41], [10, 1, 30, 1], [15, 8])


def test_tokens_after_the_last_sequence_are_not_used(device):
    d = one_channel(device, [1, 2, NAN], [1, 1], [1, 1, NAN], cu_seqlens=[0, 2])
    assert (d.x, d.weight) == ([2, 1, 0], [1, 3])


@pytest.mark.parametrize("clean", [slice(0, 2), slice(2, 4)])
def test_nothing_leaks_across_documents(device, clean):
    values = np.full(4, NAN)
    values[clean] = [100, 300]
    d = one_channel(device, values, [1, 1], values, activation="silu", cu_seqlens=[0, 2, 4])
    assert d.x[clean] == [400, 300]


@pytest.mark.parametrize("width", [4, 9])
def test_runs_that_cross_sequences_give_the_bits_of_each_alone(device, width):
    edges = [0, 1, 3, 3, 20, 22, 70, 72, 90]
    x, dy = (draw(1, 99, 64, dtype=BF16, seed=seed) for seed in (0, 1))
    x[:, 2] = dy[:, 20] = dy[:, 70] = x[:, 90:] = dy[:, 90:] = NAN
    x, dy, weight = put(device, x), put(device, dy), put(device, draw(64, width, dtype=F32))

    def dx(part, **options):
        return fetch(cs.causal_conv1d_vjp(x[:, part], weight, activation="silu", **options)[1](dy[:, part]).x)

    packed = dx(slice(None), cu_seqlens=edges)
    for ends in pairwise(edges):
        np.testing.assert_array_equal(packed[:, slice(*ends)], dx(slice(*ends)))
    assert not packed[:, 90:].any()


@pytest.mark.cuda
@pytest.mark.parametrize("channels", [8, 128])
@pytest.mark.parametrize("offsets", [[1, 3], [0, 3, 2], [0, 400], [-5, 2], [300, 0, 300]], ids=str)
def test_malformed_offsets_on_the_gpu_stay_in_bounds(offsets, channels):
    buffer = np.full((1, 600, channels), NAN)
    buffer[:, 200:400] = 1
    x = put("cuda", buffer, BF16)[:, 200:400]
    weight = put("cuda", np.ones((channels, 4)), F32)
    pullback = cs.causal_conv1d_vjp(x, weight, cu_seqlens=put("cuda", offsets))[1]
    assert np.isfinite(fetch(pullback(x).weight)).all()


@settings(max_examples=20)
@given(batch=st.integers(0, 3), tokens=st.sampled_from([0, 1, 17, 60, 61, 62, 64, 125, 129]), data=st.data())
def test_any_length_follows_float64_and_has_the_bits_of_any_batch(device, batch, tokens, data):
    x, weight, dy = (
        draw(batch, tokens, 8, dtype=BF16),
        draw(8, 4, dtype=F32),
        draw(batch, tokens, 8, dtype=BF16, seed=1),
    )

    def gradients(place, rows):
        return cs.causal_conv1d_vjp(place(x[rows]), place(weight), activation="silu")[1](place(dy[rows]))

    got, wanted = gradients(lambda a: put(device, a), np.s_[:]), gradients(fetch, np.s_[:])
    assert_close(got.x, wanted.x, ROUNDED_ONCE[BF16])
    assert_close(got.weight, wanted.weight, ROUNDED_ONCE[F32])
    rows = slice(data.draw(st.integers(0, batch)), None)
    assert np.array_equal(fetch(gradients(lambda a: put(device, a), rows).x), fetch(got.x)[rows])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_view_is_read(device, layout):
    arrays, place = (
        (draw(2, 70, 8, dtype=BF16), draw(8, 4, dtype=F32), draw(2, 70, 8, dtype=BF16, seed=1)),
        Place(device),
    )
    x, weight, dy = (place.view(array, layout) for array in arrays)
    got, wanted = (
        cs.causal_conv1d_vjp(x, weight)[1](dy),
        cs.causal_conv1d_vjp(*map(fetch, arrays[:2]))[1](arrays[2]),
    )
    assert_close(got.x, wanted.x, ROUNDED_ONCE[BF16])
    assert_close(got.weight, wanted.weight, ROUNDED_ONCE[F32])


@pytest.mark.cuda
def test_offsets_past_two_billion_elements():
    x = cs.zeros((1, 524289, 4096), dtype=F16, device="cuda")
    x[0, -1] = 1
    d = cs.causal_conv1d_vjp(x, put("cuda", np.ones((4096, 2)), F32))[1](x)
    assert (fetch(d.x[0, -3:]).T == [0, 1, 1]).all() and (fetch(d.weight) == [0, 1]).all()


def test_bad_arguments_are_refused_by_name():
    x, weight = np.zeros((1, 3, 2), F32), np.zeros((2, 4), F32)
    with pytest.raises(ValueError, match=r"^causal_conv1d_vjp: out overlaps x"):
        cs.causal_conv1d_vjp(x, weight, out=x)
    pullback = cs.causal_conv1d_vjp(x, weight)[1]
    with pytest.raises(ValueError, match=r"^causal_conv1d_vjp: dy must have shape \[1, 3, 2\]"):
        pullback(x[:, :2])
    with pytest.raises(ValueError, match=r"^causal_conv1d_vjp: dstate .* needs a state"):
        pullback(x, x)
    with pytest.raises(ValueError, match=r"^causal_conv1d_vjp: dstate must have shape \[1, 2, 3\]"):
        cs.causal_conv1d_vjp(x, weight, state=np.zeros((1, 2, 3), F32))[1](x, x)

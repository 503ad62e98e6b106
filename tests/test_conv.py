"""causal_conv1d and causal_conv1d_planes: known values, edges, streaming, packing and refusals."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from array_helpers import Guarded, assert_close, assert_same, fetch, overwrite, put, signed_values, strided
from hypothesis import given, settings, strategies as st
from kda_helpers import NAN, in_chunks, offsets, random

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64, I32
from cuspear.runtime import libraries
from cuspear.runtime.target import Target
from cuspear.testing.case import ROUNDED_ONCE
from cuspear.testing.checker import check_case
from cuspear.testing.compilation import planned_launches
from cuspear.testing.families.conv import BIT_IDENTITY, lcg


def column(device, values):
    """[1,T,1] from a value for each token."""
    return put(device, np.reshape(values, (1, -1, 1)), F32)


def convolve(device, x, taps=(1, 1), **options):
    """One channel's outputs as a list."""
    x = column(device, x) if isinstance(x, list) else x
    return fetch(cs.causal_conv1d(x, put(device, [taps], F32), **options)).ravel().tolist()


def test_the_definition(device):
    x, weight, bias, past = (
        random((2, 40, 3)),
        random((3, 4), seed=1),
        random(3, seed=2),
        random((2, 3, 3), seed=3),
    )
    state = put(device, past)
    y = cs.causal_conv1d(*(put(device, a) for a in (x, weight, bias)), activation="silu", state=state)
    z = np.concatenate([past, x.mT], axis=2).astype(F64)
    sums = np.array([[np.correlate(row[c], weight[c]) + bias[c] for c in range(3)] for row in z]).mT
    assert_close(y, sums / (1 + np.exp(-sums)), ROUNDED_ONCE[F32])
    assert_same(state, x[:, -3:].mT)


def test_the_last_tap_meets_the_newest_token(device):
    assert convolve(device, [1, 0, 0, 0, 0], [1, 2, 3, 4]) == [4, 3, 2, 1, 0]
    state = cs.zeros((1, 1, 3), dtype=F32, device=device)
    assert [convolve(device, [x], [1, 2, 3, 4], state=state)[0] for x in (1, 0, 0, 0, 0)] == [4, 3, 2, 1, 0]


def test_a_chunk_shorter_than_the_kernel_keeps_old_slots(device):
    state = put(device, [[[1, 2, 3]]], F32)
    assert convolve(device, [10], [1, 1, 1, 1], state=state) == [16]
    assert fetch(state).ravel().tolist() == [2, 3, 10]
    assert convolve(device, [20, 30], [1, 1, 1, 1], state=state) == [35, 63]
    assert fetch(state).ravel().tolist() == [10, 20, 30]


def test_width_one_has_an_empty_state(device):
    assert convolve(device, [1, 2], [2], state=cs.zeros((1, 1, 0), dtype=F32, device=device)) == [2, 4]


def test_silu_does_not_overflow(device):
    assert convolve(device, [-100, 100], [0, 1], activation="silu") == pytest.approx([0, 100], abs=1e-30)


def test_misaligned_strided_reversed_and_broadcast_views(device):
    b = column(device, range(8))
    assert convolve(device, b[:, 1:5]) == [1, 3, 5, 7]
    assert convolve(device, b[:, ::2]) == [0, 2, 6, 10]
    assert convolve(device, b[:, 3::-1]) == [3, 5, 3, 1]
    assert convolve(device, np.broadcast_to(b[:, 2:3], (1, 4, 1))) == [2, 4, 4, 4]


@pytest.mark.parametrize("length", [1, 17, 63, 65, 129])
def test_nothing_is_touched_around_the_arrays(device, length):
    x, weight, past = random((2, length, 16), BF16), random((16, 4), BF16), random((2, 16, 3))
    inputs, out, state = Guarded(device, x), Guarded(device, np.full_like(x, NAN)), Guarded(device, past)
    assert cs.causal_conv1d(inputs.view, put(device, weight), state=state.view, out=out.view) is out.view
    expected = cs.causal_conv1d(x.astype(F64), weight.astype(F64), state=past)
    assert_close(out.view, expected, ROUNDED_ONCE[BF16])
    assert_same(state.view, past)
    out.assert_untouched_outside()
    state.assert_untouched_outside()


def test_empty_arrays_leave_the_state_alone(device):
    weight, state = put(device, [[1, 1]], F32), put(device, [[[9]]], F32)
    nothing = cs.zeros((1, 0, 1), dtype=F32, device=device)
    assert cs.causal_conv1d(nothing, weight, state=state).shape == (1, 0, 1)
    assert cs.causal_conv1d(nothing, weight, state=state, cu_seqlens=[0, 0]).shape == (1, 0, 1)
    assert cs.causal_conv1d(column(device, [1])[:0], weight, state=state[:0]).shape == (0, 1, 1)
    assert fetch(state).item() == 9


def test_empty_sequences_keep_their_rows(device):
    state = put(device, np.reshape([9, 8, 7, 6], (4, 1, 1)), F32)
    assert convolve(device, [1, 2, 5], state=state, cu_seqlens=[0, 0, 2, 2, 3]) == [9, 3, 11]
    assert fetch(state).ravel().tolist() == [9, 2, 7, 5]


def test_tokens_past_the_last_sequence_give_zero(device):
    assert convolve(device, [1, 2, NAN], cu_seqlens=[0, 2]) == [1, 3, 0]
    assert convolve(device, [NAN] * 40, cu_seqlens=[0]) == [0] * 40
    assert convolve(device, [NAN], cu_seqlens=[0, 0]) == [0]


def test_nothing_leaks_between_sequences(device):
    assert convolve(device, [NAN, NAN, 1, 3], cu_seqlens=[0, 2, 4])[2:] == [1, 4]
    assert convolve(device, [1, 3, NAN, NAN], cu_seqlens=[0, 2, 4])[:2] == [1, 4]


@pytest.mark.parametrize("cu_seqlens", [[1, 3], [0, 3, 2], [0, 4], [-70, 2**31 - 1, 1]])
def test_malformed_offsets(device, cu_seqlens):
    with pytest.raises(ValueError, match="cu_seqlens must start with 0"):
        convolve(device, [1, 2, 3], cu_seqlens=cu_seqlens)
    if device != "cpu":  # On the device they are not read by the host, and must only stay in bounds.
        x, out = (Guarded(device, np.ones((1, 3, 1), F32)) for _ in range(2))
        assert np.isfinite(
            convolve(device, x.view, cu_seqlens=put(device, cu_seqlens, I32), out=out.view)
        ).all()
        out.assert_untouched_outside()


def test_offsets_are_read_anew_by_each_call_and_replay(device):
    x, weight = column(device, [1, 2, 3, 4]), put(device, [[1, 1]], F32)
    cu_seqlens = put(device, [0, 2, 4], np.int64)
    graph = cs.capture(cs.causal_conv1d, x, weight, cu_seqlens=cu_seqlens)
    for edges, expected in ([0, 2, 4], [1, 3, 3, 7]), ([0, 1, 4], [1, 2, 5, 7]):
        overwrite(cu_seqlens, edges)
        assert convolve(device, x, cu_seqlens=cu_seqlens) == expected
        assert fetch(graph(x, weight)).ravel().tolist() == expected


def test_capture_does_not_advance_the_state(device):
    state, weight = cs.zeros((1, 1, 1), dtype=F32, device=device), put(device, [[1, 1]], F32)
    step = cs.capture(cs.causal_conv1d, column(device, [7]), weight=weight, state=state)
    assert [fetch(step(column(device, [x]))).item() for x in (1, 2)] == [1, 3]


def test_out_may_be_an_input(device):
    x, state = column(device, range(100)), cs.zeros((1, 1, 1), dtype=F32, device=device)
    expected = [0, *range(1, 198, 2)]
    assert convolve(device, x, state=state, out=x) == expected
    assert fetch(state).item() == 99

    first, second = column(device, range(100)), column(device, [1] * 100)
    cs.causal_conv1d_planes([first, second], put(device, [[1, 1]] * 2, F32), out=[second, first])
    assert fetch(second).ravel().tolist() == expected
    assert fetch(first).ravel().tolist() == [1] + [2] * 99


@pytest.mark.parametrize("widths", [(8,), (8, 0, 24), (3, 5)])
def test_planes_equal_separate_calls(device, widths):
    x, weight = put(device, random((2, 21, sum(widths)), BF16)), put(device, random((sum(widths), 4), BF16))
    ranges = [slice(*ends) for ends in pairwise(np.cumsum([0, *widths]).tolist())]
    xs, out = [x[..., r] for r in ranges], [cs.zeros((2, 21, width), device=device) for width in widths]
    fresh = cs.causal_conv1d_planes(xs, weight, activation="silu")
    written = cs.causal_conv1d_planes(xs, weight, activation="silu", out=out)
    assert isinstance(fresh, tuple)
    for r, y, returned, given_array in zip(ranges, fresh, written, out, strict=True):
        assert returned is given_array
        assert_same(y, cs.causal_conv1d(x[..., r], weight[r], activation="silu"))
        assert_same(returned, y)


def test_bits_depend_on_neither_the_batch_nor_the_future(device):
    x, weight = random((64, 64, 16), BF16), put(device, random((16, 4), BF16))
    together = fetch(cs.causal_conv1d(put(device, x), weight, activation="silu"))
    x[:, 5:] = NAN
    alone = cs.causal_conv1d(put(device, x[37:38]), weight, activation="silu")
    assert_same(alone[:, :5], together[37:38, :5])


@pytest.mark.parametrize("tokens", [64, 131])
def test_either_layout_gives_the_same_bits(device, tokens):
    x, weight = random((2, tokens, 40), BF16), put(device, random((40, 4), BF16))
    expected = cs.causal_conv1d(put(device, x), weight, activation="silu")
    by_channel = x.swapaxes(1, 2).copy()
    source, out = Guarded(device, by_channel), Guarded(device, np.full_like(by_channel, NAN))
    cs.causal_conv1d(source.view.swapaxes(1, 2), weight, activation="silu", out=out.view.swapaxes(1, 2))
    assert_same(out.view.swapaxes(1, 2), expected)
    out.assert_untouched_outside()


def test_runs_that_cross_sequences_give_the_bits_of_each_alone(device):
    edges = [0, 1, 3, 3, 15, 17, 40, 42, 48]
    x, weight = random((1, 55, 128), BF16), put(device, random((128, 4), BF16))
    x[:, 2] = x[:, 16] = x[:, 40] = x[:, 48:] = NAN
    x = put(device, x)
    packed = cs.causal_conv1d(x, weight, activation="silu", cu_seqlens=edges)
    alone = in_chunks(lambda part: cs.causal_conv1d(x[:, part], weight, activation="silu"), edges)
    np.testing.assert_array_equal(fetch(packed)[:, :48], alone)
    assert not fetch(packed)[:, 48:].any()


@pytest.mark.cuda
def test_a_bias_of_minus_zero_gives_one_sign_in_any_batch():
    x, weight = put("cuda", np.full((1, 48, 128), -0.0), BF16), put("cuda", np.ones((128, 4)), BF16)
    bias, edges = put("cuda", np.full(128, -0.0), BF16), list(range(0, 49, 3))
    packed = cs.causal_conv1d(x, weight, bias, cu_seqlens=edges)
    alone = cs.causal_conv1d(x[:, :3], weight, bias)
    np.testing.assert_array_equal(signed_values(packed[:, 3:6]), signed_values(alone))


def test_more_sequences_than_a_grid_axis_holds(device):
    x = (np.arange(70_000 * 2) % 251).reshape(-1, 2, 1).astype(F32)
    assert_same(cs.causal_conv1d(put(device, x), put(device, [[1, 1]], F32)), x.cumsum(axis=1))


@pytest.mark.cuda
@pytest.mark.usefixtures("large_gpu")
def test_offsets_past_32_bits():
    x = cs.zeros((1, 524289, 4096), dtype=F16, device="cuda")
    overwrite(x[:, -1], 1)
    y = cs.causal_conv1d(x, put("cuda", np.ones((4096, 2)), F16))
    assert_same(y[:, -40:], x[:, -40:])
    assert not fetch(y[:, :40]).any()


@pytest.mark.cuda
def test_work_goes_on_the_current_stream():
    weight, ones, x = put("cuda", [[1, 1]], F32), column("cuda", [1, 1, 1]), column("cuda", [0, 0, 0])
    slow = cs.zeros((4096, 4096), device="cuda")
    for _ in range(2):  # The second time nothing waits for the compiler.
        overwrite(x, 0)
        libraries.cupy().cuda.Device().synchronize()
        stream = libraries.cupy().cuda.Stream(non_blocking=True)
        with cs.stream(stream):
            cs.gemm(slow, slow)
            cs.causal_conv1d(ones, weight[:, :1], out=x)
            y = cs.causal_conv1d(x, weight)
        stream.synchronize()
        assert fetch(y).ravel().tolist() == [1, 2, 2]


@settings(max_examples=25)
@given(st.data(), st.sampled_from([2, 4, 9]), st.integers(0, 70))
def test_any_split_into_calls_gives_the_same_bits(device, data, width, tokens):
    x, weight = put(device, random((2, tokens, 8), BF16)), put(device, random((8, width), BF16))
    whole, pieces = (put(device, random((2, 8, width - 1))) for _ in range(2))
    expected = cs.causal_conv1d(x, weight, activation="silu", state=whole)
    got = in_chunks(
        lambda part: cs.causal_conv1d(x[:, part], weight, activation="silu", state=pieces),
        offsets(data, tokens, 8),
    )
    assert_same(got, expected)
    assert_same(pieces, whole)


@settings(max_examples=25)
@given(st.data(), st.integers(0, 100))
def test_any_packing_and_strides(device, data, tokens):
    edges = offsets(data, tokens)
    x, weight, past = (
        random((1, tokens + 3, 3)),
        random((3, 4), seed=1),
        random((len(edges) - 1, 3, 3), seed=2),
    )
    state, out = strided(data, device, past), strided(data, device, np.full_like(x, NAN))
    cs.causal_conv1d(
        strided(data, device, x), strided(data, device, weight), state=state, cu_seqlens=edges, out=out
    )
    expected = np.zeros(x.shape)
    for row, (start, end) in enumerate(pairwise(edges)):
        expected[:, start:end] = cs.causal_conv1d(
            x[:, start:end].astype(F64), weight, state=past[row : row + 1]
        )
    assert_close(out, expected, ROUNDED_ONCE[F32])
    assert_same(state, past)


def test_the_bit_identity_case_draws_the_published_values_and_plans_its_launches():
    assert lcg(4, 0xC0FFEE, 0.7) == pytest.approx([0.6366191, 0.4673083, -0.2224327, -0.5203564], abs=1e-7)
    assert lcg(3, 0x51DE, 1.3) == pytest.approx([0.2574594, 0.9366978, 0.1437966], abs=1e-7)
    launches = planned_launches(BIT_IDENTITY, Target())
    assert len(launches) == BIT_IDENTITY.launches
    assert sum(launch.grid[1] == 3 for launch in launches) == 7


def test_the_bit_identity_case_notices_one_changed_bit():
    def run(**inputs):
        outputs = BIT_IDENTITY.run(**inputs)
        outputs["separate y1 3"] = np.nextafter(outputs["separate y1 3"], 9)
        return outputs

    (problem,) = check_case(replace(BIT_IDENTITY, run=run), device="cpu").problems
    assert "separate y1 3 and fused y1 3 have different bits" in problem


X, WEIGHT, STATE = np.ones((2, 5, 4), BF16), np.ones((4, 3), BF16), np.ones((2, 4, 2), F32)
REFUSALS = {
    r"x must have shape \[B, T, C\]": {"x": X[0]},
    "x must be .* got int32": {"x": X.astype(I32)},
    r"weight must have shape \[4, W\], got \[4, 1, 3\]": {"weight": WEIGHT[:, None]},
    "weight must be bfloat16 or float32, got float16": {"weight": WEIGHT.astype(F16)},
    "width W must be from 1 to 9, got 10": {"weight": np.ones((4, 10), BF16)},
    "width W must be from 1 to 9, got 0": {"weight": WEIGHT[:, :0]},
    r"bias must have shape \[4\]": {"bias": WEIGHT[0]},
    "activation must be None or 'silu', got 'gelu'": {"activation": "gelu"},
    r"state must have shape \[2, 4, 2\], got \[2, 4, 3\]": {"state": np.ones((2, 4, 3), F32)},
    "state is written in place": {"state": np.broadcast_to(STATE[:1], STATE.shape)},
    "cu_seqlens splits a batch of 1": {"cu_seqlens": [0, 5]},
    "out must be bfloat16": {"out": X.astype(F32)},
}


@pytest.mark.parametrize(("message", "change"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_refusals(message, change):
    state = 2 * STATE
    with pytest.raises((TypeError, ValueError), match=f"^causal_conv1d: .*{message}"):
        cs.causal_conv1d(**{"x": X, "weight": WEIGHT, "state": state} | change)
    assert (state == 2).all()


PLANES = [X[..., :1], X[..., 1:]]
PLANE_REFUSALS = {
    "xs must be a list or tuple": {"xs": X},
    "xs must hold 1 to 8 arrays, got 0": {"xs": []},
    "xs must hold 1 to 8 arrays, got 9": {"xs": [X] * 9},
    r"xs\[1\] must have shape \[2, 5, C\]": {"xs": [X[..., :1], X[:, 1:, 1:]]},
    r"xs\[1\] must be an array": {"xs": [X, None]},
    r"weight must have shape \[8, W\]": {"xs": [X, X]},
    "out must be a list or tuple of 2 arrays, got 1": {"out": [X]},
    r"out\[1\] must have shape \[2, 5, 3\]": {"out": [X[..., :1].copy(), X.copy()]},
    r"out\[0\] is written in place": {"out": [np.broadcast_to(x, x.shape) for x in PLANES]},
}


@pytest.mark.parametrize(("message", "change"), PLANE_REFUSALS.items(), ids=range(len(PLANE_REFUSALS)))
def test_refusals_of_planes(message, change):
    state = 2 * STATE
    with pytest.raises((TypeError, ValueError), match=f"^causal_conv1d_planes: .*{message}"):
        cs.causal_conv1d_planes(**{"xs": PLANES, "weight": WEIGHT, "state": state} | change)
    assert (state == 2).all()

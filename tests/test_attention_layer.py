"""nn.Attention: its formula, its names, and its KV cache."""

import itertools

import numpy as np
import pytest
from array_helpers import fetch
from attention_helpers import assert_near, formula, rotated
from gemm_helpers import gpu_only, normal
from hypothesis import given, settings, strategies as st

import cuspear as cs
from cuspear.dtypes import BF16, F32, F64, I32
from cuspear.ops.dispatch import copy, dry_run
from cuspear.runtime.guards import GuardedMemory
from cuspear.runtime.target import Target
from cuspear.testing.case import ROUNDED_ONCE

WIDTH, HEADS, KV_HEADS, HEAD_DIM = 96, 4, 2, 64
# A window, and the max_length of the state.
CACHES = {"full": (None, 150), "windowed": (9, 150), "ring": (9, None), "ring of one": (1, None)}
every_cache = pytest.mark.parametrize(("window", "max_length"), CACHES.values(), ids=CACHES)
# The projection, its rotation, the softmax weights, their sum and the result are each rounded.
TOLERANCE = {dtype: 5 * ROUNDED_ONCE[dtype] for dtype in (BF16, F32)}


def make(device, dtype=F32, **options):
    options = {"kv_heads": KV_HEADS, "head_dim": HEAD_DIM, **options}
    return cs.nn.Attention(WIDTH, HEADS, dtype=dtype, device=device, rng=0, **options)


def inputs(batch, tokens, dtype=F32):
    return normal((batch, tokens, WIDTH), dtype, scale=2.0)


def layer_formula(layer, x, first_position=0):
    weights = {name[0]: fetch(weight) for name, weight in layer.state_dict().items()}
    heads = {"q": layer.heads, "k": layer.kv_heads, "v": layer.kv_heads}
    q, k, v = ((x.astype(F64) @ weights[n].T).reshape(*x.shape[:2], heads[n], layer.head_dim) for n in "qkv")
    if layer.rope_theta:
        q, k = (rotated(y, first_position + np.arange(x.shape[1]), layer.rope_theta) for y in (q, k))
    window = layer.window and (layer.window - 1, 0)
    mixed = formula(*(y.swapaxes(1, 2) for y in (q, k, v)), is_causal=True, window=window)[0]
    return mixed.swapaxes(1, 2).reshape(*x.shape[:2], layer.heads * layer.head_dim) @ weights["o"].T


def assert_layer(result, wanted):
    assert_near(result, wanted, TOLERANCE[result.dtype])


def snapshot(state):
    return [fetch(array).tobytes() for array in state.arrays()]


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 7}, {"rope_theta": 100.0, "kv_heads": None}, {"rope_theta": None, "head_dim": 37}],
    ids=str,
)
def test_the_layer_follows_the_formula_with_a_state_and_without(place, dtype, options):
    layer, x = make(place.device, dtype, **options), inputs(2, 70, dtype)
    wanted, state = layer_formula(layer, x), layer.init_state(2, 70)
    assert_layer(layer(place.put(x)), wanted)
    assert_layer(layer(place.put(x[:, :69]), state=state), wanted[:, :69])
    assert_layer(layer(place.put(x[:, 69:]), state=state), wanted[:, 69:])


def test_the_tensors_have_llamas_names_and_are_live():
    layer = make("cpu")
    assert {name: x.shape for name, x in layer.state_dict().items()} == {
        "q_proj.weight": (256, 96),
        "k_proj.weight": (128, 96),
        "v_proj.weight": (128, 96),
        "o_proj.weight": (96, 256),
    }
    layer.load_state_dict({"v_proj.weight": np.zeros((128, 96))}, strict=False)
    assert not layer(inputs(1, 3)).any()
    assert "Attention(dim=96, heads=4, kv_heads=4, head_dim=24," in repr(cs.nn.Attention(96, 4, device="cpu"))


@every_cache
@settings(max_examples=8)
@given(chunks=st.lists(st.sampled_from([0, 1, 1, 2, 8, 9, 25]), min_size=1, max_size=6))
def test_any_chunks_give_the_same_result(place, window, max_length, chunks):
    layer, x = make(place.device, window=window), inputs(2, sum(chunks))
    wanted, state = layer_formula(layer, x), layer.init_state(2, max_length)
    for start, stop in itertools.pairwise(np.cumsum([0, *chunks])):
        assert_layer(layer(place.put(x[:, start:stop]), state=state), wanted[:, start:stop])


@every_cache
def test_packed_sequences_are_independent_and_stream(place, window, max_length):
    layer, rounds = (
        make(place.device, window=window),
        np.array([[5, 0, 30], [1, 0, 1], [0, 1, 0], [12, 3, 1]]),
    )
    xs = [inputs(1, int(total)) for total in rounds.sum(axis=0)]
    wanted = [layer_formula(layer, x) for x in xs]
    whole = layer(place.put(np.hstack(xs)), cu_seqlens=np.cumsum([0, *rounds.sum(axis=0)]))
    assert_layer(whole, np.hstack(wanted))

    state = layer.init_state(3, max_length)
    for counts, stops in zip(rounds, rounds.cumsum(axis=0), strict=True):
        x, y = (
            np.hstack([z[:, b - n : b] for z, n, b in zip(zs, counts, stops, strict=True)])
            for zs in (xs, wanted)
        )
        assert_layer(layer(place.put(x), state=state, cu_seqlens=np.cumsum([0, *counts])), y)


@every_cache
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_decode_step_replays_in_a_graph_and_a_row_can_be_reset(place, window, max_length, dtype):
    layer, x = make(place.device, dtype, window=window), inputs(2, 24, dtype)
    wanted, state = layer_formula(layer, x), layer.init_state(2, max_length)
    layer(place.put(x[:, :5]), state=state)
    step = cs.capture(layer, place.put(x[:, :1]), state=state)
    for t in range(5, 24):
        if t == 12:
            state.reset([1])
            wanted[1:, t:] = layer_formula(layer, x[1:, t:])
        assert_layer(step(place.put(x[:, t : t + 1])), wanted[:, t : t + 1])


@every_cache
def test_a_decode_step_turns_appends_and_advances_in_one_launch(window, max_length):
    layer = make("cpu", BF16, window=window)
    with dry_run(Target()) as plans:
        layer(inputs(3, 1, BF16), state=layer.init_state(3, max_length))
    _projection, append, _attention, _output = plans
    assert len(append.launches) == 1


@every_cache
def test_a_view_of_a_state_is_written_through(place, window, max_length):
    layer, x = make(place.device, window=window), inputs(2, 13)
    state = layer.init_state(2, max_length)
    layer(place.put(x[1:, :12]), state=state[1:])
    wanted = np.vstack([layer_formula(layer, x[:1, 12:]), layer_formula(layer, x[1:])[:, 12:]])
    assert_layer(layer(place.put(x[:, 12:]), state=state), wanted)


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_row_that_outgrows_its_cache_writes_nothing_and_gives_nan(place, tokens):
    layer, x = make(place.device), inputs(2, tokens)
    state = layer.init_state(2, max_length=4)
    layer(place.put(inputs(1, 5 - tokens)), state=state[:1])
    before = snapshot(state[:1])
    y = layer(place.put(x), state=state)
    assert np.isnan(fetch(y[:1])).all()
    assert snapshot(state[:1]) == before
    assert_layer(y[1:], layer_formula(layer, x[1:]))


def test_a_window_streams_at_far_positions_in_a_state_of_fixed_size(place):
    layer, x = make(place.device, window=9), inputs(1, 30)
    state = layer.init_state(1)
    assert state.keys.shape == state.values.shape == (1, KV_HEADS, 9, HEAD_DIM)
    copy(place.put(np.array([10**9], I32)), out=state.position)
    layer(place.put(x[:, :8]), state=state)  # These push the empty slots out of the window.
    assert_layer(layer(place.put(x[:, 8:]), state=state), layer_formula(layer, x, 10**9)[:, 8:])


@every_cache
def test_empty_calls_leave_the_state_alone(place, window, max_length):
    layer = make(place.device, window=window)
    state = layer.init_state(1, max_length)
    layer(place.put(inputs(1, 11)), state=state)
    before, nothing = snapshot(state), place.put(inputs(1, 0))
    assert layer(nothing, state=state).shape == (1, 0, WIDTH)
    assert layer(nothing, state=state, cu_seqlens=[0, 0]).shape == (1, 0, WIDTH)
    assert not fetch(layer(place.put(inputs(1, 2)), state=state, cu_seqlens=[0, 0])).any()
    assert layer(place.put(inputs(0, 4)), state=state[:0]).shape == (0, 4, WIDTH)
    assert snapshot(state) == before


@gpu_only
@pytest.mark.parametrize("max_length", [4, None])
@pytest.mark.parametrize("bounds", [[1, 3], [0, 3, 2], [0, 4], [-40, 3], [0, 2**31 - 1], [0, -(2**31), 3]])
def test_malformed_cu_seqlens_on_the_device_stay_in_bounds(place, max_length, bounds):
    layer, guarded = make("cuda", window=2), GuardedMemory()
    with guarded.allocating(0x7F):
        x, cu_seqlens = place.put(inputs(1, 3)), place.put(np.array(bounds, I32))
        layer(x, cu_seqlens=cu_seqlens)
        layer(x, state=layer.init_state(len(bounds) - 1, max_length), cu_seqlens=cu_seqlens)
    assert guarded.breaches() == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kv_heads": 3}, ValueError, "kv_heads must divide the 4 heads"),
        ({"heads": 5}, ValueError, "heads must divide dim"),
        ({"head_dim": 258}, ValueError, "head_dim must be at most 256"),
        ({"head_dim": 7}, ValueError, "head_dim must be even"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 2**31}, ValueError, "window must be at most"),
        ({"window": (3, 0)}, TypeError, "window must be an integer"),
        ({"rope_theta": -1}, ValueError, "rope_theta must be positive"),
    ],
)
def test_bad_sizes_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=f"^Attention: {message}"):
        cs.nn.Attention(**{"dim": WIDTH, "heads": 4, "device": "cpu", **options})


def test_bad_calls_are_refused_and_change_nothing():
    layer, x = make("cpu"), inputs(2, 3)
    with pytest.raises(ValueError, match=r"^Attention\.init_state: max_length is needed"):
        layer.init_state(2)
    state = layer.init_state(2, 8)
    for changes, error, message in [
        ({"x": x[..., 1:]}, ValueError, r"x must have shape \[B, T, 96\]"),
        ({"x": x.astype(BF16)}, TypeError, "x must be float32"),
        ({"x": x[:1]}, ValueError, r"state.keys must have shape \[1, 2, capacity, 64\]"),
        ({"x": x[:1], "cu_seqlens": [0, 2, 4]}, ValueError, "cu_seqlens must start"),
        ({"state": cs.swr_state(2, 1, device="cpu")}, TypeError, "state must come from Attention.init_state"),
        ({"state": make("cpu", BF16).init_state(2, 8)}, TypeError, "state.keys must be float32"),
        ({"state": make("cpu", window=4).init_state(2)}, ValueError, "state keeps a window of 4 keys"),
    ]:
        with pytest.raises(error, match=f"^Attention: {message}"):
            layer(**{"x": x, "state": state, **changes})
    assert not any(array.any() for array in state.arrays())

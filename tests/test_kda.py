"""kda on the reference and on both kernels: known values, edges, streaming, packing and refusals."""

from itertools import pairwise

import numpy as np
import pytest
from array_helpers import (
    Guarded,
    assert_same,
    fetch,
    overwrite,
    put,
    strided,
)
from hypothesis import given, settings, strategies as st
from kda_helpers import (
    BY_TOKEN,
    DIM,
    KERNELS,
    NAN,
    assert_rms_close,
    in_chunks,
    kda_device,  # noqa: F401
    offsets,
    on,
)

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64, I32
from cuspear.runtime.target import Target
from cuspear.testing.compilation import planned_launches
from cuspear.testing.draws import HostDraw
from cuspear.testing.families.kda import GIVEN, SOFTPLUS, Problem

E0, E1 = np.eye(DIM)[:2]
BF16_STEP = 2.0**-7  # Between neighbours, relative to the smaller.
on_each_kernel = pytest.mark.parametrize("kda_device", KERNELS, indirect=True)


@pytest.fixture
def device(kda_device):  # noqa: F811
    return kda_device


def one_head(device, length, *, q=E0, k=E0, v=1, g=0, beta=1):
    """Arguments for one sequence and head. Each is broadcast to [length, DIM], and beta to [length]."""
    vectors = {"q": (q, BF16), "k": (k, BF16), "v": (v, BF16), "g": (g, F32)}
    arrays = {
        name: put(device, np.broadcast_to(x, (length, DIM))[None, :, None], dtype)
        for name, (x, dtype) in vectors.items()
    }
    return arrays | {"beta": put(device, np.broadcast_to(beta, length)[None, :, None], BF16), "scale": 1}


def by_token(values):
    return np.reshape(values, (-1, 1))


def assert_outputs(o, expected):
    """`expected` broadcasts to [length, DIM]."""
    got = fetch(o)[0, :, 0]
    np.testing.assert_allclose(got, np.broadcast_to(expected, got.shape), rtol=BF16_STEP, equal_nan=False)


def state_of(device, values):
    return put(device, np.broadcast_to(values, (1, 1, DIM, DIM)), F32)


def drawn(problem, seed=""):
    return problem.inputs(HostDraw(f"{problem.name}{seed}"))


def oracle(problem, inputs, **options):
    """o and the final state, in float64."""
    wide = {name: x if name == "cu_seqlens" else x.astype(F64) for name, x in inputs.items()}
    return cs.kda(**wide, **problem.options, **options), wide.get("state")


def part_of(inputs, tokens):
    return {name: x[:, tokens] if name in BY_TOKEN else x for name, x in inputs.items()}


@pytest.mark.parametrize("gate", ["bounded", SOFTPLUS])
def test_the_reference_equals_the_chunked_form(gate):
    """One chunk of the WY form, which shares no step with the recurrence."""
    problem = Problem(1, 9, 1, gate, key_dim=6, value_dim=5, dtype=F64, stateful=True)
    inputs = drawn(problem)
    o, final = oracle(problem, inputs)
    q, k, v, f, b = (inputs[name][0, :, 0] for name in BY_TOKEN)
    state, z, a = inputs["state"][0, 0], f + inputs["dt_bias"], np.exp(inputs["A_log"].astype(F64))
    q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
    sums = np.cumsum(-a * np.log1p(np.exp(z)) if gate == SOFTPLUS else -5 / (1 + np.exp(-a * z)), axis=0)
    beta, inverse_keys = 1 / (1 + np.exp(-b[:, None])), (k * np.exp(-sums)).T
    q, k_decayed = q * np.exp(sums), k * np.exp(sums)
    u = np.linalg.solve(
        np.eye(9) + beta * np.tril(k_decayed @ inverse_keys, -1), beta * (v - k_decayed @ state)
    )
    np.testing.assert_allclose(o[0, :, 0], (q @ state + np.tril(q @ inverse_keys) @ u) / 6**0.5, atol=1e-12)
    np.testing.assert_allclose(final[0, 0], np.exp(sums[-1:]).T * (state + inverse_keys @ u), atol=1e-12)


@pytest.mark.parametrize(("g", "later"), [(-5, 1.0034), (-20, 1), (-1000, 1), (-np.inf, 1)])
def test_strong_decay(device, g, later):
    assert_outputs(cs.kda(**one_head(device, 130, v=2, g=g, beta=0.5)), by_token([1] + [later] * 129))


def test_repeated_keys(device):
    o = cs.kda(**one_head(device, 256, beta=15 / 16))
    assert_outputs(o, by_token(1 - 16.0 ** -np.arange(1, 257)))


def test_decay_comes_first_and_scales_key_rows(device):
    state = state_of(device, by_token(4 * E0 + 8 * E1))
    o = cs.kda(**one_head(device, 1, q=E0 + E1, v=10, g=np.log(0.5) * E0, beta=0.5), state=state)
    assert_outputs(o, 14)
    assert_outputs(state.transpose(0, 2, 1, 3), by_token(6 * E0 + 8 * E1))


def test_the_state_has_keys_first(device):
    state = state_of(device, 0)
    cs.kda(**one_head(device, 1, v=3 * E1), state=state)
    assert_same(state[0, 0], 3 * np.outer(E0, E1))
    assert_outputs(cs.kda(**one_head(device, 1, beta=0), state=state), 3 * E1)


def test_normalising_zero_gives_zero(device):
    state = state_of(device, 1)
    assert_outputs(cs.kda(**one_head(device, 1, q=0, k=0, v=5), normalize_qk=True, state=state), 0)
    assert (fetch(state) == 1).all()


def test_slow_decay_survives_many_steps(device):
    state, step = state_of(device, 1), one_head(device, 1, g=-(2.0**-10), beta=0)
    for _ in range(1024):
        cs.kda(**step, state=state)
    np.testing.assert_allclose(fetch(state), np.exp(-1), rtol=1e-3)


def test_softplus_does_not_overflow(device):
    state, A_log = state_of(device, 1), put(device, [np.log(0.01)], F32)
    cs.kda(**one_head(device, 1, g=100, beta=0), A_log=A_log, state=state)
    np.testing.assert_allclose(fetch(state), np.exp(-1), rtol=1e-5)
    cs.kda(**one_head(device, 1, g=100, beta=0), A_log=put(device, [0], F32), state=state)
    np.testing.assert_allclose(fetch(state), 0, atol=1e-12)


def test_one_huge_gate_does_not_swallow_later_ones(device):
    o = cs.kda(**one_head(device, 15, g=by_token([-1e9] + [-0.1] * 14), beta=[1] + [0] * 14))
    assert_outputs(o, by_token(np.exp(-0.1 * np.arange(15))))


@pytest.mark.parametrize("scale", [0.5, np.float32(0.5), np.float64(0.5), 2, None])
def test_scale_takes_any_real_type(device, scale):
    assert_outputs(cs.kda(**one_head(device, 2) | {"scale": scale}), scale or DIM**-0.5)


def test_neighbouring_heads_share_their_keys(device):
    problem = Problem(1, 20, 6, key_heads=2)
    inputs = drawn(problem)
    repeated = inputs | {name: inputs[name].repeat(3, axis=2) for name in "qk"}
    assert_same(
        cs.kda(**on(device, inputs), **problem.options), cs.kda(**on(device, repeated), **problem.options)
    )


def test_a_gate_for_each_head_acts_on_every_channel(device):
    problem = Problem(2, 40, 4, SOFTPLUS, key_heads=2, head_gates=True)
    inputs = drawn(problem)
    spread = inputs | {name: inputs[name][..., None].repeat(DIM, axis=-1) for name in ("g", "dt_bias")}
    assert_rms_close(cs.kda(**on(device, inputs), **problem.options), oracle(problem, spread)[0])


def test_nothing_leaks_between_sequences_or_past_the_last(device):
    def outputs(v, cu_seqlens):
        return cs.kda(**one_head(device, len(v), v=by_token(v), beta=0.5), cu_seqlens=cu_seqlens)

    assert_outputs(outputs([NAN, NAN, 1, 3], [0, 2, 4])[:, 2:], by_token([0.5, 1.75]))
    assert_outputs(outputs([1, 3, NAN, NAN], [0, 2, 4])[:, :2], by_token([0.5, 1.75]))
    assert_outputs(outputs([1, 3, NAN], [0, 2]), by_token([0.5, 1.75, 0]))
    assert_outputs(outputs([NAN] * 40, [0]), 0)


def test_empty_arrays_and_sequences_leave_the_state_alone(device):
    state = put(device, np.full((3, 1, DIM, DIM), 0.3), F32)
    before, nothing = fetch(state), one_head(device, 0)
    assert cs.kda(**nothing, state=state[:1]).shape == (1, 0, 1, DIM)
    assert cs.kda(**nothing, state=state[:1], cu_seqlens=[0, 0]).shape == (1, 0, 1, DIM)
    no_rows = {name: x[:0] for name, x in one_head(device, 2).items() if name in BY_TOKEN}
    assert cs.kda(**no_rows, state=state[:0]).shape == (0, 2, 1, DIM)
    cs.kda(**one_head(device, 2, g=-1), state=state, cu_seqlens=[0, 0, 2, 2])
    assert (fetch(state) == before).all(axis=(1, 2, 3)).tolist() == [True, False, True]


@pytest.mark.parametrize("cu_seqlens", [[1, 3], [0, 3, 2], [0, 4], [-70, 2**31 - 1, 1]])
def test_malformed_offsets(device, cu_seqlens):
    with pytest.raises(ValueError, match="cu_seqlens must start with 0"):
        cs.kda(**one_head(device, 3), cu_seqlens=cu_seqlens)
    if device != "cpu":  # On the device they are not read by the host, and must only stay in bounds.
        v, out = (Guarded(device, np.ones((1, 3, 1, DIM), BF16)) for _ in range(2))
        cs.kda(**one_head(device, 3) | {"v": v.view}, cu_seqlens=put(device, cu_seqlens, I32), out=out.view)
        assert np.isfinite(fetch(out.view)).all()
        out.assert_untouched_outside()


def test_offsets_are_read_anew_by_each_replay(device):
    arguments, cu_seqlens = one_head(device, 4, beta=0.5), put(device, [0, 2, 4], np.int64)
    graph = cs.capture(cs.kda, cu_seqlens=cu_seqlens, **arguments)
    assert_outputs(graph(), by_token([0.5, 0.75, 0.5, 0.75]))
    overwrite(cu_seqlens, [0, 1, 4])
    assert_outputs(graph(), by_token([0.5, 0.5, 0.75, 0.875]))


def test_capture_does_not_advance_the_state(device):
    step = cs.capture(cs.kda, state=state_of(device, 0), **one_head(device, 1, beta=0.5))
    for expected in (0.5, 0.75, 0.875):
        assert_outputs(step(), expected)


@pytest.mark.parametrize("length", [1, 17, 63, 65, 129])
def test_nothing_is_touched_around_the_arrays(device, length):
    problem = Problem(2, length, 2, stateful=True)
    inputs = drawn(problem)
    guarded = {
        name: Guarded(device, x) for name, x in (inputs | {"out": np.full_like(inputs["v"], NAN)}).items()
    }
    cs.kda(**{name: x.view for name, x in guarded.items()}, **problem.options)
    for name, expected in zip(("out", "state"), oracle(problem, inputs), strict=True):
        assert_rms_close(guarded[name].view, expected)
        guarded[name].assert_untouched_outside()


def test_out_may_be_an_input(device):
    problem = Problem(1, 70, 2, stateful=True)
    inputs, (expected, _) = on(device, drawn(problem)), oracle(problem, drawn(problem))
    assert cs.kda(**inputs, **problem.options, out=inputs["k"]) is inputs["k"]
    assert_rms_close(inputs["k"], expected)


@pytest.mark.parametrize("gate", ["bounded", SOFTPLUS])
def test_the_future_changes_no_bit(device, gate):
    problem = Problem(1, 64, 2, gate)
    inputs, others = drawn(problem), drawn(problem, "again")
    before = cs.kda(**on(device, inputs), **problem.options)
    for name in BY_TOKEN:
        inputs[name][:, 5:] = others[name][:, 5:].astype(F32) * 30
    assert_same(cs.kda(**on(device, inputs), **problem.options)[:, :5], before[:, :5])


@on_each_kernel
@pytest.mark.parametrize("shape", [(65536, 1, 1), (1, 1, 65536)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(device, shape):
    v = (np.arange(65536) % 251).reshape(*shape, 1).repeat(DIM, axis=3)
    arguments = {
        name: np.broadcast_to(x, shape + x.shape[3:])
        for name, x in one_head(device, 1).items()
        if name in BY_TOKEN
    }
    assert_same(cs.kda(**arguments | {"v": put(device, v, BF16)}, scale=1), v)


@on_each_kernel
@pytest.mark.usefixtures("large_gpu")
def test_offsets_past_32_bits(device):
    problem = Problem(2, 20, 2, stateful=True)
    inputs = drawn(problem)
    arrays = on(device, inputs)
    for name in ("v", "state"):
        shape, dtype = inputs[name].shape, inputs[name].dtype
        rows = 2**31 // inputs[name][0].size + 2
        arrays[name] = cs.zeros((rows, *shape[1:]), dtype=dtype, device=device)[:: rows - 1]
        overwrite(arrays[name], inputs[name])
    expected = oracle(problem, inputs)
    assert_rms_close(cs.kda(**arrays, **problem.options), expected[0])
    assert_rms_close(arrays["state"], expected[1])


@settings(max_examples=15)
@given(st.data(), st.sampled_from(["bounded", SOFTPLUS]), st.integers(1, 140))
def test_any_split_into_calls(device, data, gate, tokens):
    problem = Problem(1, tokens, 2, gate, stateful=True)
    inputs = drawn(problem)
    whole, pieces = on(device, inputs), on(device, inputs)
    at_once = cs.kda(**whole, **problem.options)
    got = in_chunks(lambda part: cs.kda(**part_of(pieces, part), **problem.options), offsets(data, tokens))
    for o, state in (oracle(problem, inputs), (at_once, whole["state"])):
        assert_rms_close(got, o)
        assert_rms_close(pieces["state"], state)


@settings(max_examples=15)
@given(st.data(), st.integers(1, 100))
def test_any_packing_and_strides(device, data, tokens):
    edges = offsets(data, tokens, 3)
    problem = Problem(1, tokens + 3, 2, GIVEN, key_dim=64, value_dim=64, stateful=True, packing=edges)
    inputs = drawn(problem)
    del inputs["cu_seqlens"]
    views = {
        name: strided(data, device, x)
        for name, x in (inputs | {"out": np.full_like(inputs["v"], NAN)}).items()
    }
    cs.kda(**views, cu_seqlens=edges)
    expected, states = np.zeros(inputs["v"].shape), inputs["state"].astype(F64)
    for row, ends in enumerate(pairwise(edges)):
        alone = part_of(inputs, slice(*ends)) | {"state": states[row : row + 1]}
        expected[:, slice(*ends)], states[row : row + 1] = oracle(problem, alone)
    assert_rms_close(views["out"], expected)
    assert_rms_close(views["state"], states)


SEGMENTS = "deal chunk_scan join_segments correct_outputs"


@pytest.mark.parametrize(
    ("problem", "kernels"),
    [
        (Problem(64, 1, 2, stateful=True), "recurrent"),
        (Problem(1, 8, 2, stateful=True), "recurrent"),
        (Problem(1, 8, 2), "short_sequences"),
        (Problem(1, 9, 64), "chunk_scan"),
        (Problem(1, 500, 64, dtype=F32), "chunk_scan"),
        (Problem(1, 500, 64, key_dim=102, value_dim=100), "chunk_scan"),
        (Problem(1, 500, 2, key_dim=256, value_dim=512), "lower_flags chunk_scan"),
        (Problem(8, 1024, 64), "chunk_scan"),
        (Problem(9, 4096, 16), "deal chunk_scan"),
        (Problem(1, 8192, 2), SEGMENTS),
        (Problem(1, 40, 8, packing=range(41), stateful=True), "chunk_scan recurrent"),
        (Problem(1, 8192, 16, packing=(*range(80), 8192)), f"{SEGMENTS} short_sequences"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_plan_chooses_from_shapes(problem, kernels):
    names = [launch.unit.kernel.name for launch in planned_launches(problem.case(), Target())]
    assert names == [f"kda::{name}" for name in kernels.split()]


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(4))
def test_any_lengths_are_dealt_whole(seed):
    """More sequences than the dealer has threads, of all sizes. Each output counts its sequence's tokens."""
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([*rng.integers(0, 40, 250 * seed), *rng.integers(40, 9000, 3)])
    edges, heads = [0, *np.cumsum(lengths).tolist()], 1 + 3 * seed
    rows = (1, edges[-1], heads)
    # k' k beta is so small that the state just sums the values.
    ones, zeros = put("cuda", np.ones((*rows, 1)), F32), put("cuda", np.zeros(rows), F32)
    state = put("cuda", np.full((len(lengths), heads, 1, 1), 5), F32)
    o = cs.kda(ones, ones * 2.0**-30, ones * 2.0**30, zeros, ones[..., 0], state=state, cu_seqlens=edges)
    counts = np.concatenate([np.arange(6, 6 + n) for n in lengths])
    assert_same(fetch(o)[0, :, :, 0], by_token(counts).repeat(heads, axis=1))
    assert_same(fetch(state)[:, :, 0, 0], by_token(5 + lengths).repeat(heads, axis=1))


def test_the_gpu_states_its_limit_on_keys():
    with pytest.raises(ValueError, match="up to 256 channels a head, got 257"):
        planned_launches(Problem(1, 1, 1, key_dim=257).case(), Target())


VALID = drawn(Problem(2, 3, 4, key_heads=2, key_dim=8, value_dim=6, stateful=True))
REFUSALS = {
    r"v must have shape \[B, T, H, V\]": {"v": VALID["v"][0]},
    "q must be bfloat16, got float16": {"q": VALID["q"].astype(F16)},
    "k must be bfloat16, got float32": {"k": VALID["k"].astype(F32)},
    r"k must have shape \[2, 3, 2, 8\]": {"k": VALID["k"][:, :, :1]},
    "must divide the 4 heads of v, got 3": {name: np.ones((2, 3, 3, 8), BF16) for name in "qk"},
    "at least one channel": {name: np.ones((2, 3, 2, 0), BF16) for name in "qk"},
    r"g must have shape \[2, 3, 4, 8\]": {"g": VALID["q"]},
    "g must be an array": {"g": None},
    r"dt_bias must have shape \[4\], got \[4, 8\]": {"g": VALID["beta"]},
    r"dt_bias must have shape \[4, 8\], got \[32\]": {"dt_bias": VALID["dt_bias"].ravel()},
    r"beta must have shape \[2, 3, 4\]": {"beta": VALID["g"]},
    r"A_log must have shape \[4\]": {"A_log": VALID["A_log"].reshape(1, 1, 4, 1)},
    "dt_bias belongs to a raw gate": {"A_log": None},
    "lower_bound belongs to a raw gate": {"A_log": None, "dt_bias": None, "lower_bound": -5},
    "lower_bound .* must be negative, got 5": {"lower_bound": 5},
    "scale must be finite": {"scale": NAN},
    "normalize_qk must be True or False": {"normalize_qk": "yes"},
    r"state must have shape \[2, 4, 8, 6\], got \[2, 4, 6, 8\]": {"state": VALID["state"].mT},
    "state must be float32, got bfloat16": {"state": VALID["state"].astype(BF16)},
    "state is written in place": {"state": np.broadcast_to(VALID["state"][0], (2, 4, 8, 6))},
    "cu_seqlens splits a batch of 1": {"cu_seqlens": [0, 3]},
    r"out must have shape \[2, 3, 4, 6\]": {"out": VALID["g"]},
}


@pytest.mark.parametrize(("message", "change"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_refusals(message, change):
    state = VALID["state"].copy()
    with pytest.raises((TypeError, ValueError), match=f"^kda: .*{message}"):
        cs.kda(**VALID | {"state": state} | change)
    assert_same(state, VALID["state"])

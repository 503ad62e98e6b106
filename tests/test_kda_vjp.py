"""kda_vjp on the reference and on its kernels: differences, hard inputs, packing and refusals.

Pinned to chunks, the pullback records even the shortest sequences on its tape. Otherwise those have a kernel
of their own.
"""

from itertools import pairwise

import numpy as np
import pytest
from array_helpers import assert_close, assert_same, fetch, numerical_gradient, overwrite, put, strided
from hypothesis import given, settings, strategies as st
from kda_helpers import BY_TOKEN, DIM, KERNELS, NAN, assert_rms_close, kda_device, offsets, on, random  # noqa: F401

import cuspear as cs
from cuspear.dtypes import BF16, F32, F64, I32
from cuspear.ops.dispatch import dry_run
from cuspear.runtime.guards import GuardedMemory
from cuspear.runtime.target import Target
from cuspear.testing.case import ROUNDED_ONCE
from cuspear.testing.draws import HostDraw, UntouchedDraw
from cuspear.testing.families.kda import BOUNDED, GIVEN, SOFTPLUS, Problem
from cuspear.testing.families.kda_backward import RMS_TOLERANCE, TRAINING, case

E0 = np.eye(DIM)[0]
GATE_TOLERANCE = 0.02  # For the gradients that are sums over all tokens, of which there are few.


@pytest.fixture
def device(kda_device):  # noqa: F811
    return kda_device


def drawn(problem):
    return case(problem).inputs(HostDraw(problem.name))


def gradients(dy, dstate=None, **arguments):
    return cs.kda_vjp(**arguments)[1](dy, dstate)


def oracle(inputs, **options):
    wide = {name: x if name == "cu_seqlens" else x.astype(F64) for name, x in inputs.items()}
    return gradients(**wide, **options)


def assert_gradients_close(result, expected):
    for name, got, wanted in zip(expected._fields, result, expected, strict=True):
        assert (got is None) == (wanted is None), name
        if wanted is not None:
            assert_rms_close(got, wanted, GATE_TOLERANCE if name in ("A_log", "dt_bias") else RMS_TOLERANCE)


def assert_matches_oracle(device, inputs, **options):
    result = gradients(**on(device, inputs), **options)
    assert_gradients_close(result, oracle(inputs, **options))
    return result


def one_head(length, *, q=E0, k=E0, v=1, g=0, beta=1, dy=1):
    """Host arrays for one sequence and head. Each is broadcast to [length, DIM], and beta to [length]."""
    vectors = {"q": q, "k": k, "v": v, "g": g, "dy": dy}
    arrays = {
        name: np.broadcast_to(x, (length, DIM))[None, :, None].astype(F32 if name == "g" else BF16)
        for name, x in vectors.items()
    }
    return arrays | {"beta": np.broadcast_to(beta, length)[None, :, None].astype(BF16)}


@pytest.mark.parametrize("head_gates", [False, True])
@pytest.mark.parametrize("gate", [BOUNDED, SOFTPLUS, GIVEN])
def test_the_reference_matches_finite_differences(gate, head_gates):
    sizes = {"key_heads": 1, "key_dim": 3, "value_dim": 2, "packing": (0, 2, 2, 5)}
    problem = Problem(1, 6, 2, gate, dtype=F64, head_gates=head_gates, stateful=True, **sizes)
    inputs = {name: x.astype(F64) for name, x in drawn(problem).items() if name != "cu_seqlens"}
    dy, dstate = inputs.pop("dy"), inputs.pop("dstate")
    options = problem.options | {"cu_seqlens": problem.packing, "scale": 0.7}

    def loss():
        state = inputs["state"].copy()
        return (cs.kda(**inputs | {"state": state}, **options) * dy).sum() + (state * dstate).sum()

    result = gradients(dy, dstate, **inputs | {"state": inputs["state"].copy()}, **options)
    for name, x in inputs.items():
        np.testing.assert_allclose(
            getattr(result, name), numerical_gradient(loss, x), atol=1e-7, err_msg=name
        )


def test_gradients_chain_through_the_state(device):
    problem = Problem(2, 150, 2, stateful=True)
    inputs = drawn(problem)
    expected, arrays = oracle(inputs, **problem.options), on(device, inputs)
    dy, dstate, calls = arrays.pop("dy"), arrays.pop("dstate"), []
    for part in (slice(0, 37), slice(37, 150)):
        piece = {name: x[:, part] if name in BY_TOKEN else x for name, x in arrays.items()}
        calls.append((part, cs.kda_vjp(**piece, **problem.options)[1]))
    for part, pullback in reversed(calls):
        result = pullback(dy[:, part], dstate)
        for name in BY_TOKEN:
            assert_rms_close(getattr(result, name), getattr(expected, name)[:, part], RMS_TOLERANCE)
        dstate = result.state
    assert_rms_close(dstate, expected.state, RMS_TOLERANCE)


def test_it_does_what_kda_does_and_repeats_its_bits(device):
    problem = Problem(2, 150, 2, stateful=True)
    inputs = drawn(problem)
    dy, dstate = put(device, inputs.pop("dy")), put(device, inputs.pop("dstate"))
    plain, traced = on(device, inputs), on(device, inputs)
    o, pullback = cs.kda_vjp(**traced, **problem.options)
    assert_same(o, cs.kda(**plain, **problem.options))
    assert_same(traced["state"], plain["state"])

    first = pullback(dy, dstate)
    overwrite(traced["state"], NAN)
    for again, gradient in zip(pullback(put(device, fetch(dy), F32), dstate), first, strict=True):
        assert_same(again, gradient)
    assert [x.dtype for x in first] == [BF16] * 5 + [F32] * 3


@pytest.mark.parametrize("length", [13, 130])
@pytest.mark.parametrize("g", [-5, -20, -1000, -np.inf])
def test_strong_decay(device, g, length):
    """dg is as small as the decay, and must not drown in the rounding of the other gradients."""
    assert_matches_oracle(device, one_head(length, v=2, g=g, beta=0.5))


def test_repeated_keys(device):
    v, dy = random((2, 256, DIM))
    inputs = one_head(256, v=v, dy=dy, beta=15 / 16)
    result, expected = gradients(**on(device, inputs)), oracle(inputs)
    assert_gradients_close(result._replace(g=None), expected._replace(g=None))
    # Each token erases all but 1 - beta of the state, so dg is a small difference of terms the size of dk.
    assert np.linalg.norm(fetch(result.g) - expected.g) <= RMS_TOLERANCE * np.linalg.norm(expected.k)


def test_one_huge_gate_does_not_swallow_later_ones(device):
    g = np.reshape([-1e9] + [-0.1] * 14, (-1, 1))
    assert_matches_oracle(device, one_head(15, g=g, beta=[1] + [0] * 14))


@pytest.mark.parametrize("key_dim", [136, 256])
def test_wide_heads_keep_the_accuracy_of_float32(device, key_dim):
    problem = Problem(1, 40, 2, key_dim=key_dim, value_dim=72, dtype=F32, stateful=True)
    inputs = drawn(problem)
    result, expected = gradients(**on(device, inputs), **problem.options), oracle(inputs, **problem.options)
    for got, wanted in zip(result, expected, strict=True):
        assert_close(got, wanted, ROUNDED_ONCE[F32])


def test_a_beta_of_zero_has_a_gradient(device):
    result = assert_matches_oracle(device, one_head(3, beta=[0, 0.5, 0]), scale=1 / DIM)
    np.testing.assert_allclose(fetch(result.beta).ravel(), [2, 2, 0.5], rtol=2.0**-7)
    assert not fetch(result.v)[:, ::2].any()


def test_zero_vectors_can_be_normalised(device):
    inputs = one_head(
        20, q=np.eye(20, DIM) * (np.arange(DIM) % 2), k=np.eye(20, DIM)[::-1] * (np.arange(DIM) > 9)
    )
    assert_matches_oracle(device, inputs | {"state": random((1, 1, DIM, DIM))}, normalize_qk=True)


@pytest.mark.parametrize("gate", [BOUNDED, SOFTPLUS])
def test_saturated_gates(device, gate):
    problem = Problem(2, 70, 2, gate)
    inputs = drawn(problem)
    inputs["g"][:, 5::16, :, ::4] = [100, 1e30, np.inf, -np.inf] * 8
    assert_matches_oracle(device, inputs, **problem.options)


def test_nothing_leaks_between_sequences_or_past_the_last(device):
    problem = Problem(1, 140, 2, stateful=True, packing=(0, 21, 21, 90, 101))
    inputs = drawn(problem)
    clean = assert_matches_oracle(device, inputs, **problem.options)
    for name in (*BY_TOKEN, "dy"):
        inputs[name][:, 101:] = NAN
    for got, wanted in zip(gradients(**on(device, inputs), **problem.options), clean, strict=True):
        assert_same(got, wanted)

    for name in (*BY_TOKEN, "dy"):
        inputs[name][:, :21] = inputs[name][:, 90:] = NAN
    result = gradients(**on(device, inputs), **problem.options)
    for name in BY_TOKEN:
        assert_same(getattr(result, name)[:, 21:90], getattr(clean, name)[:, 21:90])
        assert not fetch(getattr(result, name))[:, 101:].any()
    assert_same(result.state[1], inputs["dstate"][1])
    assert_same(result.state[2], clean.state[2])


@pytest.mark.parametrize("stateful", [False, True])
def test_short_and_long_sequences_keep_apart(device, stateful):
    problem = Problem(1, 140, 2, stateful=stateful, packing=(0, 3, 5, 21, 38, 47, 47, 120, 121, 130))
    inputs = drawn(problem)
    clean = assert_matches_oracle(device, inputs, **problem.options)
    kept = np.r_[3:5, 21:38, 120:121]
    for name in (*BY_TOKEN, "dy"):
        inputs[name][:, np.setdiff1d(range(140), kept)] = NAN
    result = gradients(**on(device, inputs), **problem.options)
    for name in BY_TOKEN:
        assert_same(fetch(getattr(result, name))[:, kept], fetch(getattr(clean, name))[:, kept])
        assert not fetch(getattr(result, name))[:, 130:].any()


def test_neighbours_on_the_tape_keep_their_own_states(device):
    """Without a state, two sequences can share a record: the first uses its S, and the second its X."""
    problem = Problem(1, 470, 2, packing=(0, 65, 130, 147, 276, 341, 470))
    assert_matches_oracle(device, drawn(problem), **problem.options)


@pytest.mark.parametrize("tokens", [3, 8, 19, 70])
def test_the_final_state_may_have_no_gradient_or_lie_values_first(device, tokens):
    problem = Problem(2, tokens, 2, stateful=True)
    inputs = drawn(problem)
    dstate = inputs.pop("dstate")
    assert_matches_oracle(device, inputs, **problem.options)
    swapped = put(device, dstate.swapaxes(2, 3)).swapaxes(2, 3)
    result = gradients(**on(device, inputs), dstate=swapped, **problem.options)
    assert_gradients_close(result, oracle(inputs | {"dstate": dstate}, **problem.options))


@pytest.mark.parametrize(
    ("batch", "tokens", "packing"), [(2, 0, ()), (0, 3, ()), (1, 0, (0, 0)), (1, 3, (0,))]
)
def test_without_tokens_the_state_passes_its_gradient_on(device, batch, tokens, packing):
    problem = Problem(batch, tokens, 2, stateful=True, packing=packing)
    inputs = drawn(problem)
    *others, dstate = gradients(**on(device, inputs), **problem.options)
    assert_same(dstate, inputs["dstate"])
    for name, gradient in zip((*BY_TOKEN, "A_log", "dt_bias"), others, strict=True):
        assert_same(gradient, np.zeros(inputs[name].shape))


@pytest.mark.parametrize("kda_device", KERNELS, indirect=True)
@pytest.mark.parametrize(
    "cu_seqlens", [[1, 3], [0, 3, 2], [0, 4], [-70, 2**31 - 1, 1], [0, 99, 0, 99, 70, 99]]
)
@pytest.mark.parametrize("tokens", [3, 99])
def test_malformed_offsets_on_the_device_stay_in_bounds(device, cu_seqlens, tokens):
    guarded = GuardedMemory()
    with guarded.allocating():
        gradients(**on(device, one_head(tokens)), cu_seqlens=put(device, cu_seqlens, I32))
    assert guarded.breaches() == []


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(("tokens", "stateful"), [(20, False), (3, True)])
def test_without_value_columns_every_gradient_is_zero(device, dtype, tokens, stateful):
    problem = Problem(2, tokens, 2, value_dim=0, dtype=dtype, stateful=stateful)
    inputs = drawn(problem)
    result = gradients(**on(device, inputs), **problem.options)
    for name in (*BY_TOKEN, "A_log", "dt_bias"):
        assert_same(getattr(result, name), np.zeros(inputs[name].shape))


def test_offsets_are_read_anew_by_each_replay(device):
    inputs, cu_seqlens = one_head(4, beta=0.5), put(device, [0, 2, 4], np.int64)
    graph = cs.capture(lambda **arrays: gradients(**arrays).v, cu_seqlens=cu_seqlens, **on(device, inputs))
    for edges in ([0, 2, 4], [0, 1, 4]):
        overwrite(cu_seqlens, edges)
        assert_rms_close(graph(), oracle(inputs | {"cu_seqlens": edges}).v, RMS_TOLERANCE)


@settings(max_examples=10)
@given(st.data(), st.integers(1, 100))
def test_any_packing_and_strides(device, data, tokens):
    edges = offsets(data, tokens, 3)
    problem = Problem(1, tokens + 3, 2, GIVEN, key_dim=64, value_dim=64, stateful=True, packing=edges)
    inputs = drawn(problem)
    del inputs["cu_seqlens"]
    result = gradients(**{name: strided(data, device, x) for name, x in inputs.items()}, cu_seqlens=edges)
    for row, ends in enumerate(pairwise(edges)):
        part, rows = np.s_[:, slice(*ends)], slice(row, row + 1)
        alone = oracle({name: x[rows] if "state" in name else x[part] for name, x in inputs.items()})
        for name in ("q", "k", "v", "g"):
            assert_rms_close(getattr(result, name)[part], getattr(alone, name), RMS_TOLERANCE)
        assert_rms_close(result.state[rows], alone.state, RMS_TOLERANCE)


@pytest.mark.parametrize("problem", TRAINING, ids=lambda problem: problem.name)
def test_scratch_memory_is_a_small_multiple_of_v(problem):
    inputs = case(problem).inputs(UntouchedDraw())
    with dry_run(Target()) as plans:
        case(problem).run(**inputs)
    allocated = sum(buffer.size * buffer.dtype.itemsize for buffer in plans[-1].buffers)
    # With few heads, the scans' chunks are prepared ahead, in 1192 bytes for each token and head.
    prepared = 1192 * inputs["beta"].size if problem.heads <= 16 else 0
    handed_over = (
        Target().sm_count * DIM * DIM * F32.itemsize if problem.packing else 0
    )  # A state for each SM.
    assert (
        allocated - prepared - handed_over - sum(inputs[name].nbytes for name in BY_TOKEN)
        < 8.5 * inputs["v"].nbytes
    )


@pytest.mark.parametrize("packing", [(), (0, 0)])
def test_a_state_without_tokens_has_a_plan(packing):
    problem = Problem(1, 0, 2, stateful=True, packing=packing)
    with dry_run(Target()) as plans:
        case(problem).run(**drawn(problem))
    assert "kda::short_gradients" in [launch.unit.kernel.name for launch in plans[-1].launches]


@pytest.mark.parametrize("length", [2, 17, 100])
def test_short_sequences_add_no_states_to_the_scratch_memory(length):
    problem = Problem(1, 8192, 16, packing=range(0, 8193, length))
    inputs = case(problem).inputs(UntouchedDraw())
    with dry_run(Target()) as plans:
        case(problem).run(**inputs)
    assert sum(buffer.size * buffer.dtype.itemsize for buffer in plans[-1].buffers) < 15 * inputs["v"].nbytes


def test_refusals():
    inputs = drawn(Problem(2, 3, 2, key_dim=6, value_dim=6, stateful=True))
    dy, dstate, state = inputs.pop("dy"), inputs.pop("dstate"), inputs["state"].copy()
    with pytest.raises(ValueError, match="kda_vjp: out overlaps k"):
        cs.kda_vjp(**inputs, out=inputs["k"])
    assert_same(inputs["state"], state)

    _, pullback = cs.kda_vjp(**inputs)
    with pytest.raises(ValueError, match=r"kda_vjp: dy must have shape \[2, 3, 2, 6\]"):
        pullback(dy[:1])
    with pytest.raises(ValueError, match=r"kda_vjp: dstate must have shape \[2, 2, 6, 6\]"):
        pullback(dy, dstate[0])
    with pytest.raises(ValueError, match=r"kda_vjp: dstate .* needs a state"):
        cs.kda_vjp(**inputs | {"state": None})[1](dy, dstate)

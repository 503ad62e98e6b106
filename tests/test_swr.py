"""swr and its gradients: goldens, the definition, the window's edges, and argument errors."""

import numpy as np
import pytest
from array_helpers import DATA, assert_close, assert_same, assert_same_state, fetch, numerical_gradient, put
from swr_helpers import DIM, LAYOUTS, assert_tokens, gates, in_layout, random_inputs, tokens, window_sum

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64
from cuspear.testing.case import ROUNDED_ONCE

# With a = u = 1, y counts the tokens in the window.
WINDOW_SIZES = [*range(1, 33), *range(17, 33)]


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", ["basic", "slow", "edge", "ragged", "local", "long"])
def test_matches_spear(device, case, layout, dtype):
    with np.load(DATA / "swr.npz") as file:
        names = ["a", "u", "dy", "y", "da", "du"]
        golden = {name: in_layout(np.moveaxis(file[f"{case}.{name}"], -1, 1), layout) for name in names}
        passes = int(file[f"{case}.k"])
    a, u, dy = (put(device, golden[name], dtype) for name in ("a", "u", "dy"))
    y, pullback = cs.swr_vjp(a, u, layout=layout, passes=passes)
    grads = pullback(dy)
    for name, result in {"y": y, "da": grads.a, "du": grads.u}.items():
        assert result.dtype == dtype
        assert_close(result, golden[name], ROUNDED_ONCE[dtype], name)


@pytest.mark.parametrize(
    ("dtype", "gate_dtype", "dim"), [(F16, F16, DIM), (BF16, F32, DIM), (F32, F32, 72)], ids=str
)
def test_other_types_and_wide_heads_round_once(device, dtype, gate_dtype, dim):
    a, u, dy = random_inputs((2, 50, 3, dim), dtype)
    y, pullback = cs.swr_vjp(put(device, a, gate_dtype), put(device, u))
    da, du = pullback(put(device, dy))
    expected = cs.swr_vjp(a.astype(F64), u.astype(F64))[1](dy)
    assert (y.dtype, da.dtype, du.dtype) == (dtype, gate_dtype, dtype)
    assert_close(y, window_sum(a, u), ROUNDED_ONCE[dtype])
    assert_close(da, expected.a, ROUNDED_ONCE[gate_dtype])
    assert_close(du, expected.u, ROUNDED_ONCE[dtype])


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("cu_seqlens", [None, [0, 3, 3, 37]])
def test_gradients_match_finite_differences(passes, cu_seqlens):
    a, u, dy = random_inputs((1, 39, 2, 2), F64)
    a[0, [7, 16, 19]] = 0
    options = {"passes": passes, "cu_seqlens": cu_seqlens}
    grads = cs.swr_vjp(a, u, **options)[1](dy)

    def loss():
        return (cs.swr(a, u, **options) * dy).sum()

    assert_close(grads.a, numerical_gradient(loss, a), 1e-8)
    assert_close(grads.u, numerical_gradient(loss, u), 1e-8)


def test_window_is_own_block_and_the_one_before(device):
    a, u = gates(device, [1] * 48), tokens(device, [1] * 48)
    assert_tokens(cs.swr(a, u), WINDOW_SIZES)
    assert_tokens(cs.swr(a, u, passes=1), [*range(1, 17)] * 3)


def test_zero_gate_has_finite_gradients(device):
    y, pullback = cs.swr_vjp(gates(device, [0.5, 0, 0.5, 0.5]), tokens(device, [1, 2, 3, 4]))
    grads = pullback(tokens(device, [1] * 4))
    assert_tokens(y, [1, 2, 4, 6])
    assert_tokens(grads.u, [1, 1.75, 1.5, 1])
    assert_tokens(grads.a, DIM * np.array([0, 1.75, 3, 4]))


def test_gate_products_may_underflow(device):
    ones = tokens(device, [1] * 32, BF16)
    y, pullback = cs.swr_vjp(gates(device, [2.0**-20] * 32, BF16), ones)
    grads = pullback(ones)
    assert_tokens(y, [1] * 32)
    assert_tokens(grads.u, [1] * 32)
    assert_tokens(grads.a, [0] + [DIM] * 31)


def test_resumes_inside_a_block(device):
    state = cs.swr_state(1, 1, device=device)
    chunks = [cs.swr(gates(device, [1] * n), tokens(device, [1] * n), state=state) for n in (5, 1, 20, 22)]
    assert_tokens(np.concatenate([fetch(y) for y in chunks], axis=1), WINDOW_SIZES)


@pytest.mark.parametrize(
    ("length", "y", "w"), [(5, 5, 5), (16, 16, 16), (20, 20, 4), (32, 32, 16), (33, 17, 1)]
)
def test_state_holds_the_output_the_block_sum_and_the_position(device, length, y, w):
    state = cs.swr_state(1, 1, device=device)
    cs.swr(gates(device, [1] * length), tokens(device, [1] * length), state=state)
    assert_tokens(state.sums, [y, w])
    assert cs.asnumpy(state.position).tolist() == [length % 16]


def test_float64_streams_exactly_through_a_float64_state():
    a, u, _ = random_inputs((2, 40, 2, 3), F64)
    state = cs.swr_state(2, 2, 3, dtype=F64, device="cpu")
    steps = [cs.swr(a[:, t : t + 1], u[:, t : t + 1], state=state) for t in range(40)]
    assert_same(np.concatenate(steps, axis=1), cs.swr(a, u))


def test_blocks_restart_with_each_packed_sequence(device):
    y = cs.swr(gates(device, [1] * 45), tokens(device, [1] * 45), cu_seqlens=[0, 5, 45])
    assert_tokens(y, WINDOW_SIZES[:5] + WINDOW_SIZES[:40])


def test_pullback_casts_dy_and_can_be_called_again(device):
    a, u, dy = random_inputs((1, 20, 2, DIM), BF16)
    _, pullback = cs.swr_vjp(put(device, a), put(device, u))
    first, second = pullback(put(device, dy)), pullback(put(device, dy, F32))
    assert second._fields == ("a", "u")
    for got, expected in zip(second, first, strict=True):
        assert got.dtype == BF16
        assert_same(got, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layout": "bhtd"}, ValueError, "layout must be 'bthd' or 'bhdt', got 'bhtd'"),
        ({"passes": 3}, ValueError, "passes must be 1 or 2, got 3"),
        ({"passes": [2]}, TypeError, "passes must be an integer"),
        ({"u": np.zeros((1, 3, 2), F32)}, ValueError, r"u must have shape \[B, T, H, D\], got \[1, 3, 2\]"),
        ({"u": np.zeros((1, 3, 2, DIM), np.int32)}, TypeError, "u must be bfloat16, .* got int32"),
        ({"u": None}, TypeError, "u must be an array"),
        ({"a": np.zeros((1, 2, 3), F32)}, ValueError, r"a must have shape \[1, 3, 2\], got \[1, 2, 3\]"),
        ({"a": np.zeros((1, 3, 2), F16)}, TypeError, "a must be float32, got float16"),
        ({"a": 0.5}, TypeError, "a must be a NumPy, CuPy or other DLPack array, got float"),
        ({"out": np.zeros((1, 4, 2, DIM), F32)}, ValueError, "out must have shape"),
        ({"out": np.zeros((1, 3, 2, DIM), BF16)}, TypeError, "out must be float32, got bfloat16"),
        ({"cu_seqlens": [1, 3]}, ValueError, "cu_seqlens must start with 0"),
        ({"cu_seqlens": [0, 3, 2]}, ValueError, "cu_seqlens .* never fall"),
        ({"cu_seqlens": [0, 4]}, ValueError, "cu_seqlens .* end by 3 tokens"),
        ({"cu_seqlens": []}, ValueError, "cu_seqlens must start with 0"),
        ({"cu_seqlens": [0.0, 3.0]}, TypeError, "cu_seqlens must hold integers"),
        ({"cu_seqlens": [0, 1, 3]}, ValueError, r"state.sums must have shape \[2, 2, 2, 16\]"),
        ({"state": {}}, TypeError, "state must come from swr_state"),
    ],
)
def test_bad_argument_is_named_and_leaves_the_state_alone(device, change, error, message):
    a, u, _ = random_inputs((1, 3, 2, DIM))
    state = cs.swr_state(1, 2, device=device)
    arguments = {"a": a, "u": u, "state": state, **change}
    arguments = {name: put(device, x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
    with pytest.raises(error, match=f"^swr: {message}"):
        cs.swr(**arguments)
    assert_same_state(state, cs.swr_state(1, 2, device=device))


def test_refuses_a_state_of_another_type_or_with_shared_rows(device):
    a, u, _ = (put(device, x) for x in random_inputs((2, 3, 1, DIM)))
    state = cs.swr_state(2, 1, device=device)
    with pytest.raises(TypeError, match=r"state\.sums must be float32, got bfloat16"):
        cs.swr(a, u, state=cs.State(sums=cs.zeros(state.sums.shape, device=device), position=state.position))
    with pytest.raises(TypeError, match=r"state\.position must be int32, got int64"):
        cs.swr(a, u, state=cs.State(sums=state.sums, position=put(device, [0, 0], np.int64)))
    with pytest.raises(ValueError, match="sums is written in place"):
        shared = np.broadcast_to(state.sums[:1], state.sums.shape)
        cs.swr(a, u, state=cs.State(sums=shared, position=state.position))


def test_packing_needs_a_batch_of_one(device):
    a, u, _ = (put(device, x) for x in random_inputs((2, 3, 1, DIM)))
    with pytest.raises(ValueError, match="cu_seqlens splits a batch of 1, got a batch of 2"):
        cs.swr(a, u, cu_seqlens=[0, 3])


def test_vjp_refuses_a_state_and_a_bad_dy(device):
    a, u = gates(device, [1, 1]), tokens(device, [1, 1])
    with pytest.raises(ValueError, match="swr_vjp: state must be None"):
        cs.swr_vjp(a, u, state=cs.swr_state(1, 1, device=device))
    _, pullback = cs.swr_vjp(a, u)
    with pytest.raises(ValueError, match=r"swr_vjp: dy must have shape \[1, 2, 1, 16\]"):
        pullback(tokens(device, [1]))
    with pytest.raises(TypeError, match=r"swr_vjp: dy must be .* got int32"):
        pullback(tokens(device, [1, 1], np.int32))


@pytest.mark.parametrize(("sizes", "name"), [((-1, 2), "batch"), ((1, 0), "heads"), ((1, 2, 0), "dim")])
def test_swr_state_refuses_bad_sizes(sizes, name):
    with pytest.raises(ValueError, match=f"swr_state: {name} must be at least"):
        cs.swr_state(*sizes, device="cpu")


@pytest.mark.cuda
def test_gpu_call_never_falls_back_to_the_cpu():
    a, u = gates("cuda", [1, 1]), tokens("cuda", [1, 1])
    with pytest.raises(ValueError, match="a is on cpu, u is on cuda"):
        cs.swr(gates("cpu", [1, 1]), u)
    with pytest.raises(ValueError, match="sums is on cpu"):
        cs.swr(a, u, state=cs.swr_state(1, 1, device="cpu"))
    with pytest.raises(TypeError, match="float64, which only the CPU takes"):
        cs.swr(a, tokens("cuda", [1, 1], F64))

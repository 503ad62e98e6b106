"""Values that overflow, underflow or cancel, in the kernels that an op's own small example does not reach."""

import numpy as np
import pytest
from array_helpers import assert_close, fetch, overwrite
from attention_helpers import along_first, assert_tokens, filled
from gemm_helpers import assert_exact, normal

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64, I8, I32
from cuspear.ops.gate import gate_vjp
from cuspear.ops.norm import layer_norm_gelu
from cuspear.ops.tower import limited_swiglu
from cuspear.testing.families.delta_layers import TOLERANCES

both_precisions = pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
delta_layers = pytest.mark.parametrize("make", [cs.nn.KDA, cs.nn.GatedDeltaNet])


@pytest.mark.parametrize("side", [16, 256])
def test_whole_tiles_sum_float16_in_float32_and_int8_in_int32(place, side):
    a = place.put(np.tile(np.array([256] * 512 + [-256] * 512 + [1] + [0] * 7, F16), (side, 1)))
    assert_exact(cs.gemm(a, place.put(np.ones(a.shape, F16)), trans_b=True), np.ones((side, side)), F16)
    a = place.put(np.tile(np.array([127] * 2049 + [0] * 15, I8), (side, 1)))
    assert_exact(cs.gemm(a, a, trans_b=True), np.full((side, side), 33048321), I32)


@both_precisions
def test_hidden_keys_lose_to_any_finite_score_in_the_gradients_of_attention(place, dtype):
    q, k = along_first([256] * 3, dtype=dtype), along_first([-512, -512, 0], dtype=dtype)
    q, k, v, dout = map(place.put, (q, k, filled([1, 3, 100], dtype=dtype), filled([1] * 3, dtype=dtype)))
    dq, dk, dv = cs.flash_attention_vjp(q, k, v, is_causal=True, scale=1)[1](dout)
    assert_tokens(dq, [0, 0, 0])
    assert_close(dk, along_first([-8192, 8192, 0], dtype=F64), 2.0**-8)
    assert_tokens(dv, [1.5, 0.5, 1])


@both_precisions
def test_the_only_key_has_all_the_gradient_however_low_its_score(place, dtype):
    q, k = along_first([16], dtype=dtype), along_first([-16], dtype=dtype)
    q, k, v, dout = map(place.put, (q, k, filled([3], dtype=dtype), filled([1], dtype=dtype)))
    out, pullback = cs.flash_attention_vjp(q, k, v, scale=1)
    for result, value in zip((out, *pullback(dout)), (3, 0, 0, 1), strict=True):
        assert_tokens(result, [value])


def test_fused_activations_saturate(place):
    gates, ones = np.tile([-100, -20, 20, 100], (1, 16)), np.ones((1, 64))
    sums, wanted = place.put(np.hstack([gates, ones]).astype(BF16)), np.maximum(gates, 0)
    y, pullback = gate_vjp(sums, "silu")
    assert_close(y, wanted, 1e-9)  # silu(-20) is -4e-8.
    assert_close(pullback(place.put(ones.astype(BF16))), np.hstack([gates > 0, wanted]), 1e-9)
    assert_close(limited_swiglu(sums, limit=128), wanted, 1e-9)
    assert_close(layer_norm_gelu(sums[:, 64:], sums[0, 64:], sums[0, :64], eps=1e-5), wanted, 1e-9)


@delta_layers
def test_a_layers_step_on_zeros_gives_zero_and_slow_decay_survives_many(place, make):
    layer = make(64, 1, head_dim=64, device=place.device, rng=0)
    overwrite(layer.A_log, np.log(2.0**-10 / np.log(2)))  # Times softplus(0), that is a decay of 2^-10.
    overwrite(layer.dt_bias, 0)
    state, x = layer.init_state(1), cs.zeros((1, 1, 64), device=place.device)
    overwrite(state.recurrent, 1)
    for _ in range(1024):
        y = layer(x, state=state)
    assert not fetch(y).any()
    np.testing.assert_allclose(fetch(state.recurrent), np.exp(-1), rtol=1e-3)


@delta_layers
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_layers_softplus_does_not_overflow(place, make, tokens):
    layer = make(64, 1, head_dim=64, device="cpu", rng=0)
    layer.A_log[:], layer.dt_bias[:] = np.log(0.01), 100
    x, results = normal((2, tokens, 64)), []
    for device, dtype in (place.device, BF16), ("cpu", F64):
        state = layer.to(device, dtype).init_state(2)
        overwrite(state.recurrent, 1)
        results.append((layer(cs.asarray(x, dtype=dtype, device=device), state=state), state.recurrent))
    for result, wanted in zip(*results, strict=True):
        assert_close(result, wanted, TOLERANCES[BF16])

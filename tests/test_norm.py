"""rms_norm, layer_norm and their layers."""

import numpy as np
import pytest
from array_helpers import Guarded, assert_close, assert_same, fetch, overwrite, put, strided
from hypothesis import given, settings, strategies as st
from kda_helpers import NAN, random

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64, I32
from cuspear.testing.case import ROUNDED_ONCE


def test_known_values(device):
    x, weight, gate = (put(device, values, F32) for values in ([1, -7], [2, 10], [0, np.log(3)]))
    assert fetch(cs.rms_norm(x, eps=0)) == pytest.approx([0.2, -1.4])
    assert fetch(cs.rms_norm(x, eps=np.float64(75))) == pytest.approx([0.1, -0.7])
    assert fetch(cs.rms_norm(x, weight, eps=0, gate=gate)) == pytest.approx([0.2, -10.5])
    silu = cs.rms_norm(x, weight, eps=0, gate=gate, gate_activation="silu")
    assert fetch(silu) == pytest.approx([0, -10.5 * np.log(3)])


def test_float16_squares_do_not_overflow_and_zeros_stay_zero(device):
    x = put(device, [[-300, 300] * 32, [0] * 64], F16)
    assert fetch(cs.rms_norm(x)).tolist() == [[-1, 1] * 32, [0] * 64]


def test_a_row_keeps_its_bits_in_any_batch_and_view(device):
    x = random((70, 128), BF16)
    x[36] = NAN
    together = cs.rms_norm(put(device, x))
    shifted = put(device, np.pad(x[37], (1, 0)))[1:]
    for alone in (put(device, x[37]), shifted, put(device, x.T)[:, 37]):
        assert_same(cs.rms_norm(alone), together[37])


@pytest.mark.parametrize("rows", [1, 17, 65])
def test_nothing_is_read_around_the_rows(device, rows):
    x, gate = random((rows, 3, 128), BF16), random((rows, 3, 128), BF16, 1)
    y = cs.rms_norm(Guarded(device, x).view, gate=Guarded(device, gate).view)
    assert_close(y, cs.rms_norm(x.astype(F64), gate=gate.astype(F64)), ROUNDED_ONCE[BF16])


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0,)])
def test_empty_arrays(device, shape):
    assert cs.rms_norm(cs.zeros(shape, device=device)).shape == shape


@settings(max_examples=25)
@given(st.data(), st.lists(st.integers(1, 3), max_size=5), st.sampled_from([1, 12]))
def test_any_rank_and_strides(device, data, rows, dim):
    x, weight, gate = random((*rows, dim)), random(dim, seed=1), random((*rows, dim), seed=2)
    y = cs.rms_norm(strided(data, device, x), strided(data, device, weight), gate=strided(data, device, gate))
    x, gate = x.astype(F64), gate.astype(F64)
    expected = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5) * weight / (1 + np.exp(-gate))
    assert_close(y, expected, ROUNDED_ONCE[F32])


def test_leading_axes_that_cannot_merge(device):
    x, every_other = random((3, 3, 3, 3, 3, 12)), np.s_[::2, ::2, ::2, ::2, ::2]
    assert_close(cs.rms_norm(put(device, x)[every_other]), cs.rms_norm(x[every_other]), ROUNDED_ONCE[F32])


@pytest.mark.cuda
@pytest.mark.usefixtures("large_gpu")
def test_offsets_past_32_bits():
    x = cs.zeros((2**24 + 1, 128), device="cuda")
    overwrite(x[-1], -3)
    y = cs.rms_norm(x)
    assert fetch(y[-2:]).tolist() == [[0] * 128, [-1] * 128]
    assert not fetch(y[:2]).any()


def test_the_layer(device):
    layer, x = cs.nn.RMSNorm(128, eps=0.5, device=device), put(device, random((2, 3, 128), BF16))
    assert_same(layer(x), cs.rms_norm(x, eps=0.5))
    layer.load_state_dict({"weight": np.full(128, 2.0)})
    assert_same(layer(x), 2 * fetch(cs.rms_norm(x, eps=0.5)))
    assert repr(layer).startswith("RMSNorm(dim=128, eps=0.5, dtype='bfloat16'")


@pytest.mark.parametrize(("dtype", "pair"), [(cs.float16, [-300, 300]), (cs.float32, [30000, 30002])])
def test_layer_norms_large_values_neither_overflow_nor_cancel(device, dtype, pair):
    x = cs.asarray([pair * 2048], dtype=dtype, device=device)
    np.testing.assert_allclose(cs.asnumpy(cs.layer_norm(x)), [[-1, 1] * 2048], atol=1e-5)


def test_layer_norms_layer_scales_and_shifts(device):
    layer = cs.nn.LayerNorm(2, eps=3, dtype=cs.float32, device=device)
    layer.load_state_dict({"weight": np.array([2.0, 4.0]), "bias": np.array([10.0, 20.0])})
    x = cs.asarray([[1, 3], [7, 7]], dtype=cs.float32, device=device)
    np.testing.assert_allclose(cs.asnumpy(layer(x)), [[9, 22], [10, 20]], rtol=1e-6)


def test_a_misshapen_bias_is_refused():
    with pytest.raises(ValueError, match=r"layer_norm: bias must have shape \[4\], got \[3\]"):
        cs.layer_norm(np.ones((2, 4)), None, np.ones(3))


X = np.ones((2, 4), BF16)
REFUSALS = {
    r"x must have shape \[..., D\]": {"x": np.array(1, BF16)},
    "x must be .* got int32": {"x": X.astype(I32)},
    r"weight must have shape \[4\], got \[2\]": {"weight": X[:, 0]},
    "weight must be bfloat16 or float32": {"weight": X[0].astype(F16)},
    r"gate must have shape \[2, 4\]": {"gate": X[0]},
    "eps must be at least 0": {"eps": -1},
    "eps must be finite": {"eps": NAN},
    "gate_activation must be 'sigmoid' or 'silu'": {"gate_activation": None},
}


@pytest.mark.parametrize(("message", "change"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_refusals(message, change):
    with pytest.raises((TypeError, ValueError), match=f"^rms_norm: {message}"):
        cs.rms_norm(**{"x": X} | change)

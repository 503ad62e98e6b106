"""randn, zeros, asarray and asnumpy, and what importing the package brings in."""

import os

import numpy as np
import pytest
from array_helpers import assert_same, fetch, put

import cuspear as cs
from cuspear.arrays import DRAW_CHUNK
from cuspear.dtypes import BF16, F16, F32, F64, I32
from cuspear.runtime.memory import device_of


def test_randn_is_standard_normal_and_repeats_no_chunk():
    x = cs.randn((3, DRAW_CHUNK), dtype=F32, device="cpu", rng=0)
    assert abs(x.mean()) < 0.005
    np.testing.assert_allclose(np.cov(x), np.eye(3), atol=0.01)


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64], ids=str)
def test_a_seed_gives_the_same_values_on_every_device_and_in_every_type(device, dtype):
    x = cs.randn((5, 7), dtype=dtype, device=device, rng=3)
    assert x.dtype == dtype
    assert device_of(x).startswith(device)
    assert_same(x, cs.randn((5, 7), dtype=F32, device="cpu", rng=3).astype(dtype))


def test_randn_does_not_depend_on_the_number_of_cores(monkeypatch):
    def draw(cores):
        monkeypatch.setattr(os, "cpu_count", lambda: cores)
        return cs.randn(2 * DRAW_CHUNK + 5, device="cpu", rng=0)

    assert_same(draw(1), draw(7))


def test_randn_advances_a_generator_and_is_fresh_without_one():
    generator = np.random.default_rng(4)
    first, second = (cs.randn(50, device="cpu", rng=generator) for _ in range(2))
    assert_same(first, cs.randn(50, device="cpu", rng=4))
    assert not np.array_equal(first, second)
    assert not np.array_equal(cs.randn(50, device="cpu"), cs.randn(50, device="cpu"))


@pytest.mark.parametrize(
    ("shape", "expected"), [(3, (3,)), ([2, np.int64(3)], (2, 3)), ((), ()), ((0, 4), (0, 4))]
)
def test_shapes_and_the_default_type(device, shape, expected):
    drawn, zeros = cs.randn(shape, device=device), cs.zeros(shape, device=device)
    assert drawn.shape == zeros.shape == expected
    assert drawn.dtype == zeros.dtype == cs.bfloat16
    assert_same(zeros, np.zeros(expected))


@pytest.mark.parametrize("make", [cs.randn, cs.zeros])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"shape": (2, -1)}, ValueError, "shape must be at least 0, got -1"),
        ({"shape": 2.5}, TypeError, "shape must be an integer, got 2.5"),
        ({"dtype": np.complex64}, TypeError, "dtype must be"),
        ({"dtype": None}, TypeError, "dtype must be"),
        ({"device": "gpu"}, ValueError, "device must be"),
    ],
)
def test_bad_arguments_are_named(make, change, error, message):
    with pytest.raises(error, match=message):
        make(**{"shape": 2, "device": "cpu", **change})


def test_zeros_takes_the_arguments_of_randn_and_draws_nothing():
    generator = np.random.default_rng(4)
    assert_same(cs.zeros(3, dtype=F32, device="cpu", rng=generator), np.zeros(3))
    assert generator.random() == np.random.default_rng(4).random()


def test_randn_refuses_integers_and_bad_seeds():
    with pytest.raises(TypeError, match=r"randn: dtype must be .* got int32"):
        cs.randn(2, dtype=I32, device="cpu")
    with pytest.raises(ValueError, match=r"randn: rng must be a seed .* got -1"):
        cs.randn(2, device="cpu", rng=-1)


def test_the_environment_sets_the_default_device(device, monkeypatch):
    monkeypatch.setenv("CUSPEAR_DEVICE", device)
    assert all(device_of(x).startswith(device) for x in (cs.randn(1), cs.zeros(1), cs.asarray([1])))


def test_asarray_copies_only_to_convert(device):
    x = cs.asarray([[1, 2], [3, 257]], dtype=F32, device=device)
    assert cs.asarray(x, device=device) is x
    narrow = cs.asarray(x, dtype=cs.bfloat16, device=device)
    assert narrow.dtype == BF16
    assert_same(narrow, [[1, 2], [3, 256]])


def test_asarray_overflows_to_infinity_on_every_device(device):
    assert_same(cs.asarray(put(device, [1e6, 1], F32), dtype=F16, device=device), [np.inf, 1])


def test_asarray_takes_the_other_byte_order(device):
    x = cs.asarray(np.array([1, 2], F32.newbyteorder()), device=device)
    assert x.dtype == F32
    assert_same(x, [1, 2])


@pytest.mark.parametrize("value", ["text", None, [1j], {"a": 1}])
def test_asarray_refuses_what_is_not_real(value):
    with pytest.raises(TypeError, match="asarray: x must hold real numbers"):
        cs.asarray(value, device="cpu")


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[::-1, 1::2], lambda x: x[1, 2, ...]])
def test_views_cross_between_devices(device, view):
    host = np.arange(24).reshape(4, 6).astype(BF16)
    np.testing.assert_array_equal(fetch(view(put(device, host))), view(host).astype(F64), strict=True)
    np.testing.assert_array_equal(
        fetch(cs.asarray(view(host), device=device)), view(host).astype(F64), strict=True
    )


def test_asnumpy_widens_only_bfloat16_and_only_by_default(device):
    ones = put(device, np.ones(1000), BF16)
    assert cs.asnumpy(ones).dtype == F32
    assert cs.asnumpy(ones).sum() == 1000
    assert cs.asnumpy(ones, dtype=cs.bfloat16).dtype == BF16
    assert cs.asnumpy(put(device, [1], F16)).dtype == F16


def test_an_unknown_dtype_is_named():
    with pytest.raises(TypeError, match=r"^zeros: dtype must be .* got 'bf16'"):
        cs.zeros(2, dtype="bf16", device="cpu")

"""The gradients of the norms: finite differences, extreme rows, views and long sums."""

import numpy as np
import pytest
from array_helpers import assert_close, assert_differentiates, draw, fetch, put
from gemm_helpers import LAYOUTS, Place

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64
from cuspear.testing.case import ROUNDED_ONCE

VJPS = [cs.rms_norm_vjp, cs.layer_norm_vjp]


@pytest.mark.parametrize("activation", ["sigmoid", "silu"])
def test_rms_norm_follows_finite_differences(activation):
    x, weight, gate, dy = draw(2, 3, 5), draw(5), draw(2, 3, 5, seed=1), draw(2, 3, 5, seed=2)
    options = {"eps": 0.1, "gate": gate, "gate_activation": activation}
    pairs = zip((x, weight, gate), cs.rms_norm_vjp(x, weight, **options)[1](dy), strict=True)
    assert_differentiates(lambda: (cs.rms_norm(x, weight, **options) * dy).sum(), pairs)


@pytest.mark.parametrize("make", [cs.nn.RMSNorm, cs.nn.LayerNorm])
def test_the_layers_follow_finite_differences(make):
    layer, x, dy = make(5, eps=0.1, dtype=F64, device="cpu"), draw(2, 3, 5), draw(2, 3, 5, seed=1)
    layer.load_state_dict({name: draw(5, seed=len(name)) for name in layer.state_dict()})
    dx, grads = layer.vjp(x)[1](dy)
    pairs = [(x, dx), *((view, grads[name]) for name, view in layer.state_dict().items())]
    assert_differentiates(lambda: (layer(x) * dy).sum(), pairs)


@pytest.mark.parametrize("vjp", VJPS)
def test_inputs_that_were_not_given_have_no_gradient(vjp):
    x, dy = draw(3, 5), draw(3, 5, seed=1)
    dx, *others = vjp(x)[1](dy)
    assert others == [None, None]
    assert_differentiates(lambda: (vjp(x)[0] * dy).sum(), [(x, dx)])


def test_a_residuals_gradient_is_added_before_rounding(device):
    x, dy, addend = (draw(9, 64, dtype=BF16, seed=seed) for seed in range(3))
    dx, _ = cs.nn.RMSNorm(64, device=device).vjp(put(device, x))[1](
        put(device, dy), addend=put(device, addend)
    )
    assert_close(dx, cs.rms_norm_vjp(fetch(x))[1](dy).x + fetch(addend), ROUNDED_ONCE[BF16])


@pytest.mark.parametrize("vjp", VJPS)
@pytest.mark.parametrize(
    ("dtype", "values"), [(F16, [-300, 300]), (F32, [30000, 30002]), (F32, [0, 0])], ids=str
)
def test_large_values_a_large_offset_and_zeros(device, vjp, dtype, values):
    x, dy = np.tile(values, (3, 32)).astype(dtype), draw(3, 64, dtype=dtype)
    assert_close(vjp(put(device, x))[1](put(device, dy)).x, vjp(fetch(x))[1](dy).x, ROUNDED_ONCE[dtype])


@pytest.mark.parametrize("vjp", VJPS)
@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)], ids=str)
def test_empty_arrays(device, vjp, shape):
    x, weight = cs.zeros(shape, device=device), cs.randn(shape[-1], device=device, rng=0)
    y, pullback = vjp(x, weight)
    dx, dweight, _ = pullback(y)
    assert y.shape == dx.shape == shape
    assert fetch(dweight).tolist() == [0] * shape[-1]


@pytest.mark.parametrize("rows", [0, 40001])
def test_sums_over_any_number_of_rows_are_float32(device, rows):
    x, ones = put(device, np.tile([-1, 1], (rows, 32)), BF16), put(device, np.ones(64), BF16)
    d = cs.layer_norm_vjp(x, ones, ones, eps=0)[1](put(device, np.ones((rows, 64)), BF16))
    assert (d.weight.dtype, d.bias.dtype) == (F32, F32)
    assert_close(d.weight, np.tile([-rows, rows], 32), 1e-6)
    assert fetch(d.bias).tolist() == [rows] * 64


@pytest.mark.parametrize("vjp", VJPS)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("rows", "dim"), [(64, 64), (64, 768), (1100, 4096), (64, 20008), (7, 70001)])
def test_a_row_has_the_same_bits_in_any_batch_and_beside_nan(device, vjp, dtype, rows, dim):
    x, dy = (draw(rows, dim, dtype=dtype, seed=seed) for seed in range(2))
    x[4] = np.nan

    def results(part):
        y, pullback = vjp(put(device, x[part]))
        return np.stack([fetch(y), fetch(pullback(put(device, dy[part])).x)])

    assert np.array_equal(results(np.s_[:])[:, 5], results(np.s_[5]))


@pytest.mark.parametrize("vjp", VJPS)
@pytest.mark.parametrize("dim", [3, 17, 513])
def test_an_odd_row_has_the_same_bits_at_any_place_in_its_block(device, vjp, dim):
    x, dy = (put(device, np.tile(draw(dim, dtype=BF16, seed=seed), (601, 1))) for seed in range(2))
    y, pullback = vjp(x)
    for result in (fetch(y), fetch(pullback(dy).x)):
        assert (result == result[0]).all()


@pytest.mark.parametrize("vjp", VJPS)
def test_the_slices_of_a_long_row_may_have_different_means(device, vjp):
    x, dy = draw(2, 70001, dtype=F32), draw(2, 70001, dtype=F32, seed=1)
    x, dy = x + np.linspace(0, 50, 70001, dtype=F32), dy + np.linspace(-3, 1, 70001, dtype=F32)
    (y, pullback), (wanted, wanted_pullback) = vjp(put(device, x)), vjp(x.astype(np.float64))
    assert_close(y, wanted, ROUNDED_ONCE[F32])
    assert_close(pullback(put(device, dy)).x, wanted_pullback(dy).x, ROUNDED_ONCE[F32])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_view_is_read_and_the_gates_gradient_written_through_any(device, layout):
    x, gate, dy = (draw(2, 3, 2, 2, 128, dtype=BF16, seed=seed) for seed in range(3))
    weight, place = draw(128, dtype=BF16), Place(device)
    wanted = cs.rms_norm_vjp(fetch(x), fetch(weight), gate=fetch(gate))[1](dy)
    pullback = cs.rms_norm_vjp(place.view(x, layout), place.put(weight), gate=place.view(gate, layout))[1]
    dgate = place.view(np.full_like(gate, np.nan), layout)
    got = pullback._fused(place.view(dy, layout), dgate=dgate)
    assert got.gate is dgate
    for gradient, exact in zip(got, wanted, strict=True):
        assert_close(gradient, exact, ROUNDED_ONCE[gradient.dtype])


@pytest.mark.parametrize("vjp", VJPS)
def test_a_gradient_of_the_wrong_shape_is_refused(vjp):
    with pytest.raises(ValueError, match=rf"^{vjp.__name__}: dy must have shape \[2, 4\], got \[4\]"):
        vjp(np.ones((2, 4), F32))[1](np.ones(4, F32))

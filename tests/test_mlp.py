"""The gated MLP: Llama's formula, its gradients, and the work that training takes."""

import numpy as np
import pytest
from array_helpers import assert_close, assert_differentiates, draw, fetch, put

import cuspear as cs
from cuspear.dtypes import BF16, F32, F64
from cuspear.ops.dispatch import dry_run
from cuspear.runtime.target import Target


def test_it_follows_the_formula_under_llamas_names():
    layer, x, residual = (
        cs.nn.GatedMLP(4, 6, dtype=F64, device="cpu", rng=0),
        draw(2, 3, 4),
        draw(2, 3, 4, seed=1),
    )
    gate, up, down = (layer.state_dict()[f"{name}_proj.weight"] for name in ("gate", "up", "down"))
    wanted = (x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T
    assert_close(layer(x), wanted, 1e-12)
    assert_close(layer(x, residual=residual), wanted + residual, 1e-12)
    assert_close(layer.vjp(x, residual=residual)[0], wanted + residual, 1e-12)


@pytest.mark.parametrize("shape", [(4,), (2, 3, 4)], ids=str)
def test_the_gradients_follow_finite_differences(shape):
    layer, x, dy = cs.nn.GatedMLP(4, 6, dtype=F64, device="cpu", rng=0), draw(*shape), draw(*shape, seed=1)
    dx, grads = layer.vjp(x)[1](dy)
    pairs = [(x, dx), *((view, grads[name]) for name, view in layer.state_dict().items())]
    assert_differentiates(lambda: (layer(x) * dy).sum(), pairs)


@pytest.mark.parametrize("tokens", [0, 70])
def test_sixteen_bits_follow_float64(device, tokens):
    layer, exact = cs.nn.GatedMLP(64, 88, device=device, rng=0), cs.nn.GatedMLP(64, 88, device="cpu", rng=0)
    x, dy = draw(2, tokens, 64, dtype=BF16), draw(2, tokens, 64, dtype=BF16, seed=1)
    y, pullback = layer.vjp(put(device, x), residual=put(device, dy))
    wanted_y, exact_pullback = exact.to(dtype=F64).vjp(fetch(x), residual=fetch(dy))
    (dx, grads), (wanted_dx, wanted) = pullback(put(device, dy)), exact_pullback(fetch(dy))
    assert {d.dtype for d in grads.values()} == {F32}
    for got, want in [(y, wanted_y), (dx, wanted_dx), *((grads[name], wanted[name]) for name in wanted)]:
        assert_close(got, want, 1e-2)


def test_training_takes_six_products_and_two_passes():
    layer, x = cs.nn.GatedMLP(2048, 2048, device="cpu"), np.empty((2, 8192, 2048), BF16)
    with dry_run(Target()) as plans:
        layer.vjp(x, residual=x)[1](x)
    names = [launch.unit.kernel.name for plan in plans for launch in plan.launches]
    assert [name for name in names if "hopper" not in name] == ["gemm::gate", "gemm::activation_backward"]
    assert len(names) == 8


def test_a_wrong_width_is_refused():
    with pytest.raises(ValueError, match=r"^GatedMLP: x must have shape \[2, 4\], got \[2, 5\]"):
        cs.nn.GatedMLP(4, 6, device="cpu")(np.zeros((2, 5), BF16))

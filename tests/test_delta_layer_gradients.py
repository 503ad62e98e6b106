"""The gradients of nn.KDA against those of transformers."""

import pytest
from gradient_helpers import assert_near, put
from swr_helpers import DATA
from test_delta_layers import golden

import cuspear as cs
from cuspear.dtypes import BF16, F32

TOLERANCES = {F32: 1e-5, BF16: 0.02}  # Of the largest value.


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("model", ["kimi", "glm5"])
def test_golden_gradients(device, model, dtype):
    layer, x, expected = golden(model, device, dtype)
    wanted = cs.load(DATA / "kda_gradients.safetensors")
    y, pullback = layer.vjp(x)
    dx, grads = pullback(put(wanted[f"{model}.dout"], device))
    assert_near(y, expected, TOLERANCES[dtype])
    for name, gradient in {"dx": dx, "dA_log": grads["A_log"], "ddt_bias": grads["dt_bias"]}.items():
        assert_near(gradient, wanted[f"{model}.{name}"], TOLERANCES[dtype])

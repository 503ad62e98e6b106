"""Known answers of the layer norm. The table of cases covers its shapes and types."""

import numpy as np
import pytest

import cuspear as cs


@pytest.mark.parametrize(("dtype", "pair"), [(cs.float16, [-300, 300]), (cs.float32, [30000, 30002])])
def test_large_values_neither_overflow_nor_cancel(device, dtype, pair):
    x = cs.asarray([pair * 2048], dtype=dtype, device=device)
    np.testing.assert_allclose(cs.asnumpy(cs.layer_norm(x)), [[-1, 1] * 2048], atol=1e-5)


def test_the_layer_scales_and_shifts(device):
    layer = cs.nn.LayerNorm(2, eps=3, dtype=cs.float32, device=device)
    layer.load_state_dict({"weight": np.array([2.0, 4.0]), "bias": np.array([10.0, 20.0])})
    x = cs.asarray([[1, 3], [7, 7]], dtype=cs.float32, device=device)
    np.testing.assert_allclose(cs.asnumpy(layer(x)), [[9, 22], [10, 20]], rtol=1e-6)


def test_a_misshapen_bias_is_refused():
    with pytest.raises(ValueError, match=r"layer_norm: bias must have shape \[4\], got \[3\]"):
        cs.layer_norm(np.ones((2, 4)), None, np.ones(3))

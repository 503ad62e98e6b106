"""An error starts with the name of the function that the user called."""

import numpy as np
import pytest

import cuspear as cs

X, HEADS, WRONG = (np.zeros(shape, np.float32) for shape in [(1, 8, 32), (1, 8, 2, 16), (3,)])
BAD_CALLS = {
    "swr": (WRONG, HEADS),
    "linear": (X, WRONG),
    "flash_attention": (HEADS, WRONG, HEADS),
    "causal_conv1d": (X, WRONG),
    "kda": (HEADS, HEADS, HEADS, HEADS, WRONG),
    "rms_norm": (X, WRONG),
    "layer_norm": (X, WRONG),
    "rope": (HEADS, [1]),
    "cross_entropy": (X, [1]),
}


@pytest.mark.parametrize("suffix", ["", "_vjp"])
@pytest.mark.parametrize("op", BAD_CALLS)
def test_an_op_and_its_vjp_each_name_themselves(op, suffix):
    with pytest.raises(ValueError, match=rf"^{op}{suffix}: \w+ must have shape"):
        getattr(cs, op + suffix)(*BAD_CALLS[op])


def test_attention_without_a_rotary_embedding_names_itself_for_bad_packing():
    layer = cs.nn.Attention(32, 2, rope_theta=None, dtype=np.float32, device="cpu")
    with pytest.raises(ValueError, match=r"^Attention: cu_seqlens must"):
        layer.vjp(X, cu_seqlens=[0, 9])

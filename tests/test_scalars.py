"""A scalar option gives the same result whatever real type it comes in."""

import numpy as np
import pytest
from array_helpers import assert_close, draw, put

import cuspear as cs
from cuspear.dtypes import F32
from cuspear.testing.case import ROUNDED_ONCE


def attention(x, scalar):
    y, pullback = cs.flash_attention_vjp(x, x[:, :, ::-1], x, scale=scalar)
    return y, *pullback(x)


def sam(x, scalar):
    return [cs.sam_attention(x, x, x, x[0, 0, :3], x[0, 1, :3], grid=(2, 2), scale=scalar)]


def kda(x, scalar):
    y, pullback = cs.kda_vjp(x, x, x, x, x[..., 0], scale=scalar, A_log=x[0, 0, :, 0], lower_bound=-scalar)
    return y, *pullback(x)[:5]


def rms_norm(x, scalar):
    y, pullback = cs.rms_norm_vjp(x, eps=scalar)
    return y, pullback(x).x


def layer_norm(x, scalar):
    y, pullback = cs.layer_norm_vjp(x, eps=scalar)
    return y, pullback(x).x


def rope(x, scalar):
    y, pullback = cs.rope_vjp(x, [1, 2], theta=scalar)
    return y, pullback(x).x


def cross_entropy(x, scalar):
    return cs.cross_entropy_vjp(x[0, 0], [0, 1, 2, 3])[1](scalar)


def adamw(x, scalar):
    layer = cs.nn.Layer()
    layer.weight = cs.State(x=x).copy().x
    optimizer = cs.optim.AdamW(layer, scalar, eps=scalar, weight_decay=scalar, max_grad_norm=scalar)
    optimizer.step({"weight": x})
    optimizer.step({"weight": x}, lr=scalar)
    return [layer.weight]


# The values differ, since equal ones would share a remembered plan.
@pytest.mark.parametrize("scalar", [np.float32(0.25), np.float64(0.75), 2, np.int64(3)], ids=repr)
@pytest.mark.parametrize("call", [attention, sam, kda, rms_norm, layer_norm, rope, cross_entropy, adamw])
def test_any_real_type_acts_as_a_float(device, call, scalar):
    x = draw(1, 2, 4, 64, dtype=F32) / 8
    results, expected = call(put(device, x), scalar), call(x.astype(float), float(scalar))
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, ROUNDED_ONCE[F32])

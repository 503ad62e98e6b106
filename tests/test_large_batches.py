"""Batches that outgrow an axis of a grid, and results that outgrow 32-bit offsets, forward and backward.

Each call takes one array, in all the roles that it can fill, and gives a row of each result for a row of it.
"""

import numpy as np
import pytest
from array_helpers import assert_close
from gemm_helpers import gpu_only, normal

import cuspear as cs
from cuspear.dtypes import BF16, F32, F64, compute_type
from cuspear.ops.residual import add_and_norm
from cuspear.runtime import memory, raw
from cuspear.testing.case import ROUNDED_ONCE
from cuspear.testing.families import delta_layers, kda_backward
from cuspear.testing.families.attention import flash_tolerance
from cuspear.testing.families.attention_backward import backward_tolerance

PERIOD = 13  # The rows repeat after a prime, so a row that is read or written in the wrong place shows.
ONCE, LAYER = ROUNDED_ONCE[BF16], delta_layers.TOLERANCES[BF16]


def beside(x, *shape, dtype=None):
    values = normal(shape, scale=shape[-1] ** -0.5)
    return cs.asarray(values, dtype=dtype or x.dtype, device=memory.device_of(x))


def both_ways(y, pullback, dy, *fields):
    gradients = pullback(dy)
    return y, *(getattr(gradients, field) for field in fields)


def rope(x):
    return both_ways(*cs.rope_vjp(x, range(5, 5 + x.shape[1])), x, "x")


def rms_norm(x):
    return both_ways(*cs.rms_norm_vjp(x, beside(x, x.shape[-1]), gate=x), x, "x", "gate")


def layer_norm(x):
    return both_ways(*cs.layer_norm_vjp(x, beside(x, x.shape[-1]), beside(x, x.shape[-1])), x, "x")


def residual(x):
    return add_and_norm(x, x, beside(x, x.shape[-1]), eps=1e-5)


def linear(x):
    return both_ways(*cs.linear_vjp(x, beside(x, x.shape[-1], x.shape[-1]), activation="gelu"), x, "x")


def conv(x):
    return both_ways(*cs.causal_conv1d_vjp(x, beside(x, x.shape[-1], 4), activation="silu"), x, "x")


def attention(x):
    vjp = cs.flash_attention_vjp(x, x, x, is_causal=True, scale=0.03)
    return both_ways(*vjp, x, "q", "k", "v")


def sam(x):
    tables = beside(x, 3, x.shape[-1]), beside(x, x.shape[2] - 1, x.shape[-1])
    return [cs.sam_attention(x, x, x, *tables, grid=(2, x.shape[2] // 2), scale=0.03)]


def kda_options(x):
    A_log = beside(x, x.shape[2], dtype=compute_type(x.dtype))
    return {"A_log": A_log, "lower_bound": -0.5, "normalize_qk": True, "beta_sigmoid": True}


def kda(x):
    return [cs.kda(x, x, x, x, x[..., 0], **kda_options(x))]


def kda_gradients(x):
    return both_ways(*cs.kda_vjp(x, x, x, x, x[..., 0], **kda_options(x)), x, "q", "k", "v", "g")


def two_steps_of(make):
    def steps(x):
        layer = make(x.shape[-1], device="cpu", rng=0).to(memory.device_of(x), x.dtype)
        state = layer.init_state(len(x), 2)
        return [layer(x[:, t : t + 1], state=state) for t in range(2)]

    return steps


# Each is a call, the shape of a row, and the largest error over the largest value.
CALLS = {
    "rope": (rope, (2, 2, 64), ONCE),
    "rms_norm": (rms_norm, (1024,), ONCE),
    "layer_norm": (layer_norm, (768,), ONCE),
    "add_and_norm": (residual, (1, 2048), 2 * ONCE),
    "linear": (linear, (128,), 2 * ONCE),
    "conv": (conv, (5, 64), ONCE),
    "attention": (attention, (1, 128, 64), backward_tolerance(BF16)),
    "sam_attention": (sam, (1, 64, 64), flash_tolerance(BF16)),
    "kda": (kda, (64, 1, 64), kda_backward.CHUNKED_TOLERANCE),
    "kda_vjp": (kda_gradients, (64, 1, 64), kda_backward.CHUNKED_TOLERANCE),
}
STEPS = {
    "Phalanx": cs.nn.Phalanx,
    "Attention": lambda dim, **others: cs.nn.Attention(dim, 1, **others),
    "KDA": lambda dim, **others: cs.nn.KDA(dim, 1, head_dim=64, **others),
    "GatedDeltaNet": lambda dim, **others: cs.nn.GatedDeltaNet(dim, 1, head_dim=64, **others),
}


def check_rows(call, shape, tolerance, count):
    """The first rows, those around the middle and the last ones, of `count`."""
    rows = normal((PERIOD, *shape))
    results = call(raw.tiled(rows.ravel(), (count, *shape), cs.device_info().device))
    for result, expected in zip(results, call(rows.astype(F64)), strict=True):
        for start in (0, count // 2 - PERIOD, count - 2 * PERIOD):
            wanted = expected[np.arange(start, start + 2 * PERIOD) % PERIOD]
            assert_close(result[start : start + 2 * PERIOD], wanted, tolerance)


@gpu_only
@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("name", CALLS)
def test_more_than_65535_rows(place, name):
    check_rows(*CALLS[name], count=65536 + PERIOD)


@gpu_only
@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("name", STEPS)
def test_decode_steps_of_more_than_65535_sequences(place, name):
    check_rows(two_steps_of(STEPS[name]), (2, 64), LAYER, count=65536 + PERIOD)


@gpu_only
@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("name", ["KDA", "GatedDeltaNet"])
def test_decode_steps_on_a_state_of_more_than_2_to_the_31_elements(place, name):
    check_rows(two_steps_of(STEPS[name]), (2, 64), LAYER, count=2**31 // 64**2 + PERIOD)


@gpu_only
@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("name", CALLS)
def test_results_of_more_than_2_to_the_31_elements(place, name):
    call, shape, tolerance = CALLS[name]
    try:
        check_rows(call, shape, tolerance, count=2**31 // int(np.prod(shape)) + PERIOD)
    except MemoryError as error:
        pytest.skip(f"this GPU has too little memory: {error}")


@gpu_only
@pytest.mark.usefixtures("large_gpu")
def test_an_embedding_of_more_than_2_to_the_31_elements(place):
    count, dim = 2**19 + 2, 4096
    layer, row = cs.nn.Embedding(1, dim, device="cuda"), normal((dim,))
    layer.weight = raw.tiled(row, (count, dim), layer.device)
    y, pullback = layer.vjp(range(count - 1, 0, -1))
    dweight = pullback(y)[1]["weight"]
    assert dweight.dtype == F32
    assert_close(y[-2:], np.array([row, row], F64), 0)
    assert_close(dweight[:: count - 1], np.array([0 * row, row], F64), 0)

"""linear, its pullback and its activations."""

import math

import gemm_helpers
import numpy as np
import pytest
from array_helpers import assert_close, fetch
from gemm_helpers import BACKENDS, LAYOUTS, RAGGED_SIZES, K, M, N, assert_exact, integers, layouts, normal
from hypothesis import given, strategies as st

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64, I8
from cuspear.kernels.gemm.hopper_tiles import HOPPER_TILES
from cuspear.ops.dispatch import dry_run
from cuspear.reference.activations import ACTIVATIONS, activate, derivative
from cuspear.runtime.target import Target, pinned, planned_for
from cuspear.testing.case import ROUNDED_ONCE

place = gemm_helpers.place

FORMULAS = {
    None: lambda x: x,
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x / (1 + math.exp(-1.702 * x)),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
}
FORMS = [(None, False), *((name, gated) for name in ACTIVATIONS for gated in (False, True))]


def random_inputs(lead=(2, M // 2), n=N, k=K, dtype=BF16, gated=False):
    rows = 2 * n if gated else n
    return {
        "x": normal((*lead, k), dtype, seed=1),
        "weight": normal((rows, k), dtype, seed=2, scale=k**-0.5),
        "bias": normal((rows,), dtype, seed=3),
        "residual": normal((*lead, n), dtype, seed=4),
    }


def integer_inputs(lead=(M,), n=N, k=K):
    shapes = {"x": (*lead, k), "weight": (n, k), "bias": (n,), "residual": (*lead, n)}
    return {name: integers(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def each(convert, inputs):
    return {name: convert(array) for name, array in inputs.items()}


def affine(inputs):
    x, weight, bias, residual = map(fetch, inputs.values())
    return x @ weight.T + bias + residual


def check_affine(place, inputs, arrays, dy_layout=LAYOUTS["aligned"], out_layout=LAYOUTS["aligned"]):
    """The result and the gradients of integer `inputs`, given as `arrays`, are exact."""
    expected = affine(inputs)
    place.check_writes(lambda out: cs.linear(**arrays, out=out), expected.astype(BF16), out_layout)
    dy = integers(expected.shape, seed=9)
    grads = cs.linear_vjp(**arrays)[1](place.view(dy, dy_layout))
    x, weight, dy = fetch(inputs["x"]), fetch(inputs["weight"]), fetch(dy)
    lead = tuple(range(x.ndim - 1))
    assert_exact(grads.x, dy @ weight, BF16)
    assert_exact(grads.weight, np.tensordot(dy, x, (lead, lead)), F32)
    assert_exact(grads.bias, dy.sum(lead), F32)
    assert_exact(grads.residual, dy, BF16)


# The references


@pytest.mark.parametrize("name", [None, *ACTIVATIONS])
def test_activations_match_their_formulas_and_differences(name):
    x, step = np.linspace(-12, 12, 2401), 1e-5
    np.testing.assert_allclose(activate(name, x), [FORMULAS[name](v) for v in x], rtol=1e-15, atol=1e-15)
    slope = (activate(name, x + step) - activate(name, x - step)) / (2 * step)
    np.testing.assert_allclose(derivative(name, x), slope, rtol=0, atol=1e-9)


def test_gelu_does_not_cancel_in_its_tail():
    tail = 7.619853024160526e-24  # The normal distribution's mass below -10.
    np.testing.assert_allclose(activate("gelu", np.array([-10.0])), -10 * tail, rtol=1e-13)
    np.testing.assert_allclose(activate("gelu", np.array([-10.0], F32)), -10 * tail, rtol=1e-5)


@pytest.mark.parametrize("function", [activate, derivative])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_float32_activations_are_good_to_a_few_roundings(name, function):
    x = np.linspace(-20, 20, 40001, dtype=F32)
    assert function(name, x).dtype == F32
    np.testing.assert_allclose(function(name, x), function(name, x.astype(F64)), rtol=2e-7, atol=2e-7)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_never_overflow(name, dtype):
    x = np.array([-np.finfo(dtype).max, -1e4, 1e4, np.finfo(dtype).max], dtype)
    with np.errstate(over="raise", invalid="raise"):
        value, slope = activate(name, x), derivative(name, x)
    np.testing.assert_array_equal(value, x > 0 if name == "sigmoid" else np.maximum(x, 0))
    np.testing.assert_array_equal(slope, 0 if name == "sigmoid" else x > 0)


@pytest.mark.parametrize(("activation", "gated"), FORMS)
def test_reference_matches_the_definition(activation, gated):
    inputs = random_inputs((2, 3), 4, 5, F64, gated)
    z = np.einsum("btk,nk->btn", inputs["x"], inputs["weight"]) + inputs["bias"]
    expected = (
        np.vectorize(FORMULAS[activation])(z[..., :4]) * (z[..., 4:] if gated else 1) + inputs["residual"]
    )
    assert_close(cs.linear(**inputs, activation=activation, gated=gated), expected, 1e-14)


@pytest.mark.parametrize(("activation", "gated"), FORMS)
def test_reference_gradients_match_finite_differences(activation, gated):
    inputs, options = random_inputs((2, 3), 4, 5, F64, gated), {"activation": activation, "gated": gated}
    y, pullback = cs.linear_vjp(**inputs, **options)
    dy, step = normal(y.shape, F64), 1e-5
    for name, gradient in pullback(dy)._asdict().items():
        slopes = np.empty_like(inputs[name])
        for index in np.ndindex(slopes.shape):
            nudge = np.zeros_like(slopes)
            nudge[index] = step
            above, below = (
                cs.linear(**{**inputs, name: inputs[name] + d}, **options) for d in (nudge, -nudge)
            )
            slopes[index] = np.sum((above - below) * dy) / (2 * step)
        assert gradient.dtype == F64
        assert_close(gradient, slopes, 1e-8)


# Results and gradients


@pytest.mark.parametrize(
    ("dtype", "activation", "gated"),
    [
        *((BF16, name, False) for name in ACTIVATIONS),
        (BF16, "silu", True),
        (F16, None, False),
        (F32, "gelu", True),
    ],
    ids=str,
)
def test_result_and_gradients_match_float64(place, dtype, activation, gated):
    inputs, options = random_inputs(dtype=dtype, gated=gated), {"activation": activation, "gated": gated}
    y, pullback = cs.linear_vjp(**each(place.put, inputs), **options)
    wide_y, wide_pullback = cs.linear_vjp(**each(fetch, inputs), **options)
    assert y.dtype == dtype
    assert_close(y, wide_y, ROUNDED_ONCE[dtype])

    dy = normal(y.shape, dtype)
    grads = pullback(place.put(dy))
    assert [gradient.dtype for gradient in grads] == [dtype, F32, F32, dtype]
    # The gradient of an activation's input is itself an operand of two products, so it is rounded too.
    inner_rounding = ROUNDED_ONCE[dtype] if activation else 0
    for gradient, wide in zip(grads, wide_pullback(fetch(dy)), strict=True):
        assert_close(gradient, wide, ROUNDED_ONCE[gradient.dtype] + inner_rounding)


def test_gelu_to_bfloat16_adds_little_to_the_rounding(place):
    x = np.linspace(-8, 8, M * K).astype(BF16).reshape(M, K)
    y = fetch(cs.linear(place.put(x), place.put(np.eye(K, dtype=BF16)), activation="gelu"))
    exact = activate("gelu", fetch(x))
    rounding = np.abs(exact.astype(BF16).astype(F64) - exact)
    assert np.all(np.abs(y - exact) <= rounding + np.maximum(2.0**-12 * np.abs(exact), 1e-7))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_large_inputs_saturate(place, activation):
    x = np.resize(np.array([-1e30, -1e13, -100, -20, 20, 100, 1e13, 1e30], BF16), (M, K))
    zeros = np.zeros((M, N), BF16)
    inputs = {"x": x, "weight": np.eye(N, K, dtype=BF16), "bias": zeros[0], "residual": zeros}
    y, pullback = cs.linear_vjp(**each(place.put, inputs), activation=activation)
    dx = pullback(place.put(np.ones_like(zeros))).x
    z = fetch(x)[:, :N]
    value, slope = (z > 0, 0) if activation == "sigmoid" else (np.maximum(z, 0), z > 0)
    np.testing.assert_allclose(fetch(y), value, rtol=0, atol=1e-7)  # silu(-20) is -4e-8.
    np.testing.assert_allclose(fetch(dx)[:, :N], slope, rtol=0, atol=1e-7)


def test_float32_bias_and_residual_keep_their_bits(place):
    inputs = integer_inputs()
    inputs["bias"] = inputs["bias"].astype(F32) + 2**-10
    inputs["residual"] = inputs["residual"].astype(F32) + 2**-12
    arrays, expected = each(place.put, inputs), affine(inputs)
    assert_exact(cs.linear(**arrays), expected, BF16)
    place.check_writes(lambda out: cs.linear(**arrays, out=out), expected.astype(F32))

    y, pullback = cs.linear_vjp(**arrays, out_dtype=F32)
    assert_exact(y, expected, F32)
    dy = integers(y.shape, F32) * (1 + 2**-12)
    grads = pullback(place.put(dy))
    assert_exact(grads.x, np.round(dy) @ fetch(inputs["weight"]), BF16)  # dy is cast to the type of x,
    assert_exact(grads.residual, dy, F32)  # but not on its way to the residual.


def test_inputs_not_given_have_no_gradient(place):
    x, weight, dy = integers((M, K)), integers((N, K)), integers((M, N))
    y, pullback = cs.linear_vjp(place.put(x), place.put(weight))
    assert_exact(y, fetch(x) @ fetch(weight).T, BF16)
    grads = pullback(place.put(dy))
    assert grads._fields == ("x", "weight", "bias", "residual")
    assert grads.bias is None and grads.residual is None
    assert_exact(grads.weight, fetch(dy).T @ fetch(x), F32)


# Shapes and views


@pytest.mark.parametrize("place", BACKENDS[:1], indirect=True)
@pytest.mark.parametrize("tile", HOPPER_TILES, ids=str)
def test_each_hopper_tile_adds_the_bias_and_the_residual(place, tile):
    inputs = integer_inputs((523,), 520, 1000)
    arrays = each(place.view, inputs)
    with pinned(gemm=tile), planned_for(2):
        place.check_writes(lambda out: cs.linear(**arrays, out=out), affine(inputs).astype(BF16))


def test_sizes_around_every_tile_edge(place):
    with planned_for(2):  # With so few SMs these sizes get wide tiles, and each block gets several.
        for size in RAGGED_SIZES:
            for m, n in [(size, 264), (264, size)]:
                inputs = integer_inputs((m,), n, 72)
                place.check_writes(
                    lambda out, inputs=inputs: cs.linear(**each(place.view, inputs), out=out),
                    affine(inputs).astype(BF16),
                )


@pytest.mark.parametrize(
    ("m", "k", "widths"), [(264, 72, RAGGED_SIZES), (3, 4099, [N])], ids=["edges", "long"]
)
def test_each_gate_meets_its_own_up_row(place, m, k, widths):
    for n in widths:
        x, weight, residual = integers((m, k)), integers((2 * n, k)), integers((m, n))
        bias = integers((2 * n,), F32)
        bias[:n] += 2048  # silu is the identity out here, so the result is exact.
        gate, up = np.hsplit(fetch(x) @ fetch(weight).T + bias, 2)
        arrays = each(place.view, {"x": x, "weight": weight, "bias": bias, "residual": residual})
        with planned_for(2 if m > k else None):  # Wide tiles for the first, and a split K for the second.
            place.check_writes(
                lambda out, arrays=arrays: cs.linear(**arrays, activation="silu", gated=True, out=out),
                (gate * up + fetch(residual)).astype(BF16),
            )


@pytest.mark.parametrize("gated", [False, True])
def test_leading_axes_that_do_not_merge_still_share_one_weight(place, gated):
    inputs, options = random_inputs((2, 4, 5, 6), gated=gated), {"activation": "silu", "gated": gated}
    x, weight, crop = inputs["x"], inputs["weight"], np.s_[:, ::3, 1:-1, 1:-1]
    with dry_run(Target()) as plans:
        cs.linear(x[crop], weight, **options)
    assert max(buffer.size for buffer in plans[0].buffers) < weight.size
    y = cs.linear(place.put(x)[crop], place.put(weight), **options)
    assert_close(y, cs.linear(fetch(x[crop]), fetch(weight), **options), ROUNDED_ONCE[BF16])


@pytest.mark.parametrize(
    ("lead", "n", "k"),
    [
        pytest.param((), N, K, id="vector"),
        pytest.param((2, 3, 12), N, K, id="three leading axes"),
        pytest.param((0,), N, K, id="no rows"),
        pytest.param((2, 0), N, K, id="no tokens"),
        pytest.param((M,), 0, K, id="no outputs"),
        pytest.param((M,), N, 0, id="no inputs"),
        pytest.param((1,), 520, 4099, id="one token"),
        pytest.param((65539,), 8, 8, id="many tokens"),
    ],
)
def test_extreme_shapes(place, lead, n, k):
    inputs = integer_inputs(lead, n, k)
    check_affine(place, inputs, each(place.put, inputs))


def test_no_tokens_give_zero_gradients_through_a_gate(place):
    inputs = random_inputs((0,), gated=True)
    y, pullback = cs.linear_vjp(**each(place.put, inputs), activation="silu", gated=True)
    assert y.shape == (0, N)
    for gradient, array in zip(pullback(y), inputs.values(), strict=True):
        np.testing.assert_array_equal(fetch(gradient), np.zeros(array.shape), strict=True)


def test_bias_gradient_is_summed_in_float32(place):
    x, weight = place.put(np.ones((4097, K), BF16)), place.put(np.ones((N, K), BF16))
    grads = cs.linear_vjp(x, weight, weight[0, :N])[1](x[:, :N])
    assert_exact(grads.bias, np.full(N, 4097), F32)
    assert_exact(grads.weight, np.full((N, K), 4097), F32)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_views(place, layout):
    inputs = integer_inputs((2, 33), 63, 129)
    check_affine(place, inputs, each(lambda array: place.view(array, layout), inputs), layout, layout)


@given(
    lead=st.lists(st.integers(1, 9), max_size=2),
    n=st.integers(1, 70),
    k=st.integers(1, 140),
    views=st.lists(layouts, min_size=6, max_size=6),
)
def test_any_shapes_and_strides(place, lead, n, k, views):
    inputs = integer_inputs(lead, n, k)
    arrays = {
        name: place.view(x, layout) for (name, x), layout in zip(inputs.items(), views[:4], strict=True)
    }
    check_affine(place, inputs, arrays, *views[4:])


@pytest.mark.parametrize(
    ("op", "name"), [("linear", "x"), ("linear", "residual"), ("linear_vjp", "residual")]
)
def test_out_may_be_an_input(place, op, name):
    inputs = integer_inputs(n=K)
    arrays = each(place.put, inputs)
    getattr(cs, op)(**arrays, out=arrays[name])
    assert_exact(arrays[name], affine(inputs), BF16)


def test_vjp_refuses_an_out_that_overlaps_what_the_pullback_reads(place):
    arrays = each(place.put, integer_inputs((K,), K, K))
    arrays["bias"] = arrays["residual"][-1]
    for name, out in [("x", arrays["x"]), ("weight", arrays["weight"].T), ("bias", arrays["residual"])]:
        with pytest.raises(ValueError, match=f"^linear_vjp: out overlaps {name},"):
            cs.linear_vjp(**arrays, out=out)


def test_vjp_takes_an_out_that_only_interleaves_with_x(place):
    inputs = integer_inputs()
    buffer = place.put(np.hstack([inputs["x"], np.zeros((M, N), BF16)]))
    cs.linear_vjp(**{**each(place.put, inputs), "x": buffer[:, :K]}, out=buffer[:, K:])
    assert_exact(buffer, np.hstack([fetch(inputs["x"]), affine(inputs)]), BF16)


# Repeated calls and graphs


def test_every_run_gives_the_same_bits(place):
    arrays = each(place.put, random_inputs((4097,)))
    y, pullback = cs.linear_vjp(**arrays)
    runs = [(cs.linear(**arrays), *pullback(y)) for _ in range(20)]
    for results in zip(*runs, strict=True):
        assert len({cs.asnumpy(result).tobytes() for result in results}) == 1


@pytest.mark.parametrize(("activation", "gated"), [(None, False), ("silu", True)])
def test_forward_and_backward_can_be_captured(place, activation, gated):
    def step(x, **parameters):
        y, pullback = cs.linear_vjp(x, **parameters, activation=activation, gated=gated)
        return y, *pullback(y)

    parameters = each(place.put, random_inputs(gated=gated))
    first = parameters.pop("x")
    graph = cs.capture(step, first, **parameters)  # CuPy would refuse cuBLAS.
    for seed in (5, 6):
        x = place.put(normal(first.shape, seed=seed))
        for replayed, direct in zip(graph(x), step(x, **parameters), strict=True):
            assert_exact(replayed, fetch(direct), direct.dtype)


# Errors


def ones(*shape, dtype=BF16):
    return np.ones(shape, dtype)


GATED = {"gated": True, "activation": "silu"}


@pytest.mark.parametrize("op", ["linear", "linear_vjp"])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a NumPy, CuPy or other DLPack array, got list"),
        ({"x": ones()}, ValueError, r"x must have shape \[..., K\]"),
        ({"x": ones(2, 3, dtype=I8)}, TypeError, "x must be bfloat16, .* got int8"),
        ({"weight": ones(4, 3, dtype=F32)}, TypeError, "weight must be bfloat16, got float32"),
        ({"weight": ones(3, 4)}, ValueError, r"weight must have shape \[N, 3\], got \[3, 4\]"),
        ({"bias": ones(3)}, ValueError, r"bias must have shape \[4\], got \[3\]"),
        ({"bias": ones(4, dtype=F16)}, TypeError, "bias must be bfloat16 or float32, got float16"),
        ({"residual": ones(4)}, ValueError, r"residual must have shape \[2, 4\]"),
        ({"residual": ones(2, 4, dtype=F16)}, TypeError, "residual must be bfloat16 or float32"),
        ({"activation": "relu"}, ValueError, "activation must be None, 'gelu', .* got 'relu'"),
        ({"activation": ["gelu"]}, ValueError, "activation must be"),
        ({"out_dtype": F16}, TypeError, "out_dtype must be bfloat16 or float32"),
        ({"out": ones(2, 3)}, ValueError, r"out must have shape \[2, 4\]"),
        ({"gated": "yes"}, ValueError, "gated must be False or True"),
        ({"gated": True}, ValueError, "activation must be 'gelu', .* got None"),
        ({**GATED, "weight": ones(5, 3)}, ValueError, "weight must have an even number of rows"),
        ({**GATED, "bias": ones(2)}, ValueError, r"bias must have shape \[4\]"),
        ({**GATED, "residual": ones(2, 4)}, ValueError, r"residual must have shape \[2, 2\]"),
    ],
)
def test_bad_arguments_are_named(op, changes, error, message):
    with pytest.raises(error, match=f"^linear(_vjp)?: {message}"):
        getattr(cs, op)(**{"x": ones(2, 3), "weight": ones(4, 3), **changes})


def test_pullback_checks_dy():
    _, pullback = cs.linear_vjp(ones(2, 3), ones(4, 3))
    with pytest.raises(ValueError, match=r"^linear_vjp: dy must have shape \[2, 4\], got \[4, 2\]"):
        pullback(ones(4, 2))
    with pytest.raises(TypeError, match=r"^linear_vjp: dy must be bfloat16, .* got int8"):
        pullback(ones(2, 4, dtype=I8))

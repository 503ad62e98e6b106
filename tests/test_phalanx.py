"""nn.Phalanx and the private ops under it."""

from itertools import pairwise

import numpy as np
import pytest
from array_helpers import (
    DATA,
    Guarded,
    assert_close,
    assert_same,
    assert_same_state,
    fetch,
    numerical_gradient,
    overwrite,
    put,
)
from hypothesis import given, settings, strategies as st

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64
from cuspear.ops.phalanx import mix, mix_vjp, project_and_mix
from cuspear.phalanx_layout import Widths
from cuspear.testing.case import ROUNDED_ONCE

WIDTHS = Widths(heads=8, kv_heads=8, head_dim=16)
GROUPED = Widths(heads=8, kv_heads=2, head_dim=16)
TOLERANCE = ROUNDED_ONCE[F32]


def make_layer(device, **options):
    """In float32, so that rounding hides nothing, and with gates near 1, where a wrong window shows."""
    layer = cs.nn.Phalanx(64, **{"dtype": F32, "device": device, "rng": 0, **options})
    overwrite(layer.state_dict()["param.proj_a.bias"], 3.0)
    return layer


def normal(shape, device="cpu", dtype=F32, seed=1):
    return cs.randn(shape, dtype=dtype, device=device, rng=seed)


def mix_inputs(widths, batch, length, dtype=BF16):
    """A host projection whose gates are near 1, and a gradient for z."""
    projected = normal((batch, length, widths.total))
    projected[..., widths.columns["a"]] += 3
    return projected.astype(dtype), normal(
        (batch, length, widths.heads * widths.head_dim), dtype=dtype, seed=2
    )


def assert_mix_matches_oracle(z, dprojected, projected, dz, widths, **options):
    expected, pullback = mix_vjp(projected.astype(F64), widths, **options)
    tolerance, got, wanted = ROUNDED_ONCE[projected.dtype], fetch(dprojected), pullback(dz)
    assert_close(z, expected, tolerance)
    for name, columns in widths.columns.items():
        assert_close(got[..., columns], wanted[..., columns], tolerance, name)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("case", "kv_heads"), [("full", 4), ("grouped", 2)])
def test_matches_spear(device, case, kv_heads, dtype):
    golden = cs.load(DATA / "phalanx.safetensors")
    layer = cs.nn.Phalanx(64, kv_heads=kv_heads, length=2048, dtype=dtype, device=device)
    layer.load_state_dict(
        {
            k.removeprefix(f"{case}."): v
            for k, v in golden.items()
            if k.startswith((f"{case}.param", f"{case}.proj"))
        }
    )
    x, dout = (put(device, golden[f"{case}.{name}"], dtype) for name in ("x", "dout"))
    out, pullback = layer.vjp(x)
    dx, grads = pullback(dout)

    # The projection, z and the output are each rounded once, and so are their three gradients.
    forward, backward = 3 * ROUNDED_ONCE[dtype], 6 * ROUNDED_ONCE[dtype]
    assert out.dtype == dx.dtype == dtype
    assert_close(out, golden[f"{case}.out"], forward)
    assert_close(layer(x), golden[f"{case}.out"], forward)
    assert_close(dx, golden[f"{case}.dx"], backward)
    assert list(grads) == list(layer.state_dict())
    for name, grad in grads.items():
        assert grad.dtype == F32
        assert_close(grad, golden[f"{case}.grad.{name}"], backward, name)


@pytest.mark.parametrize(
    ("kv_heads", "passes", "cu_seqlens"), [(2, 2, None), (1, 1, None), (1, 2, [0, 2, 2, 21])]
)
def test_gradients_match_finite_differences(kv_heads, passes, cu_seqlens):
    layer = cs.nn.Phalanx(4, kv_heads=kv_heads, head_dim=2, passes=passes, dtype=F64, device="cpu", rng=0)
    x, dy = normal((2, 1, 21, 4), dtype=F64)
    dx, grads = layer.vjp(x, cu_seqlens=cu_seqlens)[1](dy)

    def loss():
        return (layer(x, cu_seqlens=cu_seqlens) * dy).sum()

    assert_close(dx, numerical_gradient(loss, x), 1e-7)
    for name, parameter in layer.state_dict().items():
        assert_close(grads[name], numerical_gradient(loss, parameter), 1e-7, name)


def test_starts_with_spears_names_shapes_and_range():
    tensors = cs.nn.Phalanx(64, kv_heads=2, device="cpu", rng=0).state_dict()
    assert {name: tensor.shape for name, tensor in tensors.items()} == {
        "param.proj_a.weight": (4, 64),
        "param.proj_b.weight": (32, 64),
        "param.proj_c.weight": (32, 64),
        "param.proj_v.weight": (64, 64),
        "param.proj_a.bias": (4,),
        "param.proj_b.bias": (32,),
        "param.proj_c.bias": (32,),
        "proj_out.weight": (64, 64),
    }
    for tensor in tensors.values():
        assert tensor.dtype == BF16
        assert 1 / 32 < np.abs(fetch(tensor)).max() <= 1 / 8


def test_the_quick_start(device, monkeypatch):
    monkeypatch.setenv("CUSPEAR_DEVICE", device)
    layer = cs.nn.Phalanx(128, rng=0)
    x = cs.randn((4, 128, 128), rng=1)
    y = layer(x)
    assert (y.shape, y.dtype, type(y)) == (x.shape, cs.bfloat16, type(x))

    # Each call may add up its products in another order, and so round a value to its neighbour.
    one_step = 2 * ROUNDED_ONCE[BF16]
    trained, pullback = layer.vjp(x)
    dx, grads = pullback(cs.randn(y.shape, rng=2))
    assert_close(trained, y, one_step)
    assert dx.shape == x.shape
    assert {k: v.shape for k, v in grads.items()} == {k: v.shape for k, v in layer.state_dict().items()}

    state = layer.init_state(batch=4)
    first, rest = layer(x[:, :100], state=state), layer(x[:, 100:], state=state)
    assert_close(np.concatenate([fetch(first), fetch(rest)], axis=1), y, one_step)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.sampled_from([4, 2]), st.sampled_from([2, 1]))
def test_any_chunking_matches_one_call(device, sizes, kv_heads, passes):
    layer, x = make_layer(device, kv_heads=kv_heads, passes=passes), normal((2, sum(sizes), 64))
    state = layer.init_state(2, max_length=1)
    chunks = [
        layer(put(device, x[:, start:end]), state=state) for start, end in pairwise(np.cumsum([0, *sizes]))
    ]
    assert_close(np.concatenate([fetch(y) for y in chunks], axis=1), layer(put(device, x)), TOLERANCE)


def test_float64_layer_streams_in_float64():
    layer, x = make_layer("cpu", dtype=F64), normal((1, 40, 64), dtype=F64)
    state = layer.init_state(1)
    assert_close(
        np.concatenate([layer(x[:, :21], state=state), layer(x[:, 21:], state=state)], 1), layer(x), 1e-14
    )


def test_packed_sequences_match_separate_calls(device):
    bounds = [0, 5, 5, 45, 62]
    layer, (x, dy) = make_layer(device, kv_heads=2), normal((2, 1, 62, 64))
    oracle = make_layer("cpu", kv_heads=2).to(dtype=F64)
    state, expected_state = layer.init_state(4), oracle.init_state(4)
    streamed = layer(put(device, x), state=state, cu_seqlens=bounds)
    y, pullback = layer.vjp(put(device, x), cu_seqlens=bounds)
    dx, grads = pullback(put(device, dy))

    totals = dict.fromkeys(grads, 0.0)
    for row, (start, end) in enumerate(pairwise(bounds)):
        part = np.s_[:, start:end]
        expected = oracle(x[part].astype(F64), state=expected_state[row : row + 1])
        expected_dx, expected_grads = oracle.vjp(x[part].astype(F64))[1](dy[part])
        for result, wanted in [(streamed, expected), (y, expected), (dx, expected_dx)]:
            assert_close(fetch(result)[part], wanted, TOLERANCE)
        totals = {name: total + expected_grads[name] for name, total in totals.items()}
    for name, total in totals.items():
        assert_close(grads[name], total, TOLERANCE, name)
    assert_close(state.sums, expected_state.sums, TOLERANCE)
    assert_same(state.position, expected_state.position)


def test_equal_inputs_give_equal_bits(device):
    layer, x = make_layer(device, kv_heads=2), normal((3, 70, 64), device)

    def run():
        y, pullback = layer.vjp(x)
        dx, grads = pullback(x)
        return np.concatenate([fetch(result).ravel() for result in (layer(x), y, dx, *grads.values())])

    first = run()
    for _ in range(19):
        assert_same(run(), first)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, 1:65],
        lambda x: x[:, ::-1, ::2],
        lambda x: np.broadcast_to(x[:, :1, :64], (2, 20, 64)),
    ],
    ids=["misaligned", "reversed and strided", "broadcast"],
)
def test_takes_any_view(device, view):
    layer, buffer = make_layer(device), normal((2, 20, 128))
    x, dense = view(put(device, buffer)), put(device, view(buffer))
    assert_close(layer(x), layer(dense), TOLERANCE)
    assert_close(layer.vjp(x)[1](x)[0], layer.vjp(dense)[1](dense)[0], TOLERANCE)


@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0)])
def test_empty_input_gives_zero_gradients_and_leaves_the_state_alone(device, batch, length):
    layer, x = make_layer(device), normal((batch, length, 64), device)
    state = layer.init_state(batch)
    layer(normal((batch, 3, 64), device), state=state)
    before = state.copy()
    assert layer(x, state=state).shape == x.shape
    assert_same_state(state, before)
    dx, grads = layer.vjp(x)[1](x)
    assert dx.shape == x.shape
    assert not any(fetch(grad).any() for grad in grads.values())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 24}, ValueError, "dim must be a multiple of head_dim, 16, got 24"),
        ({"dim": 0}, ValueError, "dim must be at least 1"),
        ({"dim": 64.0}, TypeError, "dim must be an integer"),
        ({"kv_heads": 3}, ValueError, "kv_heads must divide the 4 heads, got 3"),
        ({"kv_heads": 0}, ValueError, "kv_heads must be at least 1"),
        ({"head_dim": 0}, ValueError, "head_dim must be at least 1"),
        ({"passes": 3}, ValueError, "passes must be 1 or 2"),
        ({"dtype": np.int8}, TypeError, "dtype must be bfloat16"),
        ({"rng": "seed"}, TypeError, "rng must be a seed"),
    ],
)
def test_bad_sizes_are_refused(options, error, message):
    with pytest.raises(error, match=f"^Phalanx: {message}"):
        cs.nn.Phalanx(**{"dim": 64, "device": "cpu", **options})


@pytest.mark.parametrize(
    ("shape", "dtype", "cu_seqlens", "error", "message"),
    [
        ((3, 64), F32, None, ValueError, r"x must have shape \[B, T, 64\], got \[3, 64\]"),
        ((1, 3, 32), F32, None, ValueError, r"x must have shape \[B, T, 64\]"),
        ((1, 3, 64), F16, None, TypeError, "x must be float32, got float16"),
        ((1, 3, 64), F32, [0, 4], ValueError, "cu_seqlens must start with 0"),
    ],
)
def test_refused_call_leaves_the_state_alone(device, shape, dtype, cu_seqlens, error, message):
    layer, x = make_layer(device), normal(shape, device, dtype)
    state = layer.init_state(1)
    with pytest.raises(error, match=f"^Phalanx: {message}"):
        layer(x, state=state, cu_seqlens=cu_seqlens)
    assert_same_state(state, layer.init_state(1))
    with pytest.raises(error, match=f"^Phalanx: {message}"):
        layer.vjp(x, cu_seqlens=cu_seqlens)


def test_refuses_a_state_of_another_batch(device):
    layer = make_layer(device)
    with pytest.raises(ValueError, match=r"state\.sums must have shape \[2, 2, 4, 16\], got \[1, 2, 4, 16\]"):
        layer(normal((2, 3, 64), device), state=layer.init_state(1))


@pytest.mark.parametrize("widths", [WIDTHS, GROUPED], ids=["full", "grouped"])
@pytest.mark.parametrize("length", [1, 17, 63, 65, 129, 300])
def test_mix_reads_nothing_past_the_ends(device, widths, length):
    projected, dz = mix_inputs(widths, 2, length)
    z, pullback = mix_vjp(Guarded(device, projected).view, widths)
    assert_mix_matches_oracle(z, pullback(Guarded(device, dz).view), projected, dz, widths)


def test_mix_gives_zero_after_the_last_sequence(device):
    projected, dz = mix_inputs(GROUPED, 1, 60)
    projected[:, 21:] = dz[:, 21:] = np.nan
    z, pullback = mix_vjp(put(device, projected), GROUPED, cu_seqlens=[0, 21])
    z, dprojected = fetch(z), fetch(pullback(put(device, dz)))
    assert not z[:, 21:].any()
    assert not dprojected[:, 21:].any()
    assert_mix_matches_oracle(z[:, :21], dprojected[:, :21], projected[:, :21], dz[:, :21], GROUPED)


def test_mix_takes_saturated_gates(device):
    projected, dz = mix_inputs(WIDTHS, 1, 40)
    for name in "ab":
        logits = projected[..., WIDTHS.columns[name]]
        logits[:, ::3], logits[:, 1::3] = 1000, -1000
    z, pullback = mix_vjp(put(device, projected), WIDTHS)
    assert_mix_matches_oracle(z, pullback(put(device, dz)), projected, dz, WIDTHS)


def test_mix_gives_the_same_bits_in_chunks_and_in_any_batch(device):
    projected, _ = mix_inputs(GROUPED, 5, 48)
    whole = fetch(mix(put(device, projected), GROUPED))
    state = cs.swr_state(1, GROUPED.heads, device=device)
    for start, end in pairwise([0, 5, 6, 26, 48]):
        part = np.s_[3:4, start:end]
        assert_same(mix(put(device, projected[part]), GROUPED, state=state), whole[part])


def test_project_and_mix_rounds_the_projection_as_training_does(device):
    # Whole numbers, so that sums are exact in any order, and large enough that bfloat16 has to round them.
    rng = np.random.default_rng(0)
    shapes = [(2, 40, 128), (WIDTHS.total, 128), (WIDTHS.total,)]
    x, weight, bias = (rng.integers(-16, 17, shape) for shape in shapes)
    bias[WIDTHS.columns["v"]] = 0
    x, weight, bias = put(device, x / 1024, BF16), put(device, weight, BF16), put(device, bias / 16, BF16)
    assert_same(project_and_mix(x, weight, bias, WIDTHS), mix(cs.linear(x, weight, bias), WIDTHS))


@pytest.mark.cuda
def test_mix_takes_more_than_65535_sequences():
    one, dz = mix_inputs(WIDTHS, 1, 2)
    projected, dzs = (np.broadcast_to(put("cuda", x), (65537, *x.shape[1:])) for x in (one, dz))
    z, pullback = mix_vjp(projected, WIDTHS)
    assert_mix_matches_oracle(z[-1:], pullback(dzs)[-1:], one, dz, WIDTHS)


@pytest.mark.cuda
@pytest.mark.usefixtures("large_gpu")
def test_mix_reaches_offsets_past_32_bits():
    length, tail = 16 * (2**31 // (16 * WIDTHS.total) + 4), 48
    projected_tail, dz_tail = mix_inputs(WIDTHS, 1, tail)
    projected, dz = (cs.zeros((1, length, x.shape[2]), device="cuda") for x in (projected_tail, dz_tail))
    assert (length - tail) * WIDTHS.total > 2**31
    overwrite(projected[:, -tail:], projected_tail)
    overwrite(dz[:, -tail:], dz_tail)
    z, pullback = mix_vjp(projected, WIDTHS)
    assert_mix_matches_oracle(z[:, -tail:], pullback(dz)[:, -tail:], projected_tail, dz_tail, WIDTHS)

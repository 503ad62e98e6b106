"""Attention on odd views, at extreme sizes, and with packing that is hostile or that changes."""

import gemm_helpers
import numpy as np
import pytest
from array_helpers import fetch
from attention_helpers import (
    DIM,
    INF,
    NAN,
    along_first,
    assert_near,
    assert_tokens,
    filled,
    formula,
    random_qkv,
)
from gemm_helpers import LAYOUTS, Place, gpu_only, normal, planned_views

import cuspear as cs
from cuspear.dtypes import BF16, F32, I32
from cuspear.ops.dispatch import copy
from cuspear.runtime import libraries
from cuspear.runtime.guards import GuardedMemory
from cuspear.runtime.target import HOPPER, PORTABLE

place = gemm_helpers.place
every_rung = pytest.mark.parametrize(
    "attention", [cs.flash_attention, cs.naive_attention, cs.tiled_attention], ids=lambda f: f.__name__
)
both_precisions = pytest.mark.parametrize("dtype", [BF16, F32], ids=str)


def mean_of(place, values, dtype=BF16, **options):
    """Attention with equal scores."""
    zeros = place.put(along_first([0] * len(values), dtype=dtype))
    return cs.flash_attention(zeros, zeros, place.put(filled(values, dtype=dtype)), **options)


@gpu_only
@pytest.mark.parametrize("queries", [1, 130])
def test_offsets_beyond_32_bits(place, queries):
    small = random_qkv(2, 1, 1, queries, 130)
    buffer = cs.zeros((2, 2**31 // DIM + 8, DIM), device="cuda")  # Its second row starts past 2^31.
    q, k, v, out = (buffer[:, None, 130 * i : 130 * i + x.shape[2]] for i, x in enumerate([*small, small[0]]))
    for view, values in zip((q, k, v), small, strict=True):
        copy(place.put(values), out=view)
    wanted = formula(*small)[0]
    assert_near(cs.flash_attention(q, k, v, out=out), wanted)
    assert_near(cs.naive_attention(q, k, v), wanted)
    assert_near(cs.tiled_attention(q, k, v), wanted)


@every_rung
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_than_65535_sequences_or_heads(place, attention, batch, heads):
    dim = DIM if place.device == "cuda" else 1  # The CPU has no grid to outgrow.
    v = place.put(filled(np.arange(65536) % 251, dim).reshape(batch, heads, 1, dim))
    zeros = cs.zeros(v.shape, device=place.device)
    np.testing.assert_array_equal(fetch(attention(zeros, zeros, v)), fetch(v))


@every_rung
@both_precisions
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_view_is_read(place, attention, layout, dtype):
    arrays = random_qkv(2, 2, 1, 70, 90, dtype=dtype)
    out = attention(*(place.view(x, layout) for x in arrays), is_causal=True)
    assert_near(out, formula(*arrays, is_causal=True)[0])


@both_precisions
@pytest.mark.parametrize("backend", [HOPPER, PORTABLE])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("queries", "dim"), [(1, DIM), (20, DIM), (20, 37)])
def test_narrow_copies_get_contiguous_channels(queries, dim, layout, backend, dtype):
    """One float32 is a whole cp.async, so an alignment of 4 bytes does not show that the next one follows."""
    arrays = random_qkv(2, 2, 1, queries, 90, dim, dtype)
    for index, x in enumerate(arrays):
        qkv = [*arrays[:index], Place("cpu").view(x, layout), *arrays[index + 1 :]]
        views = planned_views(lambda qkv=qkv: cs.flash_attention(*qkv), ["q", "k", "v"], backend)
        assert [view.strides[-1] for view in views] == [1, 1, 1]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_view_of_a_mask_is_read(place, layout):
    arrays, mask = random_qkv(1, 2, 1, 70, 90), normal((70, 90), F32)
    out = cs.flash_attention(*map(place.put, arrays), mask=place.view(mask, layout))
    assert_near(out, formula(*arrays, mask=mask)[0])


@pytest.mark.parametrize("queries", [1, 130])
def test_float32_keeps_the_bits_that_tf32_drops(place, queries):
    fine = 1 + 2.0**-12 + 2.0**-19
    q, k, v = (
        along_first([fine] * queries, dtype=F32),
        np.zeros((1, 1, 70, DIM), F32),
        filled([fine] * 70, dtype=F32),
    )
    k[..., 0, 0] = 32 * fine  # It outweighs the rest entirely.
    out, lse = cs.flash_attention(*map(place.put, (q, k, v)), scale=1, return_lse=True)
    np.testing.assert_allclose(fetch(out), fine, rtol=2.0**-22)
    np.testing.assert_allclose(fetch(lse), 32 * fine**2, rtol=2.0**-21)


@every_rung
@pytest.mark.parametrize("shape", [(1, 2, 90, DIM), (2, 1, 90, DIM), (2, 2, 1, DIM), (2, 2, 90, 1)], ids=str)
def test_broadcast_views_are_read(place, attention, shape):
    whole, part = (2, 2, 90, DIM), normal(shape, scale=0.5)
    view = np.broadcast_to(place.put(part), whole)
    assert_near(attention(view, view, view), formula(*[np.broadcast_to(part, whole)] * 3)[0])


@both_precisions
@pytest.mark.parametrize("length", [1, 17, 63, 65, 129])
@pytest.mark.parametrize("layout", ["aligned", "misaligned", "reversed"])
def test_tails_are_neither_read_nor_written(place, length, layout, dtype):
    q, k, v = (place.view(x) for x in random_qkv(2, 2, 2, length, length, dtype=dtype))
    wanted = cs.asnumpy(cs.flash_attention(q, k, v), dtype=dtype)
    assert np.isfinite(wanted).all()
    place.check_writes(lambda out: cs.flash_attention(q, k, v, out=out), wanted, LAYOUTS[layout])


@every_rung
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 0, 0), (2, 3, 0)])
def test_empty_arrays(place, attention, batch, queries, keys):
    out = attention(*map(place.put, random_qkv(batch, 2, 1, queries, keys)))
    np.testing.assert_array_equal(fetch(out), np.zeros((batch, 2, queries, DIM)), strict=True)


def test_empty_sequences(place):
    assert mean_of(place, [], cu_seqlens=[0, 0]).shape == (1, 1, 0, DIM)
    assert_tokens(mean_of(place, [NAN, NAN], cu_seqlens=[0]), [0, 0])
    assert_tokens(mean_of(place, [1, 3, 5], cu_seqlens=[0, 0, 2, 2, 3]), [2, 2, 5])


@gpu_only
@both_precisions
@pytest.mark.parametrize("bounds", [[1, 3], [0, 3, 2], [0, 4], [-40, 3], [0, 2**31 - 1], [0, -(2**31), 3]])
def test_malformed_cu_seqlens_on_the_device_stay_in_bounds(place, bounds, dtype):
    guarded = GuardedMemory()
    with guarded.allocating(0x7F):
        q, k, v = (place.view(x) for x in random_qkv(1, 2, 2, 3, 3, dtype=dtype))
        out = cs.zeros(q.shape, dtype=dtype, device="cuda")
        cs.flash_attention(q, k, v, cu_seqlens=place.put(np.array(bounds, I32)), return_lse=True, out=out)
    assert np.isfinite(fetch(out)).all()  # A read past an end would bring in a NaN.
    assert guarded.breaches() == []


@both_precisions
@pytest.mark.parametrize("unowned", [1, 300])
def test_tokens_after_the_last_sequence_give_zero(place, unowned, dtype):
    values = [1, 3, *[NAN] * unowned]
    out = place.put(filled([NAN] * len(values), dtype=dtype))
    _, lse = mean_of(place, values, dtype, cu_seqlens=[0, 2], return_lse=True, out=out)
    assert_tokens(out, [2, 2, *[0] * unowned])
    assert (fetch(lse)[0, 0, 2:] == -INF).all()


@both_precisions
@pytest.mark.parametrize("repeats", [1, 70])
@pytest.mark.parametrize("step", [1, -1])
def test_nan_in_one_sequence_does_not_reach_another(place, step, repeats, dtype):
    zeros, v = (np.repeat(x[::step], repeats) for x in ([NAN, NAN, 0, 0], [NAN, NAN, 1, 3]))
    q, v = place.put(filled(zeros, dtype=dtype)), place.put(filled(v, dtype=dtype))
    out = cs.flash_attention(q, q, v, cu_seqlens=[0, 2 * repeats, 4 * repeats])
    assert_tokens(out, zeros + 2)


@pytest.mark.parametrize("replayed", [False, True])
def test_lengths_that_change_in_place_are_read_afresh(place, replayed):
    zeros, v = place.put(along_first([0] * 4)), place.put(filled([1, 3, 5, 7]))
    for name, first, second, wanted in [
        ("cu_seqlens", [0, 2, 4], [0, 1, 4], ([2, 2, 6, 6], [1, 5, 5, 5])),
        ("kv_lengths", [2], [3], ([2] * 4, [3] * 4)),
    ]:
        bound = {name: place.put(np.array(first, I32))}
        graph = cs.capture(cs.flash_attention, zeros, zeros, v, **bound) if replayed else None
        for values, result in zip((first, second), wanted, strict=True):
            copy(place.put(np.array(values, I32)), out=bound[name])
            assert_tokens(
                graph(zeros, zeros, v) if graph else cs.flash_attention(zeros, zeros, v, **bound), result
            )


@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_lengths_of_any_integer_type(place, dtype):
    assert_tokens(mean_of(place, [1, 3, 5], cu_seqlens=place.put(np.array([0, 2, 3], dtype))), [2, 2, 5])
    assert_tokens(mean_of(place, [1, 3, 5], kv_lengths=place.put(np.array([2], dtype))), [2, 2, 2])


@every_rung
@both_precisions
@pytest.mark.parametrize(("length", "kept"), [(64, 5), (400, 341)])
def test_later_tokens_do_not_change_the_bits_of_earlier_ones(place, attention, dtype, length, kept):
    first, second = (random_qkv(1, 2, 2, length, length, dtype=dtype, seed=seed) for seed in (0, 1))
    for old, new in zip(first, second, strict=True):
        new *= 4
        new[:, :, :kept] = old[:, :, :kept]
    results = [fetch(attention(*map(place.put, x), is_causal=True))[:, :, :kept] for x in (first, second)]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_out_may_be_an_input(place, which):
    arrays = random_qkv(1, 2, 2, 300, 300)
    placed = [place.put(x) for x in arrays]
    assert cs.flash_attention(*placed, out=placed[which]) is placed[which]
    assert_near(placed[which], formula(*arrays)[0])


@gpu_only
def test_work_goes_on_the_current_stream(place):
    cuda = libraries.cupy().cuda
    zeros, v, values = (place.put(filled(x)) for x in ([0, 0], [0, 0], [1, 3]))
    ballast = cs.zeros((2, 1 << 26), dtype=F32, device="cuda")
    cs.flash_attention(zeros, zeros, copy(v))  # Compiles now, so that the calls below are quick.
    copy(ballast[0], out=ballast[1])
    cuda.Device().synchronize()
    with cs.stream(cuda.Stream(non_blocking=True)) as stream:
        for _ in range(50):  # Keeps the stream busy, so that a launch on another would still see zeros in v.
            copy(ballast[0], out=ballast[1])
        copy(values, out=v)
        out = cs.flash_attention(zeros, zeros, v)
        stream.synchronize()
        assert_tokens(out, [2, 2])


@gpu_only
@pytest.mark.parametrize("size", [(4, 8, 8, 1100, 1100), (2, 8, 2, 1, 9000)], ids=["prefill", "decode"])
def test_every_run_gives_the_same_bits(place, size):
    arrays = [place.put(x) for x in random_qkv(*size)]
    results = [cs.flash_attention(*arrays, is_causal=True) for _ in range(20)]
    assert len({cs.asnumpy(x, dtype=BF16).tobytes() for x in results}) == 1

"""The gradients of flash attention: against finite differences, on worked inputs, and at the edges."""

import tracemalloc

import gemm_helpers
import numpy as np
import pytest
from array_helpers import fetch
from attention_helpers import DIM, NAN, along_first, assert_near, assert_tokens, filled, formula, random_qkv
from gemm_helpers import LAYOUTS, gpu_only, integers, normal

import cuspear as cs
from cuspear.dtypes import BF16, F32, F64, I32
from cuspear.ops.attention_vjp import joined_attention_vjp
from cuspear.ops.dispatch import copy, dry_run
from cuspear.runtime.guards import GuardedMemory
from cuspear.runtime.target import HOPPER, PORTABLE, Target, planned_for
from cuspear.testing.families.attention_backward import backward_tolerance

place = gemm_helpers.place
both_precisions = pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
both_orders = pytest.mark.parametrize("deterministic", [False, True])


def random_inputs(*size, **options):
    """q, k, v and dout."""
    q, k, v = random_qkv(*size, **options)
    return q, k, v, normal(q.shape, q.dtype, seed=99)


def gradients(arrays, **options):
    *qkv, dout = arrays
    return cs.flash_attention_vjp(*qkv, **options)[1](dout)


def assert_gradients(got, arrays, **options):
    """`got` agrees with the reference in float64."""
    wanted = gradients([np.asarray(x, F64) for x in arrays], **options)
    for result, expected in zip(got, wanted, strict=True):
        assert_near(result, expected, backward_tolerance(result.dtype))


def bits(array):
    return cs.asnumpy(array, dtype=array.dtype).tobytes()


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (70, 70, {}),
        (70, 90, {"is_causal": True}),
        (90, 20, {"is_causal": True, "scale": -0.7}),
        (140, 150, {"window": (9, 4)}),
        (70, 75, {"mask": np.random.default_rng(0).random((4, 70, 75)) < 0.05}),
        (70, 75, {"mask": np.random.default_rng(0).standard_normal((70, 75))}),
        (90, 90, {"cu_seqlens": [0, 0, 7, 80], "is_causal": True}),
        (90, 90, {"cu_seqlens": [0, 70, 90], "mask": np.random.default_rng(0).random((90, 90)) < 0.5}),
        (70, 80, {"layout": "bthd", "window": (None, 3)}),
    ],
)
def test_the_reference_matches_finite_differences(queries, keys, options):
    arrays = random_inputs(1 if "cu_seqlens" in options else 2, 4, 2, queries, keys, dim=5, dtype=F64)
    *qkv, dout = (x.swapaxes(1, 2) if "layout" in options else x for x in arrays)
    step = 1e-5
    for which, gradient in enumerate(gradients([*qkv, dout], **options)):
        for seed in (10, 11):
            direction = normal(gradient.shape, F64, seed)
            moved = (
                [x + t * direction if i == which else x for i, x in enumerate(qkv)] for t in (step, -step)
            )
            above, below = (np.vdot(cs.flash_attention(*x, **options), dout) for x in moved)
            assert np.vdot(gradient, direction) == pytest.approx((above - below) / (2 * step), rel=1e-6)


def test_memory_is_linear_in_length():
    length = 4096
    x = normal((1, 1, length, 8), F32)
    tracemalloc.start()
    gradients([x] * 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < length * length  # A quarter of the scores' bytes.

    x = np.empty((1, 1, 2**20, 128), BF16)
    with dry_run(Target()) as plans:
        gradients([x] * 4)
    assert sum(b.size * b.dtype.itemsize for b in plans[-1].buffers) < 5.1 * x.nbytes  # 3 are the gradients.


def test_the_results_are_those_of_the_forward_pass(place):
    *qkv, dout = arrays = random_inputs(2, 4, 2, 70, 90)
    out = place.put(np.zeros_like(dout))
    (y, lse), pullback = cs.flash_attention_vjp(*map(place.put, qkv), return_lse=True, out=out)
    assert y is out
    assert [bits(y), bits(lse)] == list(map(bits, cs.flash_attention(*map(place.put, qkv), return_lse=True)))
    assert_near(y, formula(*qkv)[0])
    for dtype in (BF16, F32):  # It casts, and may be called again.
        got = pullback(place.put(dout.astype(dtype)))
        assert got._fields == ("q", "k", "v")
        assert [x.dtype for x in got] == [BF16] * 3
        assert_gradients(got, arrays)


def test_joined_gradients_lie_side_by_side(place):
    *qkv, dout = arrays = [x.swapaxes(1, 2) for x in random_inputs(2, 4, 2, 70, 70)]
    joined = joined_attention_vjp(*map(place.put, qkv), window=(20, 0))[1](place.put(dout))
    parts = joined[:, :, :4], joined[:, :, 4:6], joined[:, :, 6:]
    assert_gradients(parts, arrays, window=(20, 0), layout="bthd")


@pytest.mark.parametrize(("dim", "dtype"), [(DIM, BF16), (DIM, F32), (256, BF16)], ids=str)
def test_queries_that_see_no_key(place, dim, dtype):
    arrays = [filled(x, dim, dtype) for x in ([0] * 5, [0] * 2, [1, 3], [1] * 5)]
    got = gradients(map(place.put, arrays), is_causal=True)
    for result, values in zip(got, ([0] * 5, [0] * 2, [1.5, 0.5]), strict=True):
        assert_tokens(result, values)


@both_precisions
def test_padding_beside_a_very_negative_score_has_no_weight(place, dtype):
    arrays = [along_first([16], dtype=dtype), along_first([-15], dtype=dtype)]
    arrays += filled([3], dtype=dtype), filled([1], dtype=dtype)
    for scale in (1, 2):  # The log-sum-exp serves for the first, and the peak is found for the second.
        for result, value in zip(gradients(map(place.put, arrays), scale=scale), (0, 0, 1), strict=True):
            assert_tokens(result, [value])


@both_precisions
@both_orders
def test_equal_huge_scores_share_their_weight(place, deterministic, dtype):
    arrays = [filled(x, dtype=dtype) for x in ([49152], [49152] * 2, [1, 3], [1])]
    got = gradients(map(place.put, arrays), scale=1 / 8, deterministic=deterministic)
    for result, values in zip(got, ([0], [-32 * 6144, 32 * 6144], [0.5, 0.5]), strict=True):
        assert_tokens(result, values)


@both_precisions
@pytest.mark.parametrize(("scale", "keys"), [(1 / 8, 300), (-0.3, 300), (1 / 8, 50)])
def test_random_huge_scores_pick_one_key(place, scale, keys, dtype):
    q, k, v, dout = random_inputs(1, 2, 1, 2 * keys // 3, keys, dtype=dtype)
    arrays = q * dtype.type(2**15), k * dtype.type(2**15), v, dout
    got = gradients(map(place.put, arrays), scale=scale, is_causal=True)
    wanted = gradients([x.astype(F64) for x in arrays], scale=scale, is_causal=True)
    assert_near(got.v, wanted.v)
    assert np.isfinite(fetch(got.q)).all()
    assert np.isfinite(fetch(got.k)).all()


@pytest.mark.parametrize("dim", [DIM, 128, 256])
def test_a_huge_term_shared_by_some_rows_changes_nothing(place, dim):
    q, k, v, dout = (integers((1, 2, 200, dim), seed=seed) for seed in range(4))
    k[..., 0], q[..., 0] = 2048, 0
    q[:, :, 150::7, 0] = 2048  # The dot products stay exact in float32.
    got = gradients(map(place.put, (q, k, v, dout)), scale=1 / 16)
    wanted = gradients([x.astype(F64) for x in (q, k, v, dout)], scale=1 / 16)
    for result, expected in zip(got, wanted, strict=True):
        assert_near(result[..., 1:], expected[..., 1:], backward_tolerance(BF16))


@pytest.mark.parametrize("bias", [-1e9, np.finfo(F32).min])
def test_a_finite_mask_over_a_whole_row_leaves_it_attending(place, bias):
    arrays = [filled(x) for x in ([0], [0, 0], [1, 3], [1])]
    assert_tokens(gradients(map(place.put, arrays), mask=place.put(np.full((1, 2), bias, F32))).v, [0.5, 0.5])


def test_a_group_of_heads_adds_up(place):
    q, k, v, dout = (filled(x).swapaxes(1, 2) for x in ([0] * 6, [0, 0], [1, 2], [1] * 6))
    assert (fetch(gradients(map(place.put, (q, k, v, dout))).v) == 3).all()


@both_precisions
@both_orders
@pytest.mark.parametrize("bounds", [[0, 70, 133, 205], [0, 70, 75, 76, 133, 205]], ids=["long", "short"])
@pytest.mark.parametrize("spoiled", [slice(0, 70), slice(70, 133), slice(133, 205)], ids=str)
def test_nan_reaches_neither_another_sequence_nor_the_unowned_tokens(
    place, spoiled, bounds, deterministic, dtype
):
    arrays = random_inputs(1, 2, 1, 230, 230, dtype=dtype)
    wanted = gradients([x.astype(F64) for x in arrays], cu_seqlens=bounds)
    for x in (*arrays, *wanted):
        x[:, :, spoiled] = NAN
    for x in arrays:
        x[:, :, 205:] = NAN
    got = gradients(map(place.put, arrays), cu_seqlens=bounds, deterministic=deterministic)
    for result, expected in zip(got, wanted, strict=True):
        assert_near(result, expected, backward_tolerance(dtype))
        assert not fetch(result)[:, :, 205:].any()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("length", "dim"), [(17, 37), (129, DIM)])
def test_views_inside_poison_are_read(place, length, dim, layout):
    arrays = random_inputs(2, 2, 1, length, length, dim=dim)
    assert_gradients(gradients([place.view(x, LAYOUTS[layout]) for x in arrays]), arrays)


def test_broadcast_views_are_read(place):
    parts = [normal(shape) for shape in ((1, 2, 90, DIM), (2, 1, 90, DIM), (1, 1, 90, DIM), (1, 1, 1, DIM))]
    whole = (2, 2, 90, DIM)
    got = gradients([np.broadcast_to(place.put(x), whole) for x in parts])
    assert_gradients(got, [np.broadcast_to(x, whole) for x in parts])


@pytest.mark.parametrize(
    "size", [(0, 2, 1, 3, 3), (2, 0, 1, 3, 3), (2, 2, 1, 0, 3), (2, 2, 1, 3, 0)], ids=str
)
def test_empty_arrays(place, size):
    arrays = random_inputs(*size)
    for result, x in zip(gradients(map(place.put, arrays)), arrays[:3], strict=True):
        np.testing.assert_array_equal(fetch(result), np.zeros(x.shape), strict=True)


@pytest.mark.parametrize(("tokens", "bounds"), [(0, [0, 0]), (2, [0]), (2, [0, 0, 0])])
def test_no_sequence_has_a_token(place, tokens, bounds):
    for result in gradients([place.put(filled([NAN] * tokens))] * 4, cu_seqlens=bounds):
        assert_tokens(result, [0] * tokens)


@gpu_only
@pytest.mark.parametrize("bounds", [[1, 3], [0, 3, 2], [0, 4], [-40, 3], [0, 2**31 - 1], [0, -(2**31), 3]])
def test_malformed_cu_seqlens_on_the_device_stay_in_bounds(place, bounds):
    guarded = GuardedMemory()
    with guarded.allocating(0x7F):
        gradients(map(place.put, random_inputs(1, 2, 2, 3, 3)), cu_seqlens=place.put(np.array(bounds, I32)))
    assert guarded.breaches() == []


@gpu_only
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("sequences", [1, 6, 60])
def test_no_job_waits_for_one_that_malformed_cu_seqlens_left_out(place, sequences, is_causal):
    arrays = list(map(place.put, random_inputs(1, 2, 1, 1500, 1500)))
    guarded = GuardedMemory()
    for bounds in np.random.default_rng(0).integers(-100, 1600, (20, sequences + 1), I32):
        with guarded.allocating(0x7F):
            gradients(arrays, cu_seqlens=place.put(bounds), is_causal=is_causal, deterministic=True)
    assert guarded.breaches() == []


@gpu_only
def test_offsets_beyond_32_bits(place):
    arrays = random_inputs(2, 1, 1, 130, 130)
    buffer = cs.zeros((2, 2**31 // DIM + 8, DIM), device="cuda")  # Its second row starts past 2^31.
    views = [copy(place.put(x), out=buffer[:, None, 130 * i : 130 * (i + 1)]) for i, x in enumerate(arrays)]
    assert_gradients(gradients(views), arrays)


@gpu_only
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_than_65535_sequences_or_heads(place, batch, heads):
    dout = place.put(filled(np.arange(65536) % 251).reshape(batch, heads, 1, DIM))
    zeros = cs.zeros(dout.shape, device=place.device)
    assert bits(gradients([zeros, zeros, zeros, dout]).v) == bits(dout)


def test_a_graph_reads_cu_seqlens_afresh(place):
    zeros, dout, bounds = (
        place.put(filled([0] * 4)),
        place.put(filled([1, 3, 5, 7])),
        place.put(np.zeros(3, I32)),
    )
    graph = cs.capture(lambda dout: gradients([zeros, zeros, zeros, dout], cu_seqlens=bounds).v, dout)
    for values, wanted in [([0, 2, 4], [2, 2, 6, 6]), ([0, 1, 4], [1, 5, 5, 5])]:
        copy(place.put(np.array(values, I32)), out=bounds)
        assert_tokens(graph(dout), wanted)


@gpu_only
@both_orders
@pytest.mark.parametrize("dim", [DIM, 128])
@pytest.mark.parametrize("size", [(2, 8, 2, 1100, 1100), (1, 1, 1, 2500, 2500)], ids=str)
def test_every_run_gives_the_same_bits(place, size, dim, deterministic):
    *qkv, dout = map(place.put, random_inputs(*size, dim=dim))
    _, pullback = cs.flash_attention_vjp(*qkv, is_causal=True, deterministic=deterministic)
    promised = slice(0 if deterministic else 1, None)
    assert len({b"".join(map(bits, pullback(dout)[promised])) for _ in range(20)}) == 1


@gpu_only
@pytest.mark.parametrize("is_causal", [False, True])
def test_ordered_sums_need_no_more_blocks_than_the_card_holds(place, is_causal):
    *qkv, dout = arrays = random_inputs(1, 24, 24, 1000, 1000)
    _, pullback = cs.flash_attention_vjp(*map(place.put, qkv), is_causal=is_causal, deterministic=True)
    with planned_for(1000):
        runs = [pullback(place.put(dout)) for _ in range(5)]
    assert len({bits(run.q) for run in runs}) == 1
    assert_gradients([x[:, -1:] for x in runs[0]], [x[:, -1:] for x in arrays], is_causal=is_causal)


@pytest.mark.parametrize("backend", [HOPPER, PORTABLE])
@pytest.mark.parametrize(("heads", "queries", "keys"), [(32, 2048, 2048), (1, 65536, 77)])
def test_few_keys_still_fill_the_card(backend, heads, queries, keys):
    q, k = np.empty((1, heads, queries, DIM), BF16), np.empty((1, 1, keys, DIM), BF16)
    with dry_run(Target(backend=backend)) as plans:
        gradients([q, k, k, q])
    assert plans[-1].launches[1].grid[0] >= 8 * -(-keys // 128)


def launched(q_shape, k_shape, **options):
    """The names of the pullback's kernels, and its buffers."""
    q, k = np.empty(q_shape, BF16), np.empty(k_shape, BF16)
    with dry_run(Target()) as plans:
        gradients([q, k, k, q], **options)
    return [launch.unit.kernel.name.split("::")[-1] for launch in plans[-1].launches], plans[-1].buffers


def test_short_sequences_take_one_launch_and_no_scratch():
    kernels, buffers = launched((512, 8, 16, DIM), (512, 2, 16, DIM))
    assert kernels == ["short_sequences"]
    assert len(buffers) == 3


@pytest.mark.parametrize(
    ("heads", "length", "has_chains"), [(2, 4096, True), (128, 4096, False), (1, 2**20, False)]
)
def test_dq_has_copies_only_where_blocks_would_wait_long(heads, length, has_chains):
    shape = (1, heads, length, DIM)
    _, buffers = launched(shape, shape, deterministic=True)
    assert (max(buffer.size for buffer in buffers) > 2 * np.prod(shape)) == has_chains


@pytest.mark.parametrize("backend", [HOPPER, PORTABLE])
@pytest.mark.parametrize("length", [20, 60, 600])
@both_precisions
@both_orders
def test_every_head_dim_fits_shared_memory(backend, length, dtype, deterministic):
    target = Target(backend=backend)
    for dim in range(16, 257, 16):
        with dry_run(target) as plans:
            gradients([np.empty((1, 1, length, dim), dtype)] * 4, deterministic=deterministic)
        assert max(launch.shared_bytes for launch in plans[-1].launches) <= target.shared_bytes


def test_long_sequences_are_found_among_thousands_of_short_ones(place):
    lengths = np.ones(3000, I32)
    lengths[[0, 1023, 1024, 2050, 2999]] = 65, 129, 70, 300, 66
    bounds = [0, *np.cumsum(lengths).tolist()]
    zeros, dout = filled([0] * bounds[-1]), filled(np.repeat(np.arange(3000) % 7 + 1, lengths))
    dv = gradients(map(place.put, (zeros, zeros, zeros, dout)), cu_seqlens=bounds).v
    assert_near(dv, dout.astype(F64))


def test_bad_arguments_are_refused(place):
    q, k, v, dout = map(place.put, random_inputs(1, 2, 2, 5, 5))
    with pytest.raises(ValueError, match="kv_lengths must be None"):
        cs.flash_attention_vjp(q, k, v, kv_lengths=[5])
    with pytest.raises(ValueError, match="out overlaps v"):
        cs.flash_attention_vjp(q, k, v, out=v)
    with pytest.raises(ValueError, match="deterministic"):
        cs.flash_attention_vjp(q, k, v, deterministic="no")
    with pytest.raises(ValueError, match="must divide the 1 heads"):
        cs.flash_attention_vjp(q[:, :1], k, v)
    with pytest.raises(ValueError, match=r"dout must have shape \[1, 2, 5, 64\]"):
        cs.flash_attention_vjp(q, k, v)[1](dout[:, :, :4])

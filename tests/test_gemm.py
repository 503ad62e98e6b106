"""gemm and its two fixed-type forms. Most inputs are small integers, so results are compared exactly."""

import ast
import itertools
from pathlib import Path

import gemm_helpers
import numpy as np
import pytest
from array_helpers import assert_close, fetch
from gemm_helpers import (
    BACKENDS,
    LAYOUTS,
    RAGGED_SIZES,
    K,
    M,
    N,
    assert_exact,
    gpu_only,
    integers,
    layouts,
    normal,
)
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64, I8, I32
from cuspear.kernels.gemm.hopper_tiles import HOPPER_TILES
from cuspear.kernels.gemm.tile import Tile
from cuspear.ops.dispatch import copy, dry_run
from cuspear.runtime import libraries
from cuspear.runtime.plan import ceil_div, round_up
from cuspear.runtime.target import Target, pinned, planned_for
from cuspear.testing.case import ROUNDED_ONCE
from cuspear.testing.gemm_sweep import Work

place = gemm_helpers.place

TRANSPOSES = {"nn": (False, False), "nt": (False, True), "tn": (True, False), "tt": (True, True)}


def operands(m=M, n=N, k=K, dtype=BF16, case="nt", draw=integers):
    """a and b as stored for a transpose case, gemm's keywords for that case, and the product in float64."""
    trans_a, trans_b = TRANSPOSES[case]
    a, b = draw((m, k), dtype, seed=1), draw((k, n), dtype, seed=2)
    keywords = {"trans_a": trans_a, "trans_b": trans_b}
    return a.T if trans_a else a, b.T if trans_b else b, keywords, fetch(a) @ fetch(b)


def result_type(dtype):
    return I32 if dtype == I8 else dtype


def check_product(place, m=M, n=N, k=K, dtype=BF16, case="nt"):
    a, b, keywords, product = operands(m, n, k, dtype, case)
    place.check_writes(
        lambda out: cs.gemm(place.view(a), place.view(b), **keywords, out=out),
        product.astype(result_type(dtype)),
    )


# The reference


def test_reference_matches_the_definition():
    a, b, c = normal((2, 5, 3), F64), normal((4, 5), F64), normal((3, 1), F64)
    expected = np.empty((2, 3, 4))
    for batch, i, j in np.ndindex(expected.shape):
        expected[batch, i, j] = 0.3 * sum(a[batch, k, i] * b[j, k] for k in range(5)) - 1.7 * c[i, 0]
    result = cs.gemm(a, b, alpha=0.3, beta=-1.7, c=c, trans_a=True, trans_b=True)
    assert result.dtype == F64
    assert_close(result, expected, 1e-14)


# Types and precision


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_random_operands_are_rounded_once(place, dtype):
    a, b, keywords, product = operands(dtype=dtype, draw=normal)
    result = cs.gemm(place.put(a), place.put(b), **keywords)
    assert result.dtype == dtype
    assert_close(result, product, ROUNDED_ONCE[dtype])


def test_float32_result_by_out_dtype_or_by_out(place):
    a, b, keywords, product = operands()
    a, b, exact = place.put(a), place.put(b), 257 * product  # Too many bits for bfloat16.
    assert_exact(cs.gemm(a, b, alpha=257, **keywords, out_dtype="float32"), exact, F32)
    place.check_writes(lambda out: cs.gemm(a, b, alpha=257, **keywords, out=out), exact.astype(F32))


def test_tensor_core_gemm_gives_float32(place):
    a, b, _, product = operands()
    c = integers((M, N), F32)
    result = cs.tensor_core_gemm(place.put(a), place.put(b).T, alpha=257, beta=0.5, c=place.put(c))
    assert_exact(result, 257 * product + 0.5 * c, F32)


def test_float16_partial_sums_do_not_overflow(place):
    a = np.array([[256] * 512 + [-256] * 512 + [1]], F16)
    assert_exact(cs.gemm(place.put(a), place.put(np.ones_like(a)), trans_b=True), [[1]], F16)


def test_float32_keeps_all_its_bits_by_default(place):
    identity = np.eye(128, dtype=F32)
    a = np.float32(1 + 2**-12) * identity
    assert_exact(cs.gemm(place.put(a), place.put(identity), trans_b=True), a, F32)


def test_tf32_keeps_ten_bits_of_each_operand(place):
    a, b, keywords, product = operands(dtype=F32, draw=normal)
    result = cs.gemm(place.put(a), place.put(b), **keywords, tf32=True)
    assert result.dtype == F32
    assert (np.abs(fetch(result) - product) <= 2 * 2.0**-10 * (np.abs(a) @ np.abs(b).T)).all()
    a, b, keywords, product = operands(dtype=F32)
    assert_exact(cs.gemm(place.put(a), place.put(b), **keywords, tf32=True), product, F32)


def test_int8_is_not_summed_in_float(place):
    row = place.put(np.full((1, 2049), 127, I8))
    assert_exact(cs.tensor_core_gemm_int8(row, row.T), [[33048321]], I32)


def test_int8_is_scaled_in_integers_over_its_whole_range(place):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (M, K), I8), rng.integers(-128, 128, (N, K), I8)
    a[0] = b[0] = -128
    c = rng.integers(-(2**27), 2**27, (M, N), I32)
    result = cs.gemm(place.put(a), place.put(b), alpha=-301, beta=3, c=place.put(c), trans_b=True)
    assert_exact(result, -301 * (a.astype(np.int64) @ b.T.astype(np.int64)) + 3 * c, I32)


# alpha, beta and c


def test_scalars_of_any_real_type(place):
    a, b, keywords, product = operands()
    c = integers((M, N))
    arrays = {"a": place.put(a), "b": place.put(b), "c": place.put(c)}
    for scale in (0.5, np.float32(0.5), np.float64(0.5), 2, np.int64(2), 0):
        result = cs.gemm(**arrays, alpha=scale, beta=-scale, **keywords)
        assert_exact(result, scale * (product - fetch(c)), BF16)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_c_broadcasts(place, dtype):
    a, b = integers((2, M, K)), integers((2, N, K))
    for shape in [(), (N,), (M, 1), (M, N), (2, 1, N), (2, M, N)]:
        c = integers(shape, dtype)
        result = cs.gemm(place.put(a), place.put(b), beta=2.0, c=place.view(c), trans_b=True)
        assert_exact(result, fetch(a) @ fetch(b).mT + 2 * fetch(c), BF16)


def test_zero_beta_reads_neither_c_nor_out(place):
    a, b, nan = (place.put(np.array([row], BF16)) for row in ([1, 2], [3, 4], [np.nan]))
    for k, expected in ((2, 11), (0, 0)):
        place.check_writes(
            lambda out, k=k: cs.gemm(a[:, :k], b[:, :k], c=nan, trans_b=True, out=out),
            np.array([[expected]], BF16),
        )


def test_an_empty_sum_leaves_beta_times_c(place):
    a, b, keywords, _ = operands(k=0)
    c = integers((M, N))
    assert_exact(
        cs.gemm(place.put(a), place.put(b), beta=2.0, c=place.put(c), **keywords), 2 * fetch(c), BF16
    )


# Shapes


@pytest.mark.parametrize(
    ("dtype", "case"), [*itertools.product([BF16, I8], TRANSPOSES), (F32, "nt"), (F32, "tn")], ids=str
)
def test_transposes(place, dtype, case):
    check_product(place, dtype=dtype, case=case)


@pytest.mark.parametrize(("dtype", "case"), [(BF16, "nt"), (BF16, "tn"), (F32, "nt"), (I8, "nt")], ids=str)
def test_sizes_around_every_tile_edge(place, dtype, case):
    with planned_for(2):  # With so few SMs these sizes get wide tiles, and each block gets several.
        for size in RAGGED_SIZES:
            for m, n, k in [(size, 264, 72), (264, size, 72), (264, 264, size), (size, size, size)]:
                check_product(place, m, n, k, dtype, case)


@pytest.mark.parametrize("place", BACKENDS[:1], indirect=True)
@pytest.mark.parametrize("tile", HOPPER_TILES, ids=str)
def test_each_hopper_tile_with_a_row_more_or_less_than_whole(place, tile):
    with pinned(gemm=tile), planned_for(2):
        for down, across in [(tile.m + 1, 2 * tile.n - 8), (2 * tile.m - 1, tile.n + 8), (9, 3 * tile.n + 8)]:
            m, n = (across + 1, round_up(down, 8)) if tile.swapped else (down, across)
            check_product(place, m, n, 1000)


@pytest.mark.parametrize("place", BACKENDS[:1], indirect=True)
def test_tall_products_whose_tiles_go_row_by_row(place):
    check_product(place, 4099, 264, 1000)
    with pinned(gemm=Tile(128, 80, swapped=True)):
        check_product(place, 299, 2056, 200)


@pytest.mark.parametrize("place", BACKENDS[:1], indirect=True)
def test_a_single_wave_whose_tiles_go_in_patches(place):
    with pinned(gemm=Tile(64, 64)):
        check_product(place, 650, 584, 200)


@pytest.mark.parametrize(
    ("m", "n", "k", "case"),
    [(3072, 768, 4096, "tn"), (440, 4096, 4096, "nt"), (700, 4096, 4096, "nt"), (4038, 1152, 3456, "nn")],
)
def test_the_chosen_tiles_leave_little_of_the_card_idle(m, n, k, case):
    target = Target()
    tile = Work((m, n, k), layout=case).planned_tile(target)
    down, across = (n, m) if tile.swapped else (m, n)
    slots = round_up(ceil_div(down, tile.m) * ceil_div(across, tile.n) * tile.splits, target.sm_count)
    assert m * n * tile.splits / (slots * tile.m * tile.n) > 0.9


def test_a_batch_of_tiny_matrices_is_read_where_it_lies():
    a = np.empty((4096, 7, 7), BF16)
    with dry_run(Target()) as plans:
        cs.gemm(a, a)
    assert [launch.unit.kernel.name for launch in plans[0].launches] == ["gemm::small"]


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "case"),
    [
        (1, 4096, 4099, BF16, "nt"),
        (16, 50257, 768, BF16, "nn"),
        (4096, 3, 4099, F16, "nt"),
        (16, 4099, 4096, F32, "nn"),
        (512, 4096, 4096, F32, "nn"),
    ],
    ids=str,
)
def test_skinny_and_plain_tf32_products_copy_nothing(backend, m, n, k, dtype, case):
    trans_b = TRANSPOSES[case][1]
    a, b = np.empty((m, k), dtype), np.empty((n, k) if trans_b else (k, n), dtype)
    with dry_run(Target(backend=backend)) as plans:
        cs.gemm(a, b, trans_b=trans_b, tf32=dtype == F32)
    assert {launch.unit.kernel.name.split("::")[0] for launch in plans[0].launches} == {"gemm"}


@pytest.mark.parametrize("case", ["nt", "nn"])
def test_few_rows_ignore_what_lies_beside_their_operands(place, case):
    a, b, keywords, product = operands(5, 203, 1099, case=case)

    def among_nans(x):
        padded = np.full((x.shape[0] + 2, x.shape[1] + 4), np.nan, BF16)
        padded[1:-1, 3:-1] = x
        return place.put(padded)[1:-1, 3:-1]

    assert_exact(cs.gemm(among_nans(a), among_nans(b), **keywords), product, BF16)


def test_more_tiles_than_the_card_has_sms(place):
    check_product(place, 2305, 2311, 520)


@pytest.mark.parametrize(
    ("m", "n", "k", "case"),
    [(1, 520, 4099, "nt"), (16, 1024, 4096, "nt"), (17, 65, 8200, "nt"), (M, N, 32771, "tn")],
)
def test_small_results_of_long_sums(place, m, n, k, case):
    a, b, keywords, product = operands(m, n, k, case=case)
    c = integers((m, n))
    place.check_writes(  # However K is split, c is added once.
        lambda out: cs.gemm(
            place.view(a), place.view(b), alpha=0.5, beta=64, c=place.view(c), **keywords, out=out
        ),
        (0.5 * product + 64 * fetch(c)).astype(BF16),
    )


@pytest.mark.parametrize(
    ("batch_a", "batch_b"),
    [((3,), (3,)), ((3,), ()), ((), (3,)), ((1,), (3,)), ((2, 1), (3,)), ((2, 1, 2, 1), (3, 1, 2))],
    ids=str,
)
def test_leading_axes_broadcast(place, batch_a, batch_b):
    a, b = integers((*batch_a, M, K)), integers((*batch_b, N, K))
    expected = (fetch(a) @ fetch(b).mT).astype(BF16)
    assert_exact(cs.gemm(place.put(a), place.put(b), trans_b=True), expected, BF16)
    place.check_writes(lambda out: cs.gemm(place.view(a), place.view(b), trans_b=True, out=out), expected)


@pytest.mark.parametrize(
    ("shape_a", "shape_b"),
    [
        *[((K,), (K,)), ((M, K), (K,)), ((K,), (K, N)), ((2, M, K), (K,)), ((K,), (2, K, N))],
        *[((0, K), (K, N)), ((M, K), (K, 0)), ((M, 0), (0, N)), ((0, M, K), (K, N)), ((0,), (0,))],
    ],
    ids=str,
)
def test_vectors_and_empty_operands_follow_matmul(place, shape_a, shape_b):
    a, b = integers(shape_a, seed=1), integers(shape_b, seed=2)
    assert_exact(cs.gemm(place.put(a), place.put(b)), fetch(a) @ fetch(b), BF16)


def test_batch_past_the_limit_of_a_grid_axis(place):
    a, b = integers((65539, 2, 8), seed=1), integers((65539, 3, 8), seed=2)
    assert_exact(cs.gemm(place.put(a), place.put(b), trans_b=True), fetch(a) @ fetch(b).mT, BF16)


@gpu_only
def test_operand_of_more_than_2_to_the_31_elements(place):
    rows, columns = 2**19 + 1, 4096
    a, last = cs.zeros((rows, columns), device=place.device), integers((1, columns))
    copy(place.put(last), out=a[-1:])

    b, expected = integers((8, columns)), np.zeros((rows, 8))
    expected[-1:] = fetch(last) @ fetch(b).T
    assert_exact(cs.gemm(a, place.put(b), trans_b=True), expected, BF16)

    b = np.full((rows, 8), 2, BF16)
    assert_exact(cs.gemm(a, place.put(b), trans_a=True), fetch(last).T @ fetch(b[-1:]), BF16)


@gpu_only
def test_result_of_more_than_2_to_the_31_elements(place):
    rows, columns = 2**19 + 1, 4096
    a, b = integers((rows, 8)), integers((columns, 8))
    out = cs.zeros((rows, columns), device=place.device)
    cs.gemm(place.put(a), place.put(b), trans_b=True, out=out)
    for start in (0, rows // 2 - 65, rows - 130):  # The middle part straddles 2^31 bytes.
        part = slice(start, start + 130)
        assert_exact(out[part], fetch(a[part]) @ fetch(b).T, BF16)


# Views


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_views(place, layout):
    a, b, keywords, product = operands(65, 63, 129)
    c = integers(product.shape)
    arrays = {"a": place.view(a, layout), "b": place.view(b, layout), "c": place.view(c, layout)}
    expected = (product + fetch(c)).astype(BF16)
    place.check_writes(lambda out: cs.gemm(**arrays, beta=1.0, **keywords, out=out), expected, layout)


@pytest.mark.parametrize(
    ("shape_a", "shape_b"), [((1, K), (N, K)), ((M, K), (N, 1)), ((1, 1), (1, 1))], ids=str
)
def test_operands_with_zero_strides(place, shape_a, shape_b):
    a, b = integers(shape_a, seed=1), integers(shape_b, seed=2)
    library = np if place.device == "cpu" else libraries.cupy()
    wide_a, wide_b = library.broadcast_to(place.put(a), (M, K)), library.broadcast_to(place.put(b), (N, K))
    expected = np.broadcast_to(fetch(a), (M, K)) @ np.broadcast_to(fetch(b), (N, K)).T
    assert_exact(cs.gemm(wide_a, wide_b, trans_b=True), expected, BF16)


def test_out_may_be_an_operand(place):
    a = place.put(np.ones((2048, 2048), BF16))
    assert cs.gemm(a, a, trans_b=True, out=a) is a
    assert_exact(a, np.full(a.shape, 2048), BF16)


def test_out_may_be_c_or_overlap_it(place):
    a, b, keywords, product = operands()
    c = integers((M + 1, N))
    for rows in (slice(0, M), slice(1, M + 1)):
        buffer = place.put(c)
        cs.gemm(place.put(a), place.put(b), beta=1.0, c=buffer[:M], **keywords, out=buffer[rows])
        assert_exact(buffer[rows], product + fetch(c[:M]), BF16)


def test_nan_stays_in_its_row_and_column(place):
    a, b, keywords, product = operands()
    a[5, -1] = b[-1, 0] = product[5] = product[:, -1] = np.nan
    assert_exact(cs.gemm(place.put(a), place.put(b), **keywords), product, BF16)


@given(
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(0, 140)),
    batches=mutually_broadcastable_shapes(num_shapes=2, max_dims=2, max_side=3),
    transposes=st.tuples(st.booleans(), st.booleans()),
    views=st.tuples(layouts, layouts, layouts, layouts),
    beta=st.sampled_from([0.0, -2.0]),
)
def test_any_shapes_and_strides(place, sizes, batches, transposes, views, beta):
    (m, n, k), (batch_a, batch_b), (trans_a, trans_b) = sizes, batches.input_shapes, transposes
    a, b, c = integers((*batch_a, m, k), seed=1), integers((*batch_b, k, n), seed=2), integers((m, n))
    stored = {"a": a.mT if trans_a else a, "b": b.mT if trans_b else b, "c": c}
    arrays = {
        name: place.view(x, layout) for (name, x), layout in zip(stored.items(), views[:3], strict=True)
    }
    place.check_writes(
        lambda out: cs.gemm(**arrays, beta=beta, trans_a=trans_a, trans_b=trans_b, out=out),
        (fetch(a) @ fetch(b) + beta * fetch(c)).astype(BF16),
        views[3],
    )


# Repeated calls, streams and graphs


@pytest.mark.parametrize(("m", "n", "k"), [(M, N, K), (16, 1024, 4096)])
def test_every_run_gives_the_same_bits(place, m, n, k):
    a, b, keywords, _ = operands(m, n, k, draw=normal)
    a, b = place.put(a), place.put(b)
    runs = [
        cs.gemm(a, b, **keywords, out_dtype=F32) for _ in range(20)
    ]  # Rounding would hide a changed order.
    assert len({fetch(run).tobytes() for run in runs}) == 1


def test_each_product_waits_for_the_one_before(place):
    x, shift = integers((M, K)), place.put(np.roll(np.eye(K), 1, axis=0).astype(BF16))
    result = place.put(x)
    for _ in range(50):
        result = cs.gemm(result, shift, trans_b=True)
    assert_exact(result, np.roll(x, 50, axis=1), BF16)


@gpu_only
def test_work_goes_on_the_current_stream(place):
    cupy = libraries.cupy()
    source = (
        'extern "C" __global__ void stall() { for (long long t = clock64(); clock64() - t < 50000000;); }'
    )
    stall = cupy.RawKernel(source, "stall")
    a, b, keywords, product = operands()
    late, a, b = place.put(np.zeros_like(a)), place.put(a), place.put(b)
    out = cs.gemm(late, b, **keywords)
    cs.gemm(late, b, **keywords, out=out)  # Planned now, so that the call below comes during the stall.
    cupy.cuda.Device().synchronize()

    stream = cupy.cuda.Stream(non_blocking=True)
    with cs.stream(stream):
        stall((1,), (1,), ())
        late.data.copy_from_device_async(a.data, a.nbytes, stream)
        cs.gemm(late, b, **keywords, out=out)
        stream.synchronize()
        assert_exact(out, product, BF16)


@pytest.mark.parametrize(("m", "n", "k"), [(M, N, K), (16, 1024, 4096)])
def test_capture_runs_nothing_and_each_replay_accumulates(place, m, n, k):
    def accumulate(a, *, b, total):
        return cs.gemm(a, b, beta=1.0, c=total, trans_b=True, out=total)

    a, b, _, product = operands(m, n, k)
    total = place.put(np.zeros((m, n), F32))
    graph = cs.capture(accumulate, place.put(a), b=place.put(b), total=total)
    assert_exact(total, np.zeros((m, n)), F32)
    graph(place.put(a))
    assert_exact(total, product, F32)
    graph(place.put(a + a))
    assert_exact(total, 3 * product, F32)


@pytest.mark.parametrize(
    ("op", "dtype", "out_dtype"),
    [("gemm", F32, F32), ("tensor_core_gemm", BF16, F32), ("tensor_core_gemm_int8", I8, I32)],
    ids=str,
)
def test_every_product_can_be_captured(place, op, dtype, out_dtype):
    a, b, _, product = operands(dtype=dtype)
    b = place.put(b).T
    graph = cs.capture(
        lambda a: getattr(cs, op)(a, b), place.put(np.zeros_like(a))
    )  # CuPy would refuse cuBLAS.
    assert_exact(graph(place.put(a)), product, out_dtype)


def test_gpu_code_uses_no_library_product():
    banned = {"cublas", "dot", "einsum", "matmul", "tensordot"}
    package = Path(cs.__file__).parent
    paths = [
        path for folder in ("kernels", "nn", "ops", "runtime") for path in (package / folder).rglob("*.py")
    ]
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            assert not isinstance(node, ast.MatMult), path
            assert not (isinstance(node, ast.Attribute) and node.attr in banned), path


# Errors


def ones(*shape, dtype=BF16):
    return np.ones(shape, dtype)


INT8 = {"a": ones(2, 3, dtype=I8), "b": ones(3, 4, dtype=I8)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "a must be a NumPy, CuPy or other DLPack array, got list"),
        ({"b": None}, TypeError, "b must be an array, got None"),
        ({"a": ones(2, 3, dtype=I32)}, TypeError, "a must be .* or int8, got int32"),
        ({"b": ones(3, 4, dtype=F16)}, TypeError, "b must be bfloat16, got float16"),
        ({"a": ones()}, ValueError, "a must have at least one axis"),
        ({"b": ones(5, 4)}, ValueError, r".* agree in K, got \[2, 3\] and \[5, 4\]"),
        ({"trans_a": True}, ValueError, r".* agree in K, got \[3, 2\] and \[3, 4\]"),
        ({"a": ones(2, 2, 3), "b": ones(3, 3, 4)}, ValueError, "the leading axes of a and b must broadcast"),
        ({"b": ones(3), "trans_b": True}, ValueError, "trans_b swaps the last two axes"),
        ({"trans_a": "N"}, ValueError, "trans_a must be False or True, got 'N'"),
        ({"alpha": "2"}, TypeError, "alpha must be a real number"),
        ({"alpha": float("nan")}, ValueError, "alpha must be finite"),
        ({"beta": 1e39, "c": ones(2, 4)}, ValueError, "beta must be finite"),
        ({"beta": 1}, ValueError, "beta is 1.0, so c must be given"),
        ({"beta": 1, "c": ones(2, 3)}, ValueError, r"c must broadcast to the result's shape \[2, 4\]"),
        ({"beta": 1, "c": ones(1, 2, 4)}, ValueError, "c must broadcast"),
        ({"beta": 1, "c": ones(2, 4, dtype=F16)}, TypeError, "c must be bfloat16 or float32, got float16"),
        ({"out_dtype": F16}, TypeError, "out_dtype must be bfloat16 or float32 .* got float16"),
        ({"out_dtype": "wide"}, TypeError, "out_dtype must be a NumPy type, got 'wide'"),
        ({"tf32": True}, TypeError, "tf32=True needs float32 operands, got bfloat16"),
        ({"out": ones(4, 2)}, ValueError, r"out must have shape \[2, 4\]"),
        ({"out": ones(2, 4, dtype=F16)}, TypeError, "out must be bfloat16, got float16"),
        ({"out": ones(2, 4), "out_dtype": F32}, TypeError, "out must be float32, got bfloat16"),
        ({**INT8, "alpha": 0.5}, ValueError, "alpha must be a whole number"),
        ({**INT8, "alpha": 2**24 + 1}, ValueError, "alpha must be a whole number"),
        ({**INT8, "beta": 1, "c": ones(2, 4, dtype=F32)}, TypeError, "c must be int32, got float32"),
        ({**INT8, "out_dtype": F32}, TypeError, "out_dtype must be int32"),
    ],
)
def test_bad_arguments_are_named(place, changes, error, message):
    arguments = {"a": ones(2, 3), "b": ones(3, 4), **changes}
    with pytest.raises(error, match=f"^gemm: {message}"):
        cs.gemm(**{name: place.put(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()})


def test_fixed_type_forms_refuse_other_types():
    with pytest.raises(TypeError, match=r"^tensor_core_gemm: a must be bfloat16 or float16, got float32"):
        cs.tensor_core_gemm(ones(2, 2, dtype=F32), ones(2, 2, dtype=F32))
    with pytest.raises(TypeError, match=r"^tensor_core_gemm_int8: a must be int8, got bfloat16"):
        cs.tensor_core_gemm_int8(ones(2, 2), ones(2, 2))


@gpu_only
def test_gpu_refuses_float64_and_host_operands(place):
    wide = place.put(ones(2, 2, dtype=F64))
    with pytest.raises(TypeError, match="a is float64"):
        cs.gemm(wide, wide)
    with pytest.raises(ValueError, match="b is on cpu"):
        cs.gemm(place.put(ones(2, 2)), ones(2, 2))

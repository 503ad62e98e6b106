"""flash_attention and the two rungs below it: worked values, the formula, and what they refuse."""

import itertools
import tracemalloc

import gemm_helpers
import numpy as np
import pytest
from array_helpers import fetch
from attention_helpers import (
    DIM,
    INF,
    NAN,
    along_first,
    assert_lse,
    assert_near,
    assert_tokens,
    filled,
    formula,
    random_qkv,
)
from gemm_helpers import gpu_only, normal
from hypothesis import given, settings, strategies as st

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64, I32

place = gemm_helpers.place
RUNGS = [cs.flash_attention, cs.naive_attention, cs.tiled_attention]
every_rung = pytest.mark.parametrize("attention", RUNGS, ids=lambda function: function.__name__)
both_precisions = pytest.mark.parametrize("dtype", [BF16, F32], ids=str)


def attend(place, q, k, v, attention=cs.flash_attention, dim=DIM, dtype=BF16, **options):
    """Attention of one head: q and k are given by their first column, and v by its every column."""
    arrays = along_first(q, dim, dtype), along_first(k, dim, dtype), filled(v, dim, dtype)
    return attention(*map(place.put, arrays), **{"scale": 1.0, **options})


@every_rung
@pytest.mark.parametrize(
    ("scale", "wanted"),
    [
        (0.5, 0.7311),
        (np.float32(0.5), 0.7311),
        (np.float64(0.5), 0.7311),
        (1, 0.8808),
        (0, 0.5),
        (-1, 0.1192),
    ],
)
def test_scale_of_any_real_type_and_sign(place, attention, scale, wanted):
    assert_tokens(attend(place, [2], [0, 1], [0, 1], attention, scale=scale), [wanted])


@every_rung
def test_the_default_scale_is_that_of_the_true_head_dim(place, attention):
    assert_tokens(attend(place, [4], [0, 2], [0, 1], attention, dim=80, scale=None), [0.7098])


@both_precisions
@pytest.mark.parametrize("dim", [DIM, 256])
def test_rows_that_see_no_key_give_zero(place, dim, dtype):
    out, lse = attend(place, [0] * 5, [0, 0], [1, 3], dim=dim, dtype=dtype, is_causal=True, return_lse=True)
    assert_tokens(out, [0, 0, 0, 1, 2])
    assert_lse(lse, np.array([[[-INF, -INF, -INF, 0, np.log(2)]]]))


@every_rung
def test_causal_aligns_the_last_query_with_the_last_key(place, attention):
    assert_tokens(attend(place, [0, 0], [0] * 4, [1, 3, 5, 7], attention, is_causal=True), [3, 4])
    assert_tokens(attend(place, [0] * 5, [0, 0], [1, 3], attention, is_causal=True), [0, 0, 0, 1, 2])


@both_precisions
@pytest.mark.parametrize("queries", [1, 130])
def test_nan_in_unused_cache_does_not_leak(place, queries, dtype):
    unused = [NAN] * 126
    out = attend(place, [0] * queries, [0, 0, *unused], [1, 3, *unused], dtype=dtype, kv_lengths=[2])
    assert_tokens(out, [2] * queries)


@every_rung
@both_precisions
def test_hidden_keys_lose_to_any_finite_score(place, attention, dtype):
    out = attend(place, [256] * 3, [-512, -512, 0], [1, 3, 100], attention, dtype=dtype, is_causal=True)
    assert_tokens(out, [1, 2, 100])


@every_rung
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("queries", [1, 130])
def test_huge_equal_scores_share_the_weight(place, attention, dtype, queries):
    q, k, v = (place.put(filled(x, dtype=dtype)) for x in ([49152] * queries, [49152] * 2, [1, 3]))
    assert_tokens(attention(q, k, v, scale=1 / 8), [2] * queries)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    "levels", [[0, 5, 10, 15], [0, 0, 200, 0], [-3000, -3000, 0, 1], [3000, 0, 3000, 0]], ids=str
)
def test_scores_that_creep_or_jump_between_tiles(place, levels, dtype):
    """The softmax lets its peak lag behind small rises, and must follow large ones."""
    q, k = along_first([1, 0, -1] * 44, dtype=dtype), along_first(np.repeat(levels, 125), dtype=dtype)
    v = normal(k.shape, dtype) + filled(np.repeat([1, 2, 3, 4], 125), dtype=dtype)
    out, lse = cs.flash_attention(*map(place.put, (q, k, v)), scale=1.0, return_lse=True)
    wanted, wanted_lse = formula(q, k, v, scale=1.0)
    assert_near(out, wanted)
    assert_lse(lse, wanted_lse)


@pytest.mark.parametrize("keys", [200, 201])
def test_a_bool_mask_hides_a_key_that_is_nan(place, keys):
    mask = place.put(np.arange(keys) % 2 == 0)
    k, v = (np.resize(pair, keys) for pair in ([0, NAN], [3, 100]))
    assert_tokens(attend(place, [1] * 130, k, v, mask=mask), [3] * 130)


@every_rung
def test_one_key_with_a_very_low_score_gets_all_the_weight(place, attention):
    assert_tokens(attend(place, [16], [-16], [3], attention), [3])


@every_rung
def test_neighbouring_heads_share_keys(place, attention):
    q, v = place.put(np.zeros((1, 6, 1, DIM), BF16)), place.put(filled([1, 2]).swapaxes(1, 2))
    assert fetch(attention(q, v, v))[0, :, 0, 0].tolist() == [1, 1, 1, 2, 2, 2]
    with pytest.raises(ValueError, match="must divide the 5 heads of q, got 2"):
        attention(q[:, :5], v, v)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"window": (1, 0)}, [1, 2, 4, 6]),
        ({"window": [np.int64(1), 5], "is_causal": True}, [1, 2, 4, 6]),
        ({"window": (0, 1)}, [2, 4, 6, 7]),
        ({"window": (0, None)}, [4, 5, 6, 7]),
        ({"window": (2**30 - 1, 10**30)}, [4, 4, 4, 4]),
        ({"window": (10**30, 2**30 - 1)}, [4, 4, 4, 4]),
    ],
)
def test_a_window_counts_the_keys_beside_a_query(place, options, wanted):
    assert_tokens(attend(place, [0] * 4, [0] * 4, [1, 3, 5, 7], **options), wanted)


def test_a_long_cache_that_is_nearly_empty(place):
    q, k = (place.put(np.zeros((2, 1, tokens, DIM), BF16)) for tokens in (1, 8192))
    out = cs.flash_attention(q, k, place.put(np.full(k.shape, 5, BF16)), kv_lengths=[0, 1])
    assert_tokens(out.swapaxes(0, 2), [0, 5])


@gpu_only
def test_lengths_on_the_device_that_the_cache_cannot_have(place):
    q, k, v = (place.put(np.full((3, 1, n, DIM), x, BF16)) for n, x in [(1, 0), (4, 0), (4, 5)])
    out, lse = cs.flash_attention(q, k, v, kv_lengths=place.put(np.array([5, -1, 4], I32)), return_lse=True)
    assert_tokens(out.swapaxes(0, 2), [NAN, 0, 5])
    assert_lse(lse, np.array([NAN, -INF, np.log(4)]).reshape(3, 1, 1))


lengths = st.one_of(st.integers(0, 9), st.sampled_from([63, 64, 65, 127, 129, 177, 193]))
reaches = st.one_of(st.none(), st.integers(0, 70))


@settings(max_examples=40)
@given(
    data=st.data(),
    counts=st.lists(lengths, min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (2, 1), (6, 2)]),
    is_packed=st.booleans(),
    is_cached=st.booleans(),
    mask_type=st.sampled_from([None, None, bool, F32]),
    layout=st.sampled_from(["bhtd", "bthd"]),
    options=st.fixed_dictionaries(
        {
            "is_causal": st.booleans(),
            "window": st.one_of(st.none(), st.tuples(reaches, reaches)),
            "scale": st.sampled_from([None, -0.1]),
        }
    ),
)
def test_any_mix_of_options_follows_the_formula(
    place, data, counts, heads, is_packed, is_cached, mask_type, layout, options
):
    bounds = np.cumsum([0, *counts])
    batch, queries = (1, int(bounds[-1]) + 2) if is_packed else (len(counts), counts[0])
    keys = queries if is_packed and not is_cached else data.draw(lengths)
    q = random_qkv(batch, *heads, queries, 0)[0]
    _, k, v = random_qkv(len(counts) if is_cached else batch, *heads, 0, keys)
    kv_lengths = [data.draw(st.integers(0, keys)) if is_cached else keys for _ in counts]
    mask = mask_type and normal((batch, heads[0], queries, keys), F32)
    mask = mask > -0.5 if mask_type is bool else mask

    wanted, wanted_lse = np.zeros(q.shape), np.full(q.shape[:3], -INF)
    for n, (start, stop) in enumerate(itertools.pairwise(bounds)):
        here = np.s_[:, :, start:stop] if is_packed else np.s_[n : n + 1, :, :]
        there = here if is_packed and not is_cached else np.s_[n : n + 1, :, : kv_lengths[n]]
        part = None if mask is None else mask[(*here, there[2])]
        wanted[here], wanted_lse[here] = formula(q[here], k[there], v[there], mask=part, **options)
        if is_cached:
            k[n, :, kv_lengths[n] :] = v[n, :, kv_lengths[n] :] = NAN

    order = ["bhtd".index(axis) for axis in layout]
    out, lse = cs.flash_attention(
        *(place.put(x.transpose(order)) for x in (q, k, v)),
        mask=place.put(mask),
        layout=layout,
        cu_seqlens=bounds if is_packed else None,
        kv_lengths=kv_lengths if is_cached else None,
        return_lse=True,
        **options,
    )
    assert_near(out, wanted.transpose(order))
    assert_lse(lse, wanted_lse)


@every_rung
@settings(max_examples=15)
@given(queries=lengths, keys=lengths, is_causal=st.booleans())
def test_every_rung_keeps_float32_precision(place, attention, queries, keys, is_causal):
    arrays = random_qkv(2, 2, 1, queries, keys, dtype=F32)
    out = attention(*map(place.put, arrays), is_causal=is_causal)
    assert_near(out, formula(*arrays, is_causal=is_causal)[0])


def test_float64_stays_float64_on_the_cpu():
    arrays = random_qkv(1, 2, 1, 70, 90, dtype=F64)
    for result, wanted in zip(cs.flash_attention(*arrays, return_lse=True), formula(*arrays), strict=True):
        assert_near(result, wanted, 1e-13)


def test_the_cpu_needs_memory_that_is_linear_in_length():
    length = 4096
    arrays = random_qkv(1, 1, 1, length, length, dim=8, dtype=F32)
    tracemalloc.start()
    cs.flash_attention(*arrays, is_causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < length * length * F32.itemsize / 8


@gpu_only
@pytest.mark.parametrize(
    ("size", "dtype", "is_causal"),
    [
        ((2, 4, 4, 1024, 1024, 64), BF16, False),
        ((2, 4, 4, 1024, 1024, 64), F16, True),
        ((2, 4, 4, 1024, 1024, 128), BF16, True),
        ((1, 4, 4, 1024, 1024, 256), BF16, True),
        ((4, 32, 8, 1, 4096, 128), BF16, False),
        ((2, 4, 4, 512, 512, 64), F32, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(4))
def test_the_error_is_at_most_twice_that_of_pytorch(place, size, dtype, is_causal, seed):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    arrays = [place.put(x) for x in random_qkv(*size, dtype=dtype, seed=seed)]
    tensors = [torch.from_dlpack(x) for x in arrays]
    options = {"is_causal": is_causal, "enable_gqa": size[1] != size[2]}
    sdpa = torch.nn.functional.scaled_dot_product_attention
    exact = sdpa(*(x.double() for x in tensors), **options)
    results = torch.from_dlpack(cs.flash_attention(*arrays, is_causal=is_causal)), sdpa(*tensors, **options)
    ours, theirs = ((x.double() - exact).abs() for x in results)
    assert ours.max() <= 2 * theirs.max()
    assert ours.mean() <= 2 * theirs.mean()


Q, K = np.zeros((2, 4, 3, 8), F16), np.zeros((2, 2, 5, 8), F16)
REFUSED_BY_ALL = [
    ({"q": Q[0]}, ValueError, r"q must have shape \[B, H, T, D\], got \[4, 3, 8\]"),
    ({"q": None}, TypeError, "q must be an array"),
    ({"v": K.tolist()}, TypeError, "v must be a NumPy, CuPy or other DLPack array"),
    ({"q": Q.astype(I32)}, TypeError, "q must be bfloat16"),
    ({"k": K.astype(F32)}, TypeError, "k must be float16, got float32"),
    ({"v": K.astype(BF16)}, TypeError, "v must be float16, got bfloat16"),
    ({"k": K[:1]}, ValueError, r"k must have shape \[2, Hkv, Tk, 8\]"),
    ({"v": K[..., :4]}, ValueError, r"v must have shape \[2, 2, 5, 8\]"),
    ({"k": K[:, :0], "v": K[:, :0]}, ValueError, "the heads of k and v must divide"),
    (dict.fromkeys("qkv", np.zeros((1, 1, 1, 257), F16)), ValueError, "the head dim of q .* 256, got 257"),
    (dict.fromkeys("qkv", np.zeros((1, 1, 1, 0), F16)), ValueError, "the head dim of q .* got 0"),
    ({"scale": NAN}, ValueError, "scale must be finite"),
    ({"scale": "1"}, TypeError, "scale must be a real number"),
    ({"is_causal": "no"}, ValueError, "is_causal must be False or True"),
]
PACKED = {"q": Q[:1], "k": K[:1, :, :3], "v": K[:1, :, :3]}
REFUSED_BY_FLASH = [
    ({"layout": "bhdt"}, ValueError, "layout must be 'bhtd' or 'bthd'"),
    ({"window": 3}, TypeError, "window must be a pair"),
    ({"window": (-1, 0)}, ValueError, "each side of window .* at least 0, got -1"),
    ({"window": (2, -1), "is_causal": True}, ValueError, "each side of window .* at least 0, got -1"),
    ({"window": (1.0, 0)}, TypeError, "each side of window .* an integer"),
    ({"mask": np.ones((3, 5), I32)}, TypeError, "mask must be bool, float16 or float32, got int32"),
    ({"mask": np.ones((2, 3, 5), bool)}, ValueError, r"mask must broadcast to \[2, 4, 3, 5\]"),
    ({"mask": np.ones((1,) * 5, bool)}, ValueError, "mask must broadcast"),
    ({"kv_lengths": [1]}, ValueError, r"kv_lengths must have shape \[2\]"),
    ({"kv_lengths": [1.0, 2.0]}, TypeError, "kv_lengths must hold integers"),
    ({"kv_lengths": [1, 6]}, ValueError, r"kv_lengths must be from 0 to the 5 tokens of k, got \[1, 6\]"),
    ({"kv_lengths": [-1, 2]}, ValueError, "kv_lengths must be from 0"),
    ({"cu_seqlens": [0, 3]}, ValueError, "cu_seqlens splits a batch of 1"),
    ({**PACKED, "k": K[:1], "v": K[:1], "cu_seqlens": [0, 3]}, ValueError, "cu_seqlens without kv_lengths"),
    ({**PACKED, "cu_seqlens": [0, 1, 3], "kv_lengths": [1, 2]}, ValueError, r"k must have shape \[2,"),
    *(
        ({**PACKED, "cu_seqlens": cu}, ValueError, "cu_seqlens must start")
        for cu in ([1, 3], [0, 3, 2], [0, 4])
    ),
    ({"return_lse": None}, ValueError, "return_lse must be False or True"),
    ({"out": K}, ValueError, r"out must have shape \[2, 4, 3, 8\]"),
]


@pytest.mark.parametrize(
    ("attention", "changes", "error", "message"),
    [(attention, *row) for attention in RUNGS for row in REFUSED_BY_ALL]
    + [(cs.flash_attention, *row) for row in REFUSED_BY_FLASH],
)
def test_bad_arguments_are_refused_by_name(attention, changes, error, message):
    with pytest.raises(error, match=f"^{attention.__name__}: {message}"):
        attention(**{"q": Q, "k": K, "v": K, **changes})

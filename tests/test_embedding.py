"""The embedding: its rows, the sums of its gradient, and ids that name no row."""

import numpy as np
import pytest
from array_helpers import assert_close, assert_differentiates, draw, fetch, put
from gemm_helpers import LAYOUTS, Place, planned_views

import cuspear as cs
from cuspear.dtypes import BF16, F32, F64


def scattered(dy, ids, count):
    dweight = np.zeros((count, dy.shape[-1]))
    np.add.at(dweight, ids, fetch(dy))
    return dweight


def test_the_gradient_follows_finite_differences():
    layer, ids, dy = (
        cs.nn.Embedding(5, 3, dtype=F64, device="cpu", rng=0),
        [[4, 0, 4], [4, 2, 0]],
        draw(2, 3, 3),
    )
    dids, grads = layer.vjp(ids)[1](dy)
    assert dids is None and grads.keys() == layer.state_dict().keys()
    assert_differentiates(lambda: (layer(ids) * dy).sum(), [(layer.weight, grads["weight"])])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (1,), (31,), (2, 129), (17001,), (70001,)], ids=str)
def test_any_number_of_tokens(device, shape):
    layer = cs.nn.Embedding(700, 8, device=device, rng=0)
    ids = np.asarray(np.random.default_rng(0).zipf(1.3, shape) % 700)  # A few ids are most of the tokens.
    dy, addend = draw(*shape, 8, dtype=BF16), draw(700, 8, dtype=F32)
    y, pullback = layer.vjp(ids)
    assert np.array_equal(fetch(y), fetch(layer.weight)[ids])
    dweight = pullback(put(device, dy), addend=put(device, addend))[1]["weight"]
    assert dweight.dtype == F32
    assert_close(dweight, scattered(dy, ids, 700) + addend, 1e-6)


def test_a_frequent_id_is_summed_in_float32(device):
    pullback = cs.nn.Embedding(2, 8, device=device).vjp([1] * 4097)[1]
    assert fetch(pullback(put(device, np.ones((4097, 8)), F32))[1]["weight"]).tolist() == [
        [0] * 8,
        [4097] * 8,
    ]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dim", [8, 37])
def test_any_view_is_read(device, layout, dim):
    layer, place = cs.nn.Embedding(4, dim, device=device, rng=0), Place(device)
    ids, dy = np.arange(6, dtype=np.int32).reshape(2, 3) % 4, draw(2, 3, dim, dtype=BF16)
    y, pullback = layer.vjp(place.view(ids, layout))
    assert np.array_equal(fetch(y), fetch(layer.weight)[ids])
    assert_close(pullback(place.view(dy, layout))[1]["weight"], scattered(dy, ids, 4), 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dim", [8, 37])
def test_the_sums_get_contiguous_columns_even_one_at_a_time(layout, dim):
    pullback = cs.nn.Embedding(4, dim, device="cpu").vjp([3, 0, 3])[1]
    dy = Place("cpu").view(draw(3, dim, dtype=BF16), layout)
    assert [x.strides[-1] for x in planned_views(lambda: pullback(dy), ["tokens.dy"])] == [1]


@pytest.mark.cuda
def test_an_id_on_the_gpu_that_names_no_row_gives_nan_and_no_gradient():
    y, pullback = cs.nn.Embedding(4, 8, device="cuda").vjp(put("cuda", [2, -1, 4, 2**32 + 1]))
    assert np.isnan(fetch(y)).all(axis=1).tolist() == [False, True, True, True]
    assert fetch(pullback(put("cuda", np.ones((4, 8)), BF16))[1]["weight"])[:, 0].tolist() == [0, 0, 1, 0]


@pytest.mark.cuda
@pytest.mark.parametrize("count", [255, 256, 511, 512, 2**18])
@pytest.mark.parametrize("tokens", [8192, 40001])
def test_the_sort_keeps_the_order_of_an_ids_tokens_at_any_number_of_digits(count, tokens):
    """In float32, (2^24 + 1) - 2^24 is 0, but the sum is 1 unless -2^24 comes last."""
    ids, dy = np.random.default_rng(0).integers(-2, count - 1, tokens), np.ones((tokens, 4), F32)
    places = [5, tokens // 2, tokens - 1]
    ids[places], dy[places] = count - 1, [[2**24], [1], [-(2**24)]]
    pullback = cs.nn.Embedding(count, 4, dtype=F32, device="cuda").vjp(put("cuda", ids))[1]
    wanted = np.bincount(ids[ids >= 0])
    wanted[-1] = 0
    assert np.array_equal(fetch(pullback(put("cuda", dy))[1]["weight"])[:, 0], wanted)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([0, 4], ValueError, "ids must be from 0 to 3, got 0 to 4"),
        ([-1], ValueError, "ids must be from 0 to 3"),
        ([0.0], TypeError, "ids must hold integers"),
        (None, TypeError, "ids must be an array"),
    ],
)
def test_bad_ids_on_the_host_are_refused(device, ids, error, message):
    with pytest.raises(error, match=f"^Embedding: {message}"):
        cs.nn.Embedding(4, 8, device=device)(ids)


def test_ragged_ids_are_named():
    with pytest.raises(ValueError, match="the rows of ids must be equally long"):
        cs.nn.Embedding(4, 4, device="cpu")([[1, 2], [3]])

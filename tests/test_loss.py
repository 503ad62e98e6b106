"""The cross-entropy: worked values, extreme logits, targets from either side, and what it refuses."""

import numpy as np
import pytest
from array_helpers import assert_close, assert_differentiates, draw, fetch, put
from gemm_helpers import LAYOUTS, Place

import cuspear as cs
from cuspear.dtypes import BF16, F32
from cuspear.testing.case import ROUNDED_ONCE


def loss_and_gradient(logits, targets, dloss=1.0, **options):
    loss, pullback = cs.cross_entropy_vjp(logits, targets, **options)
    return float(loss), fetch(pullback(dloss).logits)


def test_the_mean_is_over_the_rows_that_count_and_the_others_are_never_used(device):
    logits = put(device, np.log([[1, 3], [np.nan, np.inf], [1, 1]]), F32)
    loss, dlogits = loss_and_gradient(logits, [1, -100, 0], 2)
    assert loss == pytest.approx((np.log(4 / 3) + np.log(2)) / 2)
    assert_close(dlogits, [[0.25, -0.25], [0, 0], [-0.5, 0.5]], 1e-6)
    result = cs.cross_entropy(logits, [1, -100, 0])
    assert (result.shape, result.dtype) == ((), F32)


@pytest.mark.parametrize("classes", [10, 128, 129, 50257])
def test_an_ignored_row_of_any_length_may_hold_nan(device, classes):
    logits = np.zeros((3, classes))
    logits[1] = np.nan
    loss, dlogits = loss_and_gradient(put(device, logits, F32), [0, -100, classes - 1], 2)
    wanted = np.full((3, classes), 1 / classes)
    wanted[1], wanted[[0, 2], [0, -1]] = 0, 1 / classes - 1
    assert loss == pytest.approx(np.log(classes))
    assert_close(dlogits, wanted, 1e-6)


def test_the_gradient_follows_finite_differences():
    logits, targets = draw(2, 3, 5), [[0, 4, 2], [3, 2, 2]]
    _, dlogits = loss_and_gradient(logits, targets, np.array(3.0), ignore_index=3)
    assert_differentiates(lambda: 3 * cs.cross_entropy(logits, targets, ignore_index=3), [(logits, dlogits)])


@pytest.mark.parametrize("level", [0, 3e38, -3e38])
def test_masked_and_huge_logits(device, level):
    logits, wanted = np.full((2, 8257), -np.inf), np.zeros((2, 8257))
    logits[:, [4000, 8256]], wanted[:, [4000, 8256]] = level, [[-0.25, 0.25], [0.25, -0.25]]
    logits = put(device, logits, BF16)
    loss, dlogits = loss_and_gradient(logits, [4000, 8256])
    assert loss == pytest.approx(np.log(2))
    assert np.array_equal(dlogits, wanted)
    assert float(cs.cross_entropy(logits, [0, 8256])) == np.inf


@pytest.mark.parametrize("rows", [0, 3])
def test_with_no_row_that_counts_the_mean_is_nan_and_the_gradient_zero(device, rows):
    loss, dlogits = loss_and_gradient(put(device, draw(rows, 256), BF16), [-100] * rows)
    assert np.isnan(loss)
    assert np.array_equal(dlogits, np.zeros((rows, 256)))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_view_is_read(device, layout):
    logits, targets = draw(2, 3, 256, dtype=BF16), np.arange(6, dtype=np.int32).reshape(2, 3)
    place = Place(device)
    loss, dlogits = loss_and_gradient(place.view(logits, layout), place.view(targets, layout))
    wanted_loss, wanted = loss_and_gradient(fetch(logits), targets)
    assert loss == pytest.approx(wanted_loss, 1e-5)
    assert_close(dlogits, wanted, ROUNDED_ONCE[BF16])


@pytest.mark.cuda
@pytest.mark.parametrize("target", [-1, 256, 2**32 + 1])
def test_a_target_on_the_gpu_that_names_no_class_gives_nan(target):
    loss, dlogits = loss_and_gradient(put("cuda", draw(2, 256), BF16), put("cuda", [3, target]))
    assert np.isnan(loss)
    assert np.isfinite(dlogits[0]).all() and np.isnan(dlogits[1]).all()


@pytest.mark.cuda
def test_a_graph_reads_its_targets_afresh():
    def step(logits, targets):
        loss, pullback = cs.cross_entropy_vjp(logits, targets)
        return loss, pullback(1.0).logits

    logits = put("cuda", draw(3, 256), BF16)
    graph = cs.capture(step, logits, put("cuda", [0, 1, 2]))
    loss, dlogits = graph(logits, put("cuda", [5, -100, 7]))
    wanted_loss, wanted = loss_and_gradient(logits, [5, -100, 7])
    assert float(loss) == wanted_loss and np.array_equal(fetch(dlogits), wanted)


@pytest.mark.cuda
def test_rows_past_two_billion_logits():
    logits = cs.zeros((65537, 32768), device="cuda")
    logits[-1, :16384] = -np.inf
    loss, pullback = cs.cross_entropy_vjp(logits, [-100] * 65536 + [32767])
    assert float(loss) == pytest.approx(np.log(16384))
    assert_close(pullback(1.0).logits[-2:, -1], [0, -1], ROUNDED_ONCE[BF16])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": np.zeros((2, 0), F32)}, ValueError, r"logits must have shape \[..., classes\]"),
        ({"logits": np.zeros((2, 3), int)}, TypeError, "logits must be bfloat16"),
        ({"targets": None}, TypeError, "targets must be an array"),
        ({"targets": [0]}, ValueError, r"targets must have shape \[2\], got \[1\]"),
        ({"targets": [0.0, 1.0]}, TypeError, "targets must hold integers"),
        ({"targets": [0, 3]}, ValueError, "targets other than ignore_index must be from 0 to 2, got 0 to 3"),
        ({"targets": [-1, -100]}, ValueError, "targets other than ignore_index must be from 0 to 2"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"ignore_index": 2**31}, ValueError, "ignore_index must fit in int32"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, error, message):
    with pytest.raises(error, match=f"^cross_entropy: {message}"):
        cs.cross_entropy(**{"logits": np.zeros((2, 3), F32), "targets": [0, 1], **changes})


@pytest.mark.parametrize("dloss", [None, "1", np.ones(2), np.nan])
def test_the_pullback_takes_only_a_scalar(dloss):
    with pytest.raises((TypeError, ValueError), match=r"^cross_entropy_vjp: dloss must"):
        cs.cross_entropy_vjp(np.zeros((2, 3), F32), [0, 1])[1](dloss)

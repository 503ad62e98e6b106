"""Short sequences that share the recurrence's slots. They must give the bits of those that do not."""

import numpy as np
import pytest
from array_helpers import put, signed_values
from swr_helpers import random_inputs

import cuspear as cs
from cuspear.dtypes import BF16, F32, I32
from cuspear.ops.dispatch import dry_run
from cuspear.ops.phalanx import mix_vjp
from cuspear.phalanx_layout import Widths
from cuspear.runtime.guards import GuardedMemory
from cuspear.runtime.target import Target, planned_for
from cuspear.testing.families.phalanx import FULL, GROUPED

BUNDLING, NOT_BUNDLING = 1, 10**6  # SMs. Bundles need work for several waves.
LIST = "swr::list_bundles"
LENGTHS = {
    "tiny": np.random.default_rng(0).integers(0, 5, 1500),
    "around a block": np.random.default_rng(0).choice([0, 1, 7, 8, 9, 15, 16, 17, 31, 32, 33], 500),
    "the most bundles": [1, 16] * 200,
    "long among short": [3, 2500, *[2] * 300, 0, 976, *[0] * 50, 1],
}


def spoiled(x, seed):
    """With many zeros of either sign, products that underflow, and a few values that are not finite."""
    rng = np.random.default_rng(seed)
    factors = rng.choice(
        [1, -1, 1e-30, 0, -0.0, np.nan, np.inf], x.shape, p=[0.4, 0.1, 0.2, 0.15, 0.148, 0.001, 0.001]
    )
    with np.errstate(invalid="ignore"):
        return (x.astype(F32) * factors).astype(x.dtype)


def swr_results(a, u, dy, **options):
    y, pullback = cs.swr_vjp(a, u, **options)
    return y, *pullback(dy)


def mix_inputs(batch, tokens, widths):
    rng, columns = np.random.default_rng(0), (widths.total, widths.heads * widths.head_dim)
    return [rng.normal(1, 1, (batch, tokens, n)).astype(BF16) for n in columns]


def mix_results(x, dz, **options):
    z, pullback = mix_vjp(x, **options)
    return z, pullback(dz)


def launched(sm_count, call, *inputs, **options):
    with dry_run(Target(sm_count=sm_count)) as plans:
        call(*inputs, **options)
    return [launch.unit.kernel.name for plan in plans for launch in plan.launches]


def assert_bundles_change_no_bit(call, inputs, owned, **options):
    assert launched(BUNDLING, call, *inputs, **options).count(LIST) == 2
    assert LIST not in launched(NOT_BUNDLING, call, *inputs, **options)
    arrays = [put("cuda", spoiled(x, seed)) for seed, x in enumerate(inputs)]
    with planned_for(BUNDLING):
        bundled = call(*arrays, **options)
    with planned_for(NOT_BUNDLING):
        plain = call(*arrays, **options)
    for got, wanted in zip(bundled, plain, strict=True):
        np.testing.assert_array_equal(signed_values(got[:, :owned]), signed_values(wanted[:, :owned]))
        assert not cs.asnumpy(got[:, owned:]).any()


@pytest.mark.cuda
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(("passes", "unowned"), [(2, 0), (2, 41), (1, 3)])
def test_swr_has_the_same_bits_in_bundles(lengths, passes, unowned):
    edges = np.cumsum([0, *LENGTHS[lengths]])
    inputs = random_inputs((1, edges[-1] + unowned, 8, 16), BF16)
    assert_bundles_change_no_bit(swr_results, inputs, edges[-1], cu_seqlens=edges, passes=passes)


@pytest.mark.cuda
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("widths", [FULL, GROUPED, Widths(8, 2, 16), Widths(2, 2, 48)], ids=str)
def test_mix_has_the_same_bits_in_bundles(lengths, widths):
    edges = np.cumsum([0, *LENGTHS[lengths]])
    inputs = mix_inputs(1, edges[-1] + 5, widths)
    assert_bundles_change_no_bit(mix_results, inputs, edges[-1], widths=widths, cu_seqlens=edges)


@pytest.mark.cuda
@pytest.mark.parametrize("length", [1, 3, 8])
def test_rows_of_a_batch_have_the_same_bits_in_bundles(length):
    assert_bundles_change_no_bit(mix_results, mix_inputs(700, length, FULL), length, widths=FULL)


@pytest.mark.cuda
def test_malformed_offsets_stay_in_bounds():
    tokens, rng = 2100, np.random.default_rng(0)
    inputs = [put("cuda", x) for x in random_inputs((1, tokens, 8, 16), BF16)]
    rising = np.arange(700) * 3
    for edges in rising + 37, rising - 37, rising[::-1], rng.integers(-99, tokens + 99, 700):
        guarded = GuardedMemory()
        with guarded.allocating(0x7F), planned_for(BUNDLING):
            swr_results(*inputs, cu_seqlens=put("cuda", edges, I32))
        assert guarded.breaches() == []


def test_rows_with_gaps_between_them_are_not_bundled():
    inputs = mix_inputs(700, 4, FULL)
    assert LIST in launched(BUNDLING, mix_results, *inputs, widths=FULL)
    assert LIST not in launched(BUNDLING, mix_results, *(x[:, :3] for x in inputs), widths=FULL)

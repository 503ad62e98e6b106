"""How a decode step is shared out, and what attention allocates on the card."""

import numpy as np
import pytest

import cuspear as cs
from cuspear.dtypes import BF16, F32
from cuspear.ops.dispatch import dry_run
from cuspear.runtime.target import HOPPER, PORTABLE, Target


def launches(target, batch, kv_heads, keys, dim=128):
    q, k = np.empty((batch, 4 * kv_heads, 1, dim), BF16), np.empty((batch, kv_heads, keys, dim), BF16)
    with dry_run(target) as plans:
        cs.flash_attention(q, k, k)
    return plans[0].launches


@pytest.mark.parametrize("batch", [1, 2, 3, 8, 9, 64])
def test_with_enough_heads_hopper_decodes_in_one_launch_that_is_resident_at_once(batch):
    (launch,) = launches(Target(), batch, 8, 32768)
    assert launch.grid[0] >= 64
    assert launch.grid[0] <= Target.sm_count or launch.grid[0] == 8 * batch


@pytest.mark.parametrize("backend", [HOPPER, PORTABLE])
def test_a_single_long_cache_is_read_by_most_of_the_card(backend):
    reading, joining = launches(Target(backend=backend), 1, 1, 2**17)
    assert reading.grid[0] >= 128
    assert joining.unit.kernel.name == "attention::combine"


@pytest.mark.parametrize("dim", [8, 64, 80, 128, 192, 256])
@pytest.mark.parametrize("backend", [HOPPER, PORTABLE])
def test_decoding_fits_shared_memory(backend, dim):
    target = Target(backend=backend)
    for batch in (1, 64):
        assert launches(target, batch, 8, 4096, dim)[0].shared_bytes <= target.shared_bytes


@pytest.mark.parametrize(
    ("dtype", "dim", "mask_dtype"),
    [(BF16, 128, bool), (BF16, 128, BF16), (BF16, 100, None), (F32, 64, F32)],
    ids=str,
)
def test_masks_odd_rows_and_float32_decode_without_a_copy(dtype, dim, mask_dtype):
    q, k = np.empty((8, 32, 1, dim), dtype), np.empty((8, 8, 2001, dim), dtype)
    mask = None if mask_dtype is None else np.empty((8, 1, 1, 2001), mask_dtype)
    with dry_run(Target()) as plans:
        cs.flash_attention(q, k, k, mask=mask)
    (launch,) = plans[0].launches
    assert launch.unit.kernel.name.startswith("attention::decode")


@pytest.mark.parametrize("dim", [32, 64, 96, 128, 256])
def test_decoding_in_float32_fits_shared_memory(dim):
    target, q, k = Target(backend=PORTABLE), np.empty((64, 8, 1, dim), F32), np.empty((64, 8, 512, dim), F32)
    with dry_run(target) as plans:
        cs.flash_attention(q, k, k)
    assert plans[0].launches[0].shared_bytes <= target.shared_bytes


@pytest.mark.cuda
def test_a_long_prefill_allocates_only_its_output():
    import cupy

    x, pool = cs.zeros((1, 16, 131072, 128), device="cuda"), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        out = cs.flash_attention(x, x, x, is_causal=True)
    assert pool.total_bytes() == out.nbytes

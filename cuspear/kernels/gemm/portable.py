"""The launches of the two GEMM kernels that give each job a block: on mma.sync, and in true float32."""

from cuspear.kernels.gemm.product import Product, as_stored
from cuspear.kernels.gemm.tile import FP32_STEP, Tile, schedule_fields, tile_options
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

PORTABLE_SHARED_BYTES = 96 * 1024  # Two blocks fit on an SM of an A100 or H100.


def mma(plan: Plan, product: Product, tile: Tile) -> None:
    options = tile_options(product, tile, most_run=2)
    kernel = Kernel("gemm/portable.cuh", "gemm::portable", **options, kSharedBytes=PORTABLE_SHARED_BYTES)
    a, b = as_stored(product.a), as_stored(product.b)
    _launch_block_per_job(plan, kernel, 128, PORTABLE_SHARED_BYTES, a, b, product, tile)


def fp32(plan: Plan, product: Product, tile: Tile) -> None:
    shared_bytes = 3 * FP32_STEP * (tile.m + tile.n + 8) * 4  # Three stages, with padded rows.
    options = tile_options(product, tile, most_run=4)
    kernel = Kernel("gemm/fp32.cuh", "gemm::fp32", **options, kSharedBytes=shared_bytes)
    _launch_block_per_job(plan, kernel, 256, shared_bytes, product.a, product.b, product, tile)


def _launch_block_per_job(
    plan: Plan,
    kernel: Kernel,
    threads: int,
    shared_bytes: int,
    a: Tensor,
    b: Tensor,
    product: Product,
    tile: Tile,
) -> None:
    schedule = schedule_fields(tile, product)
    fields = {"a": a, "b": b, "epilogue": product.epilogue_fields(), "schedule": schedule, "k": product.k}
    plan.launch(kernel, grid=schedule["jobs"], block=threads, shared_bytes=shared_bytes, **fields)

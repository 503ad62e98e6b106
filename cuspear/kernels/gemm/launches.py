"""The launches of the GEMM kernels, for a Product with two batch axes whose operands suit them."""

from typing import Any

from cuspear.kernels.gemm.product import Product, as_stored, is_transposed, without_repeats
from cuspear.kernels.gemm.tiling import FP32_STEP, STEP_BYTES, Tile, schedule_fields
from cuspear.kernels.tiles import WARPGROUP, strip_store_map
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor
from cuspear.runtime.tensor_map import TensorMap, can_map

PORTABLE_SHARED_BYTES = 96 * 1024  # Two blocks fit on an SM of an A100 or H100.
FINISH_THREADS = 128
FEW_ROWS_WARPS = 8


def hopper(plan: Plan, product: Product, tile: Tile) -> None:
    a, b, out = without_repeats(product.a), without_repeats(product.b), product.out
    follows = {
        f"{name}_{axis}": int(length > 1)
        for name, operand in (("a", a), ("b", b))
        for axis, length in zip(("outer", "inner"), operand.shape, strict=False)
    }
    step = STEP_BYTES // a.dtype.itemsize
    a_rows = tile.m if is_transposed(a) or tile.cluster_n > 1 else min(tile.m, a.shape[-2])
    a_box = ((step if is_transposed(a) else a_rows) // tile.cluster_n, step)
    b_box = ((step if is_transposed(b) else tile.n) // tile.cluster_m, step)
    if product.gated:
        b, b_box = b.reshape(1, 2, out.shape[-1], product.k), (tile.n // 2, step)
    # TMA clips a row only at a multiple of 16 bytes.
    stores_by_tma = can_map(out) and out.shape[-1] * out.dtype.itemsize % VECTOR_BYTES == 0

    consumers = 2 if tile.take_turns or tile.m > 64 else 1
    schedule = schedule_fields(tile, product)
    plan.launch(
        Kernel(
            "gemm/hopper.cuh",
            "gemm::hopper_paired" if tile.cluster > 1 else "gemm::hopper",
            **_tile_options(product, tile, most_run=2),
            kConsumers=consumers,
            kTakeTurns=tile.take_turns,
            kClusterM=tile.cluster_m,
            kClusterN=tile.cluster_n,
            kSharedBytes=plan.target.shared_bytes,
            kStoresByTma=stores_by_tma,
        ),
        grid=tile.cluster * min(schedule["jobs"], max(plan.target.sm_count // tile.cluster, 1)),
        block=(1 + consumers) * WARPGROUP,
        shared_bytes=plan.target.shared_bytes,
        a=TensorMap(as_stored(a), (1, 1, *a_box), round_to_tf32=product.tf32),
        b=TensorMap(as_stored(b), (1, 1, *b_box), round_to_tf32=product.tf32),
        out=strip_store_map(out, tile.n // 2 if product.gated else tile.n) if stores_by_tma else 0,
        epilogue=product.epilogue_fields(),
        schedule=schedule,
        follows=follows,
        stage_bytes=(a_rows + tile.n) * STEP_BYTES,
    )


def portable(plan: Plan, product: Product, tile: Tile) -> None:
    options = _tile_options(product, tile, most_run=2)
    kernel = Kernel("gemm/portable.cuh", "gemm::portable", **options, kSharedBytes=PORTABLE_SHARED_BYTES)
    a, b = as_stored(product.a), as_stored(product.b)
    _launch_block_per_job(plan, kernel, 128, PORTABLE_SHARED_BYTES, a, b, product, tile)


def fp32(plan: Plan, product: Product, tile: Tile) -> None:
    shared_bytes = 3 * FP32_STEP * (tile.m + tile.n + 8) * 4  # Three stages, with padded rows.
    options = _tile_options(product, tile, most_run=4)
    kernel = Kernel("gemm/fp32.cuh", "gemm::fp32", **options, kSharedBytes=shared_bytes)
    _launch_block_per_job(plan, kernel, 256, shared_bytes, product.a, product.b, product, tile)


def few_rows(plan: Plan, product: Product, tile: Tile) -> None:
    options = {
        "T": product.a.dtype,
        "kWarps": FEW_ROWS_WARPS,
        "kDepth": 2,
        **product.epilogue_options(most_run=1),
    }
    plan.launch(
        Kernel("gemm/few_rows.cuh", "gemm::few_rows", **options),
        grid=ceil_div(product.b.shape[-2], tile.n),
        block=32 * FEW_ROWS_WARPS,
        a=product.a[0, 0],
        b=product.b[0, 0],
        epilogue=product.epilogue_fields(),
        k=product.k,
    )


def finish(plan: Plan, product: Product, parts: Tensor) -> None:
    outer, inner = product.out.shape[:2]
    plan.launch(
        Kernel("gemm/finish.cuh", "gemm::finish", **product.epilogue_options(most_run=4)),
        grid=ceil_div(product.out.size // product.run(4), FINISH_THREADS),
        block=FINISH_THREADS,
        parts=parts,
        epilogue=product.epilogue_fields(),
        splits=parts.shape[0],
        outer=outer,
        inner=inner,
    )


def _tile_options(product: Product, tile: Tile, most_run: int) -> dict[str, Any]:
    return {
        "T": product.a.dtype,
        "kTileM": tile.m,
        "kTileN": tile.n,
        "kTransposedA": is_transposed(product.a),
        "kTransposedB": is_transposed(product.b),
        **product.epilogue_options(most_run),
    }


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

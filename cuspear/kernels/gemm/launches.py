"""The launches of the Hopper, few-row and finishing kernels, for a Product whose operands suit them."""

from dataclasses import replace

from cuspear.kernels.gemm.product import Product, as_stored, is_transposed, without_repeats
from cuspear.kernels.gemm.tiling import STEP_BYTES, Tile, schedule_fields, stages_addend, tile_options
from cuspear.kernels.tiles import WARPGROUP, panel_map, strip_store_map
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import TensorMap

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
    columns = tile.n // 2 if product.gated else tile.n
    staged_addend = product.addend if stages_addend(tile, product) else None
    if staged_addend:
        product = replace(product, addend=None)

    consumers = 2 if tile.take_turns or tile.m > 64 else 1
    schedule = schedule_fields(tile, product)
    plan.launch(
        Kernel(
            "gemm/hopper.cuh",
            "gemm::hopper_paired" if tile.cluster > 1 else "gemm::hopper",
            **tile_options(product, tile, most_run=2),
            kConsumers=consumers,
            kTakeTurns=tile.take_turns,
            kClusterM=tile.cluster_m,
            kClusterN=tile.cluster_n,
            kSharedBytes=plan.target.shared_bytes,
            kStoresByTma=product.stores_by_tma,
            kStagesAddend=staged_addend is not None,
        ),
        grid=tile.cluster * min(schedule["jobs"], max(plan.target.sm_count // tile.cluster, 1)),
        block=(1 + consumers) * WARPGROUP,
        shared_bytes=plan.target.shared_bytes,
        a=TensorMap(as_stored(a), (1, 1, *a_box), round_to_tf32=product.tf32),
        b=TensorMap(as_stored(b), (1, 1, *b_box), round_to_tf32=product.tf32),
        out=strip_store_map(out, columns) if product.stores_by_tma else 0,
        addend=panel_map(staged_addend, tile.m, columns) if staged_addend else 0,
        epilogue=product.epilogue_fields(),
        schedule=schedule,
        follows=follows,
        stage_bytes=(a_rows + tile.n) * STEP_BYTES,
    )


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

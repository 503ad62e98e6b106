"""The launches of the Hopper, small and finishing kernels, for a Product whose operands suit them."""

import math
from dataclasses import replace

from cuspear.kernels.gemm.hopper_tiles import consumer_count, store_columns
from cuspear.kernels.gemm.product import Product, as_stored, is_transposed, without_repeats
from cuspear.kernels.gemm.tile import (
    STEP_BYTES,
    Tile,
    can_stage_addend,
    schedule_fields,
    tile_counts,
    tile_options,
)
from cuspear.kernels.tiles import WARPGROUP, panel_map, strip_store_map
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import TensorMap

FINISH_THREADS = 128
SMALL_WARPS = 4
PATCH_ROWS = 4  # Of tiles.


def hopper(plan: Plan, product: Product, tile: Tile) -> None:
    out, stores_by_tma = product.out, product.stores_by_tma
    product = product.swapped() if tile.swapped else product
    a, b = without_repeats(product.a), without_repeats(product.b)
    columns = tile.n // 2 if product.gated else tile.n
    a_maps = _operand_maps(a, tile.m, tile.across, product.tf32)
    if product.gated:
        b_maps = _operand_maps(b.reshape(1, 2, out.shape[-1], product.k), columns, 1, product.tf32)
    else:
        b_maps = _operand_maps(b, tile.n, tile.cluster, product.tf32)
    # TMA is slow to fill in missing rows.
    is_staged = can_stage_addend(product) and not tile.swapped and out.shape[-2] >= tile.m
    staged_addend = product.addend if is_staged else None
    if staged_addend:
        product = replace(product, addend=None)

    panel = store_columns(tile, columns, out.dtype.itemsize)
    out_map = panel_map(out, panel, 64) if tile.swapped else strip_store_map(out, panel)
    consumers, blocks = consumer_count(tile), tile.cluster * tile.across
    schedule = schedule_fields(_with_band(tile, product, plan.target.sm_count), product)
    plan.launch(
        Kernel(
            "gemm/hopper.cuh",
            "gemm::hopper_paired" if blocks > 1 else "gemm::hopper",
            **tile_options(product, tile, most_run=2),
            kConsumers=consumers,
            kTakeTurns=tile.take_turns,
            kDown=tile.cluster,
            kAcross=tile.across,
            kStoreColumns=panel,
            kSharedBytes=plan.target.shared_bytes,
            kStoresByTma=stores_by_tma,
            kSwapped=tile.swapped,
            kStagesAddend=staged_addend is not None,
        ),
        grid=blocks * min(schedule["jobs"], max(plan.target.sm_count // blocks, 1)),
        block=(1 + consumers) * WARPGROUP,
        shared_bytes=plan.target.shared_bytes,
        a=a_maps,
        b=b_maps,
        out=out_map if stores_by_tma else 0,
        addend=panel_map(staged_addend, tile.m, columns) if staged_addend else 0,
        epilogue=product.epilogue_fields(),
        schedule=schedule,
        follows=_follows(a, b),
    )


def hopper_gather(plan: Plan, product: Product, tile: Tile) -> None:
    a, b = without_repeats(product.a), without_repeats(product.b)
    options = {"T": a.dtype, "kTileM": tile.m, "kSharedBytes": plan.target.shared_bytes}
    schedule = schedule_fields(tile, product)
    plan.launch(
        Kernel(
            "gemm/hopper_gather.cuh", "gemm::hopper_gather", **options, **product.epilogue_options(most_run=2)
        ),
        grid=min(schedule["jobs"], plan.target.sm_count),
        block=3 * WARPGROUP,
        shared_bytes=plan.target.shared_bytes,
        a=_operand_maps(a, tile.m, 1, product.tf32),
        b=_operand_maps(b, tile.n, 1, product.tf32),
        epilogue=product.epilogue_fields(),
        schedule=schedule,
        follows=_follows(a, b),
    )


def _follows(a: Tensor, b: Tensor) -> dict[str, int]:
    """Which batch axes each operand has of its own."""
    return {
        f"{name}_{axis}": int(length > 1)
        for name, operand in (("a", a), ("b", b))
        for axis, length in zip(("outer", "inner"), operand.shape, strict=False)
    }


def _with_band(tile: Tile, product: Product, sm_count: int) -> Tile:
    """Reading is up to a fifth faster if neighbouring blocks share their operands, above all the larger.

    In a single wave with many tiles both ways, they should then form compact patches. A tall product needs
    bands of one tile, which suit L2 only if b is short or there is a single wave.
    """
    if tile.cluster * tile.across > 1:
        return tile
    rows, columns = tile_counts(tile, product)
    is_one_wave = rows * columns <= sm_count
    if is_one_wave and min(rows, columns) >= 2 * PATCH_ROWS:
        return replace(tile, band=PATCH_ROWS * tile.m)
    is_tall = product.a.shape[-2] > product.b.shape[-2]
    suits_l2 = is_one_wave or (tile.swapped and product.b.shape[-2] <= tile.band)
    return replace(tile, band=tile.m) if is_tall and suits_l2 else tile


def _operand_maps(operand: Tensor, extent: int, blocks: int, tf32: bool) -> dict[str, TensorMap]:
    """The struct OperandMaps of cuda_src/gemm/operand_loads.cuh."""
    step, stored = STEP_BYTES // operand.dtype.itemsize, as_stored(operand)
    share = (step if is_transposed(operand) else extent) // blocks
    length = share if is_transposed(operand) else operand.shape[-2]
    width = math.gcd(extent, step) if is_transposed(operand) else step
    whole = TensorMap(stored, (1, 1, min(share, length), width), width * operand.dtype.itemsize, tf32)
    if length < share or length % share == 0:
        return {"whole": whole, "edge": TensorMap(Tensor.absent(4, operand.dtype), ())}
    return {"whole": whole, "edge": replace(whole, box=(1, 1, length % share, step))}


def small(plan: Plan, product: Product, tile: Tile) -> None:
    options = {"T": product.a.dtype, "kWarps": SMALL_WARPS, **product.epilogue_options(most_run=2)}
    schedule = schedule_fields(tile, product)
    plan.launch(
        Kernel("gemm/small.cuh", "gemm::small", **options),
        grid=ceil_div(schedule["jobs"], SMALL_WARPS),
        block=32 * SMALL_WARPS,
        a=product.a,
        b=product.b,
        epilogue=product.epilogue_fields(),
        schedule=schedule,
        k=product.k,
    )


def finish(plan: Plan, product: Product, parts: Tensor) -> None:
    outer, inner = product.out.shape[:2]
    plan.launch(
        Kernel(
            "gemm/finish.cuh",
            "gemm::finish",
            kThreads=FINISH_THREADS,
            kDepth=6 if parts.shape[0] <= 6 else 16,
            **product.epilogue_options(most_run=4),
        ),
        grid=ceil_div(product.out.size // product.run(4), FINISH_THREADS),
        block=FINISH_THREADS,
        parts=parts,
        epilogue=product.epilogue_fields(),
        splits=parts.shape[0],
        outer=outer,
        inner=inner,
    )

"""The two GEMM kernels that give each job a block, on mma.sync and in true float32: tiles and launches."""

import math
from dataclasses import dataclass
from typing import Any

from cuspear.kernels.gemm.layout import SECTOR_BYTES
from cuspear.kernels.gemm.product import Product, as_stored, is_transposed
from cuspear.kernels.gemm.tile import FP32_STEP, STEP_BYTES, Tile, schedule_fields, tile_counts, tile_options
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

MMA_THREADS = 128


@dataclass(frozen=True)
class Block:
    """How a kernel makes one size of tile."""

    stages: int
    per_sm: int  # Blocks that fit on an SM of an A100 or H100.
    step_clocks: int  # What a step of K takes of a full SM, measured on an H100.
    lone_step_clocks: int  # And when no other block hides its waits.
    thread_tile: tuple[int, int] = (0, 0)  # In float32, a thread's rows and columns.
    spare_stages: int = 0  # More that fit in a block's shared memory.

    def ring(self, jobs: int, sm_count: int) -> int:
        """The stages. A block that has an SM to itself needs more, to keep as many bytes in flight."""
        return self.stages + self.spare_stages * (jobs <= sm_count)


MMA_BLOCKS = {
    (128, 128): Block(3, 2, 860, 1090),
    (64, 128): Block(4, 2, 560, 645),
    (64, 64): Block(4, 3, 370, 390, spare_stages=2),
}
FP32_BLOCKS = {
    (128, 128): Block(3, 2, 2580, 4700, (8, 16)),
    (64, 128): Block(3, 3, 1350, 1500, (8, 8)),
    (64, 64): Block(3, 4, 795, 940, (4, 8)),
    (32, 32): Block(3, 8, 290, 400, (4, 4)),
    (16, 128): Block(4, 4, 710, 860, (4, 4)),
    (128, 16): Block(4, 4, 710, 860, (4, 4)),
    (16, 32): Block(3, 16, 210, 510, (4, 4)),
}
PORTABLE_TILES = tuple(Tile(m, n) for m, n in MMA_BLOCKS)
FP32_TILES = tuple(Tile(m, n) for m, n in FP32_BLOCKS)


def mma(plan: Plan, product: Product, tile: Tile) -> None:
    jobs = product.batch * tile.splits * math.prod(tile_counts(tile, product))
    stages = MMA_BLOCKS[tile.m, tile.n].ring(jobs, plan.target.sm_count)
    shared_bytes = stages * (tile.m + tile.n) * STEP_BYTES
    a, b = as_stored(product.a), as_stored(product.b)
    kernel = Kernel(
        "gemm/portable.cuh",
        "gemm::portable",
        **_options(product, tile, stages, shared_bytes),
        kSplitsSectorsA=a.strides[-2] * a.dtype.itemsize % SECTOR_BYTES != 0,
        kSplitsSectorsB=b.strides[-2] * b.dtype.itemsize % SECTOR_BYTES != 0,
    )
    _launch(plan, kernel, MMA_THREADS, shared_bytes, a, b, product, tile)


def fp32(plan: Plan, product: Product, tile: Tile) -> None:
    block = FP32_BLOCKS[tile.m, tile.n]
    shared_bytes = block.stages * FP32_STEP * (tile.m + tile.n + 8) * 4  # With padded rows.
    rows, sums = block.thread_tile
    kernel = Kernel(
        "gemm/fp32.cuh",
        "gemm::fp32",
        **_options(product, tile, block.stages, shared_bytes),
        kBlocksPerSm=block.per_sm,
        kRows=rows,
        kSums=sums,
        kPackedA=_is_packed(product.a, product.out.shape[-2]),
        kPackedB=_is_packed(product.b, product.out.shape[-1]),
    )
    _launch(plan, kernel, tile.m * tile.n // (rows * sums), shared_bytes, product.a, product.b, product, tile)


def _is_packed(operand: Tensor, rows: int) -> bool:
    """As in cuda_src/gemm/fp32_operand.cuh. `rows` are those of one half, if gated."""
    if is_transposed(operand):
        return operand.is_vectorized(-2) and rows % 4 == 0
    return operand.strides[-1] == 1


def _options(product: Product, tile: Tile, stages: int, shared_bytes: int) -> dict[str, Any]:
    sizes = {"kStages": stages, "kSharedBytes": shared_bytes}
    return tile_options(product, tile, most_run=4) | sizes


def _launch(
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

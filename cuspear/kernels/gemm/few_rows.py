"""The kernel that streams b into registers for a few rows of a: what it takes, how it divides the work."""

from dataclasses import replace

from cuspear.kernels.copy import staged_input
from cuspear.kernels.divisor import divisor
from cuspear.kernels.gemm.product import Product, as_stored, is_transposed, without_repeats
from cuspear.kernels.gemm.tile import Tile
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.tensor import VECTOR_BYTES

FEW_ROWS = Tile(8, 16)  # The name under which the kernel is chosen or pinned, whatever its blocks make.
MAX_ROWS, MAX_FP32_ROWS = 32, 4

LOAD_REGISTERS = 64  # For a lane's loads in flight.
STATIC_SHARED_BYTES = 48 * 1024
MIN_PART_BYTES = 16 * 1024  # Of b, for a block.
MIN_SPLIT_BYTES = 192 * 1024  # A block reads this much in the time of a second launch.
UNALIGNED_COST = 2  # To an SM, of reading such a b.


def can_stream(product: Product) -> bool:
    b = product.b
    if product.a.shape[-2] > (MAX_ROWS if product.uses_tensor_cores else MAX_FP32_ROWS):
        return False
    return b.strides[-1] == 1 or (is_transposed(b) and b.dtype.itemsize > 1 and not product.gated)


def streaming_tile(product: Product, sm_count: int) -> Tile:
    """K is split if many SMs would have no block."""
    columns = 8 * _quad_columns(product, sm_count)
    blocks = product.batch * ceil_div(product.b.shape[-2], columns)
    block_bytes = columns * product.k * product.b.dtype.itemsize
    cost = block_bytes * (1 if as_stored(product.b).is_vectorized() else UNALIGNED_COST)
    # The parts take the outer batch axis, so it must be free.
    if product.a.shape[0] > 1 or blocks > 0.7 * sm_count or cost < MIN_SPLIT_BYTES:
        return FEW_ROWS
    return replace(FEW_ROWS, splits=min(2 * sm_count // blocks, block_bytes // MIN_PART_BYTES))


def _rows(product: Product) -> tuple[int, int]:
    """Those that the kernel computes, and those that each lane loads."""
    m = product.a.shape[-2]
    if product.uses_tensor_cores:
        return round_up(m, 8), ceil_div(m, 8)
    return _power_of_two(m), _power_of_two(m)


def _quad_columns(product: Product, sm_count: int) -> int:
    """Every block reads all of a, so more rows call for wider blocks, the sooner if there are enough."""
    if is_transposed(product.b):
        return VECTOR_BYTES // product.b.dtype.itemsize
    are_enough = product.batch * product.b.shape[-2] >= 96 * sm_count
    return 4 if _rows(product)[1] >= (2 if are_enough else 4) else 2


def _resident_warps(data_registers: int) -> int:
    """Those that an SM holds, with 128, 168 or 255 registers a lane, given those for its loads and sums."""
    return 16 if data_registers <= 84 else 12 if data_registers <= 112 else 8


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def launch(plan: Plan, product: Product, tile: Tile) -> None:
    a, b, sm_count = product.a, as_stored(product.b), plan.target.sm_count
    if a.strides[-1] != 1:
        a = staged_input(plan, without_repeats(a), lambda _: False).broadcast_to(a.shape)
    aligned_a, aligned_b = a.is_vectorized(), b.is_vectorized()
    (rows, lane_rows), quad_columns = _rows(product), _quad_columns(product, sm_count)
    across = ceil_div(product.b.shape[-2], 8 * quad_columns)
    blocks = across * tile.splits * product.batch

    # A lane's run of K takes 4 registers for each row and column, or 8 if unaligned.
    run_registers = lane_rows * (4 if aligned_a else 8) + quad_columns * (4 if aligned_b else 8)
    quad_k, part_k = 4 * VECTOR_BYTES // a.dtype.itemsize, ceil_div(product.k, tile.splits)
    depth = next((d for d in (4, 2) if d * run_registers <= LOAD_REGISTERS and d * quad_k <= part_k), 1)
    steps = ceil_div(part_k, depth * quad_k)
    sum_registers = lane_rows * quad_columns * (2 if product.uses_tensor_cores else 1)
    resident = _resident_warps(depth * run_registers + sum_registers)

    # As many warps as let all blocks start at once, or as have three steps each with two blocks on an SM.
    wanted = max(resident * sm_count // blocks, min(steps // 3, resident // 2))
    most = min(
        wanted, _power_of_two(steps), resident, STATIC_SHARED_BYTES // (4 * rows * (8 * quad_columns + 1))
    )
    warps = next((count for count in (16, 8, 4, 2) if count <= most), 1)
    plan.launch(
        Kernel(
            "gemm/few_rows.cuh",
            "gemm::few_rows",
            T=a.dtype,
            kTensorCores=product.uses_tensor_cores,
            kRows=rows,
            kQuadColumns=quad_columns,
            kWarps=warps,
            kBlocksPerSm=resident // warps,
            kDepth=depth,
            kAlignedA=aligned_a,
            kAlignedB=aligned_b,
            kTransposedB=is_transposed(product.b),
            **product.epilogue_options(most_run=1),
        ),
        grid=blocks,
        block=32 * warps,
        a=a,
        b=b,
        epilogue=product.epilogue_fields(),
        blocks=divisor(across),
        splits=divisor(tile.splits),
        inner=divisor(a.shape[1]),
        k=product.k,
        k_per_split=round_up(part_k, quad_k),
    )

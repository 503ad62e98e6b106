"""Choosing the tile, and how many parts K is split into, by a model of their cost in clocks."""

from dataclasses import replace

from cuspear.kernels.gemm.few_rows import FEW_ROWS, can_stream, streaming_tile
from cuspear.kernels.gemm.gather_cost import costed_gather_tiles
from cuspear.kernels.gemm.hopper_cost import cheapest_hopper_tile, costed_hopper_tiles
from cuspear.kernels.gemm.layout import are_read_in_place
from cuspear.kernels.gemm.portable_cost import costed_block_tiles
from cuspear.kernels.gemm.product import Product, is_transposed
from cuspear.kernels.gemm.tile import Tile, tile_counts
from cuspear.runtime.plan import ceil_div
from cuspear.runtime.target import HOPPER, Target

# Where tiles would need no copy, they are faster than streaming beyond these.
MAX_ROWS_IN_PLACE = 16
MIN_STREAMED_K_BYTES = 256

SMALL = Tile(16, 16)  # Like FEW_ROWS, it has a kernel of its own, for both back ends.


def kernel_name(product: Product, target: Target) -> str:
    if not product.uses_tensor_cores:
        return "fp32"
    gathers = target.backend == HOPPER and is_transposed(product.b) and product.b.dtype.itemsize != 2
    return "hopper_gather" if gathers else target.backend


def candidates(product: Product, target: Target) -> list[Tile]:
    """Every tile that can compute the product, each with its best split of K."""
    costed = [replace(tile, splits=splits) for _, tile, splits in _costed_tiles(product, target)]
    few_rows = [streaming_tile(product, target.sm_count)] if can_stream(product) else []
    return [SMALL] * _is_small(product, target) + few_rows + costed


def choose_tile(product: Product, target: Target) -> Tile:
    """The cheapest candidate, or the pinned tile if it is one but for its split and band."""
    wanted = target.pinned.get("gemm")
    if wanted and any(
        replace(wanted, splits=tile.splits, band=tile.band) == tile for tile in candidates(product, target)
    ):
        return wanted
    if _is_small(product, target):
        return SMALL
    if should_stream(product, target):
        return streaming_tile(product, target.sm_count)
    _, tile, splits = _cheapest_tile(product, target)
    return tile if splits == 1 else replace(tile, splits=splits)


def needs_aligned_operands(product: Product, target: Target) -> bool:
    """Whether the tile that will be chosen does."""
    if not product.uses_tensor_cores:
        return False
    may_not = _is_small(product, target) or can_stream(product)
    return not (may_not and replace(choose_tile(product, target), splits=1) in (SMALL, FEW_ROWS))


def _is_small(product: Product, target: Target) -> bool:
    """Whether gathering the operands, in up to four slices of K, beats a pipeline and any copies for it."""
    slices = ceil_div(product.k * product.a.dtype.itemsize, 32)
    if not product.uses_tensor_cores or product.gated or slices > 4:
        return False
    rows, columns = tile_counts(SMALL, product)
    if rows * columns * slices > 16:
        return False
    return rows * columns * slices <= 4 or not are_read_in_place(product, target)


def should_stream(product: Product, target: Target) -> bool:
    """Whether the kernel for few rows beats the tiles."""
    if not can_stream(product):
        return False
    b = product.b
    if product.uses_tensor_cores and not are_read_in_place(product, target):
        return True
    if product.a.shape[-2] > MAX_ROWS_IN_PLACE:
        return False
    if product.a.strides[-1] != 1 or product.k * b.dtype.itemsize < MIN_STREAMED_K_BYTES:
        return False
    # Of a transposed 16-bit b, blocks take so many columns that K is split as soon as for Hopper's tiles.
    return not (target.backend == HOPPER and is_transposed(b) and b.dtype.itemsize == 2)


def _cheapest_tile(product: Product, target: Target) -> tuple[float, Tile, int]:
    if kernel_name(product, target) == HOPPER:
        return cheapest_hopper_tile(product, target.sm_count)
    return min(_costed_tiles(product, target), key=lambda costed: costed[0])


def _costed_tiles(product: Product, target: Target) -> list[tuple[float, Tile, int]]:
    """Each tile that suits the product, between its clocks and the split of K that gives them."""
    if kernel_name(product, target) == "hopper_gather":
        return costed_gather_tiles(product, target.sm_count)
    if kernel_name(product, target) != HOPPER:
        return costed_block_tiles(product, target.sm_count)
    return costed_hopper_tiles(product, target.sm_count)

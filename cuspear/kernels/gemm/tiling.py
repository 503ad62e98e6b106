"""Choosing the tile, and how many parts K is split into, by a model of their cost in clocks."""

from dataclasses import replace

from cuspear.kernels.gemm.few_rows import FEW_ROWS, can_stream, streaming_tile
from cuspear.kernels.gemm.gather_cost import costed_gather_tiles
from cuspear.kernels.gemm.hopper_cost import HopperCost
from cuspear.kernels.gemm.layout import are_read_in_place
from cuspear.kernels.gemm.portable_cost import costed_block_tiles
from cuspear.kernels.gemm.product import Product, is_transposed
from cuspear.kernels.gemm.tile import Tile, can_stage_addend, step_count, tile_counts
from cuspear.runtime.plan import ceil_div
from cuspear.runtime.target import HOPPER, Target

MAX_SPLITS = 64
MIN_STREAMED_K_BYTES = 256  # A warp's deepest step.

HOPPER_TILES = (
    *(Tile(128, n) for n in (256, 224, 192, 144, 128, 96, 64)),
    Tile(256, 128),
    Tile(128, 256, cluster=2),
    *(Tile(128, n, take_turns=True, cluster=2) for n in (192, 160, 128)),
    *(Tile(128, n, take_turns=True) for n in (192, 160)),
    *(Tile(64, n) for n in (128, 96, 64)),
    *(Tile(64, n, take_turns=True) for n in (64, 32)),
    *(Tile(128, n, swapped=True) for n in (208, 160, 80)),
)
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
    _, tile, splits = min(_costed_tiles(product, target), key=lambda costed: costed[0])
    return replace(tile, splits=splits)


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
    if product.a.strides[-1] != 1 or product.k * b.dtype.itemsize < MIN_STREAMED_K_BYTES:
        return False
    # Of a transposed 16-bit b, blocks take so many columns that K would be split, as it is for tiles.
    return not (is_transposed(b) and b.dtype.itemsize == 2)


def _costed_tiles(product: Product, target: Target) -> list[tuple[float, Tile, int]]:
    """Each tile that suits the product, between its clocks and the split of K that gives them."""
    if kernel_name(product, target) == "hopper_gather":
        return costed_gather_tiles(product, target.sm_count)
    if kernel_name(product, target) != HOPPER:
        return costed_block_tiles(product, target.sm_count)
    tiles, clocks = _hopper_tiles(product), HopperCost(product, target.sm_count).clocks
    steps, batch, swapped = step_count(product), product.batch, product.swapped()
    costed = []
    for tile in tiles:
        rows, columns = tile_counts(tile, swapped if tile.swapped else product)
        # The parts take the outer batch axis, so it must be free.
        most = (
            target.sm_count // (batch * rows * columns * tile.cluster)
            if product.a.shape[0] == 1 and not tile.swapped
            else 1
        )
        wanted = {min(max(most // fraction, 1), MAX_SPLITS) for fraction in (1, 2)}
        counts = {1, *(ceil_div(steps, ceil_div(steps, count)) for count in wanted)}  # No part is empty.
        least, splits = min((clocks(tile, count), count) for count in counts)
        costed.append((least, tile, splits))
    return costed


def _hopper_tiles(product: Product) -> list[Tile]:
    # A transposed operand is loaded in panels of 64.
    in_panels = is_transposed(product.b), is_transposed(product.a)
    tiles = [tile for tile in HOPPER_TILES if tile.n % 64 == 0 or not in_panels[tile.swapped]]
    if product.gated:  # Each half is stored in panels of at least 16 columns.
        tiles = [tile for tile in tiles if tile.n % 32 == 0]
    can_swap = product.stores_by_tma and product.out.dtype.itemsize == 2 and not product.gated
    if not can_swap or product.a.shape[-2] > Tile.band:  # Swapped tiles go across all of M at once.
        tiles = [tile for tile in tiles if not tile.swapped]
    if product.addend is not None and (product.activation or not can_stage_addend(product)):
        tiles = [tile for tile in tiles if not (tile.take_turns and tile.n > 160)]  # These would spill.
    return tiles

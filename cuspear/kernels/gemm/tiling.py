"""Choosing the tile, and how many parts K is split into, by a model of their cost in clocks."""

from dataclasses import replace

from cuspear.kernels.gemm.hopper_cost import HopperCost
from cuspear.kernels.gemm.layout import are_read_in_place
from cuspear.kernels.gemm.portable_cost import costed_block_tiles
from cuspear.kernels.gemm.product import Product, is_transposed
from cuspear.kernels.gemm.tile import Tile, can_stage_addend, step_count, tile_counts
from cuspear.runtime.plan import ceil_div
from cuspear.runtime.target import HOPPER, Target

MAX_SPLITS = 64

# Measured on an H100; per SM unless said otherwise.
L2_BYTES_PER_CLOCK = 44
MEMORY_BYTES_PER_CLOCK = 12.5  # When all SMs read at once.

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
FEW_ROWS = Tile(8, 16)  # It has a kernel of its own, for both back ends.
SMALL = Tile(16, 16)  # Likewise.


def kernel_name(product: Product, target: Target) -> str:
    return target.backend if product.uses_tensor_cores else "fp32"


def candidates(product: Product, target: Target) -> list[Tile]:
    """Every tile that can compute the product, each with its best split of K."""
    costed = [replace(tile, splits=splits) for _, tile, splits in _costed_tiles(product, target)]
    return [SMALL] * _is_small(product) + [FEW_ROWS] * _has_few_rows(product) + costed


def choose_tile(product: Product, target: Target) -> Tile:
    """The cheapest candidate, or the pinned tile if it is one but for its split and band."""
    wanted = target.pinned.get("gemm")
    if wanted and any(
        replace(wanted, splits=tile.splits, band=tile.band) == tile for tile in candidates(product, target)
    ):
        return wanted
    if _is_small(product):
        return SMALL
    clocks, tile, splits = min(_costed_tiles(product, target), key=lambda costed: costed[0])
    if _has_few_rows(product) and _few_rows_clocks(product, target) < clocks:
        return FEW_ROWS
    return replace(tile, splits=splits)


def needs_aligned_operands(product: Product, target: Target) -> bool:
    """Whether the tile that will be chosen does."""
    return product.uses_tensor_cores and not (_is_small(product) and choose_tile(product, target) == SMALL)


def _is_small(product: Product) -> bool:
    """Whether gathering the operands, in up to four slices of K, beats a pipeline and any copies for it."""
    slices = ceil_div(product.k * product.a.dtype.itemsize, 32)
    if not product.uses_tensor_cores or product.gated or slices > 4:
        return False
    rows, columns = tile_counts(SMALL, product)
    if rows * columns * slices > 16:
        return False
    return rows * columns * slices <= 4 or not are_read_in_place(product)


def _has_few_rows(product: Product) -> bool:
    runs_along_k = not is_transposed(product.a) and not is_transposed(product.b) and product.k % 8 == 0
    return (
        product.a.dtype.itemsize == 2
        and product.batch == 1
        and product.a.shape[-2] <= FEW_ROWS.m
        and runs_along_k
    )


def _few_rows_clocks(product: Product, target: Target) -> float:
    """Only reading counts, by as many SMs as have a block."""
    blocks = tile_counts(FEW_ROWS, product)[1]
    rate = min(L2_BYTES_PER_CLOCK * blocks, MEMORY_BYTES_PER_CLOCK * target.sm_count)
    return product.b.size * product.b.dtype.itemsize / rate


def _costed_tiles(product: Product, target: Target) -> list[tuple[float, Tile, int]]:
    """Each tile that suits the product, between its clocks and the split of K that gives them."""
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

"""The tiles of the Hopper kernel, which of them suit a product, and how each divides its block."""

import math
from typing import NamedTuple

from cuspear.kernels.gemm.product import Product, as_stored, is_transposed
from cuspear.kernels.gemm.tile import STEP_BYTES, Tile, can_stage_addend
from cuspear.runtime.target import HOPPER, SHARED_BYTES

# A last wave that is partly idle costs as much as a full one, so the sizes lie close together.
HOPPER_TILES = (
    *(Tile(128, n) for n in (256, 224, 208, 192, 176, 144, 128, 112, 96, 80, 64)),
    *(Tile(192, n) for n in (192, 160, 144, 96)),
    *(Tile(256, n) for n in (160, 128)),
    *(Tile(64, n) for n in (128, 96, 64, 32)),
    *(Tile(128, n, take_turns=True) for n in (192, 160)),
    *(Tile(64, n, take_turns=True) for n in (64, 32)),
    *(Tile(128, n, swapped=True) for n in (224, 208, 192, 176, 160, 144, 112, 96, 80)),
    *(Tile(192, n, swapped=True) for n in (176, 160, 144, 96)),
    *(Tile(64, n, swapped=True) for n in (80, 32)),
    # Pairs read less from L2, which is the limit when rows do not start on its lines.
    *(Tile(m, n, cluster=2) for m, n in ((128, 256), (192, 192))),
    *(Tile(128, n, take_turns=True, cluster=2) for n in (192, 160, 128)),
    *(Tile(m, n, across=2) for m, n in ((256, 160), (192, 176), (192, 96), (128, 64))),
    Tile(128, 80, across=2, swapped=True),
)
TILE_UNIT = 16  # Divides all of their sides.
LEAST_STAGES = 4


class Operand(NamedTuple):
    is_transposed: bool
    alignment: int  # Of its rows' pitch, in bytes, up to a line of L2.


class Kind(NamedTuple):
    """What decides which tiles suit a product and how fast each runs, apart from its sizes."""

    a: Operand
    b: Operand
    out_bytes: int
    stores_by_tma: bool
    gated: bool
    has_activation: bool
    has_addend: bool
    can_stage_addend: bool


def kind_of(product: Product) -> Kind:
    a, b = [
        Operand(is_transposed(x), math.gcd(as_stored(x).strides[-2] * x.dtype.itemsize, STEP_BYTES))
        for x in (product.a, product.b)
    ]
    epilogue = product.gated, product.activation is not None, product.addend is not None
    return Kind(a, b, product.out.dtype.itemsize, product.stores_by_tma, *epilogue, can_stage_addend(product))


def suits(tile: Tile, kind: Kind) -> bool:
    if tile.swapped and (kind.gated or not kind.stores_by_tma):
        return False
    # A transposed operand is loaded in panels of at least 32, and a gated half stored in ones of at least 16.
    if tile.n % 32 and (kind.gated or (kind.a if tile.swapped else kind.b).is_transposed):
        return False
    if tile.n == 32 and kind.a.is_transposed and kind.b.is_transposed:  # Its long sums read half lines.
        return False
    if tile.across > 1 and kind.a.alignment == kind.b.alignment == STEP_BYTES:
        return False
    is_heavy = kind.has_addend and (kind.has_activation or not kind.can_stage_addend)
    return not (is_heavy and tile.take_turns and tile.n > 160)  # That would spill.


def consumer_count(tile: Tile) -> int:
    """The warpgroups that multiply."""
    return 3 if tile.m == 192 else 2 if tile.take_turns or tile.m > 64 else 1


def store_columns(tile: Tile, columns: int, itemsize: int) -> int:
    """The widest panel that leaves room for the stages, and stores at most 16 of the `columns` twice."""
    stages = LEAST_STAGES + (tile.m == 192 and tile.n <= 96)  # Short steps need more.
    room = SHARED_BYTES[HOPPER] - stages * (tile.m + tile.n) * STEP_BYTES
    for width in (128, 64):  # In bytes. A consumer has two buffers of 64 rows.
        panel = width // itemsize
        if panel <= columns and -columns % panel <= 16 and consumer_count(tile) * 128 * width < room:
            return panel
    return 32 // itemsize

"""What DeepEncoder sees of an image: one whole view, and perhaps tiles."""

from fractions import Fraction
from typing import NamedTuple

from cuspear.dtypes import Array
from cuspear.models.extras import library
from cuspear.models.images import Image, normalized, resized

TILE_SIDE = 640  # Also the largest whole view that is stretched, and not fitted.
TILE_COUNTS = range(2, 7)
GREY = (127, 127, 127)
MEAN = STD = (0.5, 0.5, 0.5)


class Views(NamedTuple):
    whole: Array  # [1, 3, size, size]
    tiles: Array = None  # [rows, columns, 3, TILE_SIDE, TILE_SIDE]


def views(image: Image, size: int, tiled: bool) -> Views:
    whole = normalized(_square(image, size), MEAN, STD)[None]
    if not tiled or max(image.size) <= TILE_SIDE:
        return Views(whole)
    rows, columns = tile_grid(image.height, image.width)
    stretched = resized(image, height=rows * TILE_SIDE, width=columns * TILE_SIDE, method="bicubic")
    planes = normalized(stretched, MEAN, STD).reshape(3, rows, TILE_SIDE, columns, TILE_SIDE)
    return Views(whole, planes.transpose(1, 3, 0, 2, 4))


def tile_grid(height: int, width: int) -> tuple[int, int]:
    """The rows and columns nearest to the image's shape. A tie goes to more tiles if it half fills them."""
    grids = [
        (rows, count // rows) for count in TILE_COUNTS for rows in range(count, 0, -1) if count % rows == 0
    ]
    misfits = {grid: abs(Fraction(width, height) - Fraction(grid[1], grid[0])) for grid in grids}
    nearest = [grid for grid in grids if misfits[grid] == min(misfits.values())]
    filled = [
        (rows, columns) for rows, columns in nearest if 2 * height * width > rows * columns * TILE_SIDE**2
    ]
    return filled[-1] if filled else nearest[0]


def _square(image: Image, size: int) -> Image:
    if size <= TILE_SIDE:
        return resized(image, height=size, width=size, method="bicubic")
    # As ImageOps.pad, which fails where a side would round to nothing.
    width, height = (max(round(side / max(image.size) * size), 1) for side in image.size)
    square = library("PIL.Image").new("RGB", (size, size), GREY)
    corner = round((size - width) / 2), round((size - height) / 2)
    square.paste(resized(image, height=height, width=width, method="bicubic"), corner)
    return square

"""From images to the GLM tower's patches, and where each patch lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuspear.dtypes import Array
from cuspear.models.config import Config
from cuspear.models.extras import library
from cuspear.models.images import Image, normalized, resized, statistics
from cuspear.runtime.plan import round_up

MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
MAX_ASPECT_RATIO = 200

Size = tuple[int, int]  # Height and width.


@dataclass(frozen=True)
class Patching:
    """Patches of `side` pixels and `frames` frames go by cells of `merge` x `merge`."""

    side: int
    frames: int
    merge: int
    least: int  # Pixels, over all frames.
    most: int
    pads: bool  # An image is filled up to whole cells with black, and not stretched.
    mean: Sequence[float] = MEAN
    std: Sequence[float] = STD

    @classmethod
    def of(cls, settings: Config, side: int, frames: int, merge: int, *, pads: bool) -> "Patching":
        """From preprocessor_config.json, which must agree with the model's sizes."""
        fixed = {"patch_size": side, "temporal_patch_size": frames, "merge_size": merge, "resample": 3}
        fixed |= {"patch_expand_factor": 1, "do_resize": True}
        for key, value in fixed.items():
            settings.choice(key, value)
        if pads:
            token = frames * (side * merge) ** 2
            least = token * settings.count("min_image_tokens", 16)
            most = token * settings.count("max_image_tokens", 8000)
        else:
            size = settings.section("size")
            least, most = size.count("shortest_edge", 12544), size.count("longest_edge", 9633792)
        return cls(side, frames, merge, least, most, pads, *statistics(settings, MEAN, STD))

    @property
    def cell(self) -> int:
        return self.side * self.merge

    def patches(self, image: Image) -> tuple[Array, tuple[int, int, int]]:
        """Float32 patches [N, 3 * frames * side * side], and their grid."""
        if self.pads:
            (height, width), content = self.padded_size(image.height, image.width)
        else:
            height, width = content = self.stretched_size(image.height, image.width)
        canvas = library("PIL.Image").new("RGB", (width, height))
        canvas.paste(resized(image, height=content[0], width=content[1], method="bicubic"))
        cell = self.merge, self.side
        pixels = normalized(canvas, self.mean, self.std).reshape(3, 1, -1, *cell, width // self.cell, *cell)
        patches = np.repeat(pixels.transpose(2, 5, 3, 6, 0, 1, 4, 7), self.frames, axis=5)
        grid = 1, height // self.side, width // self.side
        return patches.reshape(math.prod(grid), -1), grid

    def stretched_size(self, height: int, width: int) -> Size:
        """The nearest size in whole cells, within the limits."""
        cell, given = self.cell, f"{width} x {height}"
        if min(height, width) < cell:
            scale = cell / min(height, width)
            height, width = int(height * scale), int(width * scale)
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise ValueError(f"an image's aspect ratio must be at most {MAX_ASPECT_RATIO}, got {given}")
        sides, pixels = (height, width), self.frames * height * width
        cells = [round(side / cell) for side in sides]
        if self.frames * math.prod(cells) * cell**2 > self.most:
            cells = [max(math.floor(side / math.sqrt(pixels / self.most) / cell), 1) for side in sides]
        elif self.frames * math.prod(cells) * cell**2 < self.least:
            cells = [math.ceil(side * math.sqrt(self.least / pixels) / cell) for side in sides]
        return cells[0] * cell, cells[1] * cell

    def padded_size(self, height: int, width: int) -> tuple[Size, Size]:
        """A canvas of whole cells within the limits, and the size of the image in its top left corner."""

        def around(height: float, width: float) -> Size:
            return round_up(math.ceil(height), self.cell), round_up(max(math.ceil(width), 1), self.cell)

        def pixels(size: Size) -> int:
            return self.frames * math.prod(size)

        canvas = around(height, width)
        if pixels(canvas) < self.least:
            scale = math.sqrt(self.least / pixels((height, width)))
            canvas = around(height * scale, width * scale)
        if pixels(canvas) > self.most:
            smaller = (around(rows, width * rows // height) for rows in range(height, 0, -1))
            canvas = next((size for size in smaller if pixels(size) <= self.most), (self.cell, self.cell))
        scale = min(canvas[0] / height, canvas[1] / width)
        if pixels((height, width)) >= self.least:
            scale = min(scale, 1.0)
        return canvas, (max(int(height * scale), 1), max(int(width * scale), 1))


def patch_positions(grids: Sequence[Sequence[int]], merge: int) -> Array:
    """The row and column [N, 2] of each patch of the grids (frames, rows, columns)."""
    parts = []
    for frames, rows, columns in grids:
        cells = np.indices((rows, columns), np.int32).reshape(
            2, rows // merge, merge, columns // merge, merge
        )
        parts += [cells.transpose(1, 3, 2, 4, 0).reshape(-1, 2)] * frames
    return np.concatenate(parts)

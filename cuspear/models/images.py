"""Images as people have them, brought to 8-bit RGB. Pillow decodes and resizes."""

import math
import os
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from cuspear.arrays import asnumpy
from cuspear.dtypes import Array
from cuspear.models.config import Config
from cuspear.models.extras import library
from cuspear.runtime import memory

ImageLike: TypeAlias = Any  # A path, a Pillow image or an array.
Image: TypeAlias = Any  # A Pillow image in mode RGB.

_MAX_CHANNELS = 4


def load_images(images: Any) -> list[Image]:
    """`load_image` of one image, of each in a list, or of each along the first of an array's four axes."""
    several = isinstance(images, list | tuple) or (memory.is_array(images) and images.ndim == 4)
    if several and len(images) == 0:
        raise ValueError("images must hold at least one image, got none")
    return [load_image(image) for image in (images if several else [images])]


def load_image(image: ImageLike) -> Image:
    """An upright RGB image. What is transparent becomes white, and 16-bit values are divided by 257.

    An array is [H, W], [H, W, C] or [C, H, W] with 1 to 4 channels (grey or RGB, then alpha). It holds
    uint16, other integers to 255, or floats from 0 to 1. If both ends could be the channels, the last is.
    """
    pillow = library("PIL.Image")
    if isinstance(image, str | os.PathLike):
        image = _decoded(image)
    elif memory.is_array(image):
        image = pillow.fromarray(_eight_bit(_channels_last(asnumpy(image))))
    elif not isinstance(image, pillow.Image):
        raise TypeError(f"an image must be a path, a Pillow image or an array, got {type(image).__name__}")
    if 0 in image.size:
        raise ValueError(f"an image must have pixels, got one of {image.width} x {image.height}")
    image = library("PIL.ImageOps").exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255.
        values = np.asarray(image)
        image = pillow.fromarray(_eight_bit(values) if image.mode == "F" else _scaled(values, 65535))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resized(image: Image, *, height: int, width: int, method: Literal["bilinear", "bicubic"]) -> Image:
    return image.resize((width, height), library("PIL.Image").Resampling[method.upper()])


def normalized(image: Image, mean: Sequence[float], std: Sequence[float]) -> Array:
    """(value / 255 - mean) / std for each channel, as [3, H, W] in float32."""
    planes = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
    planes -= 255 * np.array(mean, np.float32)[:, None, None]
    planes /= 255 * np.array(std, np.float32)[:, None, None]
    return planes


def statistics(
    settings: Config, mean: Sequence[float], std: Sequence[float]
) -> tuple[Sequence[float], Sequence[float]]:
    """What `normalized` takes: a preprocessor's own mean and deviation, or else these."""
    for key in ("do_normalize", "do_rescale"):
        settings.choice(key, True)
    if not math.isclose(factor := settings.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-3):
        raise ValueError(f"{settings.where}rescale_factor = {factor} is not supported; it must be 1 / 255")
    return settings.per_channel("image_mean", mean), settings.per_channel("image_std", std, above=0)


def _decoded(path: str | os.PathLike[str]) -> Image:
    pillow = library("PIL.Image")
    with open(path, "rb") as file:
        try:
            image = pillow.open(file)
            image.load()
            image.getexif()  # A TIFF reads this from the file, which is about to close.
        except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
            raise ValueError(f"{os.fspath(path)} cannot be read as an image: {error}") from error
    return image


def _channels_last(array: Array) -> Array:
    shape = list(array.shape)
    if array.ndim == 3 and shape[0] <= _MAX_CHANNELS < shape[2]:
        array = array.transpose(1, 2, 0)
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= _MAX_CHANNELS)):
        raise ValueError(f"an image must be [H, W], [H, W, C] or [C, H, W] with 1 to 4 channels, got {shape}")
    return array[..., 0] if array.shape[2:] == (1,) else array


def _eight_bit(array: Array) -> Array:
    if array.dtype == np.uint8:
        return array
    return _scaled(array, 65535 if array.dtype == np.uint16 else 255 if array.dtype.kind in "iu" else 1)


def _scaled(array: Array, white: int) -> Array:
    low, high = array.min(), array.max()
    if not 0 <= low <= high <= white:
        raise ValueError(
            f"an image of {array.dtype} must have values from 0 to {white}, got {low} to {high}; "
            "convert it to uint8"
        )
    return np.rint(array.astype(np.float32) * (255 / white)).astype(np.uint8)

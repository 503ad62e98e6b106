"""Images as people have them all become the same upright 8-bit RGB."""

import runpy

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image
from toolchain import ROOT

import cuspear as cs
from cuspear.models.images import load_image, load_images

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = RGB[..., 0]
GREY_RGB = np.stack([GREY] * 3, -1)


def assert_loads_as(image, want):
    np.testing.assert_array_equal(np.asarray(load_image(image)), want, strict=True)


@pytest.mark.parametrize(
    ("array", "want"),
    [
        (RGB, RGB),
        (RGB.transpose(2, 0, 1), RGB),
        (RGB[::-1, ::2], RGB[::-1, ::2]),
        (RGB / 255, RGB),
        (RGB.astype(np.int64), RGB),
        (RGB.astype(np.uint16) * 257, RGB),
        ((RGB.astype(np.uint16) * 257).astype(">u2"), RGB),
        (np.dstack([RGB, np.full_like(GREY, 255)]), RGB),
        (GREY, GREY_RGB),
        (GREY[..., None], GREY_RGB),
        (GREY[None], GREY_RGB),
        (GREY > 99, (GREY_RGB > 99) * np.uint8(255)),
        (RGB[:1, :1], RGB[:1, :1]),
    ],
)
def test_arrays(array, want, device):
    assert_loads_as(array if device == "cpu" else cs.asarray(array, device=device), want)


@pytest.mark.parametrize(
    ("name", "image", "want"),
    [
        ("rgb.png", Image.fromarray(RGB), RGB),
        ("rgb.bmp", Image.fromarray(RGB), RGB),
        ("grey.png", Image.fromarray(GREY), GREY_RGB),
        ("palette.gif", Image.fromarray(RGB).quantize(64), RGB),
        ("cmyk.tiff", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY_RGB),
        ("deep.pgm", Image.fromarray(GREY.astype(np.uint16) * 257), GREY_RGB),
        ("deep.tiff", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), GREY_RGB),
        ("float.tiff", Image.fromarray(GREY / np.float32(255)), GREY_RGB),
    ],
)
def test_files_and_pillow_images(tmp_path, name, image, want):
    image.save(tmp_path / name)
    for given in (image, tmp_path / name, str(tmp_path / name)):
        assert_loads_as(given, want)


def test_what_is_transparent_is_white(tmp_path):
    alpha = np.array([[0, 51, 255]], np.uint8)
    want = np.stack([255 - alpha] * 3, -1)
    assert_loads_as(np.dstack([0 * alpha] * 3 + [alpha]), want)
    assert_loads_as(np.dstack([0 * alpha, alpha]), want)
    palette = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    palette.putpalette([0] * 9)
    palette.save(tmp_path / "palette.png", transparency=alpha.tobytes())
    assert_loads_as(tmp_path / "palette.png", want)


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_photo_is_turned_upright_once(tmp_path, suffix, orientation, turns):
    exif, path = Image.Exif(), tmp_path / f"photo.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(RGB, turns)).save(path, exif=exif, lossless=True)
    assert_loads_as(path, RGB)
    assert_loads_as(load_image(path), RGB)
    with Image.open(path) as opened:
        assert_loads_as(opened, RGB)


def test_one_image_a_list_or_a_batch():
    assert [len(load_images(x)) for x in (RGB, [RGB, GREY], np.stack([RGB] * 3))] == [1, 2, 3]
    with pytest.raises(ValueError, match="at least one image"):
        load_images([])


@pytest.mark.parametrize(
    ("image", "kind", "message"),
    [
        (RGB.astype(np.float32), ValueError, "float32 must have values from 0 to 1, got"),
        (np.full((5, 5), np.nan), ValueError, "got nan"),
        (np.full((5, 5), -3), ValueError, "from 0 to 255, got -3"),
        (np.zeros((9, 9, 9)), ValueError, r"1 to 4 channels, got \[9, 9, 9\]"),
        (np.zeros((0, 9)), ValueError, r"got \[0, 9\]"),
        (Image.new("RGB", (0, 4)), ValueError, "must have pixels"),
        (None, TypeError, "a path, a Pillow image or an array, got NoneType"),
        ("no such photo.png", FileNotFoundError, "no such photo"),
    ],
)
def test_what_is_no_image_is_refused(image, kind, message):
    with pytest.raises(kind, match=message):
        load_image(image)


@pytest.mark.parametrize("kept", [0, 20, 120])
def test_a_cut_file_is_named(tmp_path, kept):
    path = tmp_path / "cut.png"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.png cannot be read as an image"):
        load_image(path)


def test_the_example_saves_the_photo_beside_colours_that_tell_its_halves_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("CUSPEAR_DEVICE", "cpu")
    photo, picture = tmp_path / "photo.png", tmp_path / "picture.png"
    Image.fromarray(np.tile(np.repeat(np.uint8([0, 255]), 100), (100, 1))).save(photo)
    main = runpy.run_path(str(ROOT / "examples/embed_photo.py"))["main"]
    result = CliRunner().invoke(main, [str(photo), str(picture), "--model", str(ROOT / "tests/data/sam")])
    assert "200 x 100 pixels, features (64, 18, 18)" in result.output
    red = np.asarray(load_image(picture))[..., 0]
    assert red.shape == (72, 288)
    assert abs(red[:, 144:216].mean() - red[:, 216:].mean()) > 128

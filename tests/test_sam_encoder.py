"""SamEncoder and DeepEncoder against transformers' results, worked values and the published weights."""

import os

import numpy as np
import pytest
from array_helpers import DATA, relative_error
from gemm_helpers import gpu_only
from PIL import Image, ImageOps

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32
from cuspear.models import DeepEncoder, SamEncoder
from cuspear.models.deep_encoder_views import tile_grid, views
from cuspear.models.sam import MEAN, STD, SamAttention, original_name
from cuspear.ops.grid import add_positions

SAM, DEEP = DATA / "sam", DATA / "deepencoder"
# The largest error over the largest value. In 16 bits, 1.5 times that of transformers in the same type.
TOLERANCES = {
    SAM: {F32: 5e-6, F16: 1.5 * 8e-4, BF16: 1.5 * 8e-3},
    DEEP: {F32: 5e-6, F16: 1.5 * 1.1e-3, BF16: 1.5 * 8e-3},
}
# For the first published layers. There transformers is off by 1.95e-3 in float16 and 2e-2 in bfloat16.
FIRST_LAYERS = {F32: 2e-5, F16: 1.5 * 1.95e-3, BF16: 1.5 * 2e-2}

each_type = pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def waves(side):
    c, y, x = np.ogrid[:3, :side, :side]
    return np.sin(0.013 * (c + 1) * x + 0.007 * y + c)[None].astype(F32)


@each_type
def test_sam_matches_transformers(place, dtype):
    io = np.load(SAM / "io.npz")
    out = SamEncoder.from_pretrained(SAM, dtype=dtype, device=place.device)(io["pixel_values"])
    assert out.dtype == dtype and out.flags.c_contiguous
    assert relative_error(out, io["out"]) <= TOLERANCES[SAM][dtype]


@each_type
def test_deep_encoder_matches_transformers(place, dtype):
    io, tolerance = np.load(DEEP / "io.npz"), TOLERANCES[DEEP][dtype]
    model = DeepEncoder.from_pretrained(DEEP, dtype=dtype, device=place.device)
    assert relative_error(model(io["pixel_values"]), io["out"]) <= tolerance
    assert relative_error(model(io["tiles"]), io["tiles_out"]) <= tolerance
    tiles = io["tiles"].reshape(*io["tile_grid"], *io["tiles"].shape[1:])
    assert relative_error(model._sequence(io["pixel_values"], tiles), io["sequence"]) <= tolerance


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_padding_of_a_window_is_attended_to_and_holds_the_bias(place, dtype):
    dim, eye = 16, np.eye(16)
    layer = SamAttention(dim, 1, 2, 2, dtype=dtype, device=place.device, rng=np.random.default_rng(0))
    # q = k = 0, and v = 5 - 4 x is 1 for a real token.
    tensors = {
        "qkv.weight": np.concatenate([0 * eye, 0 * eye, -4 * eye]),
        "qkv.bias": np.repeat([0.0, 0.0, 5.0], dim),
        "proj.weight": eye,
        "proj.bias": np.zeros(dim),
    }
    layer.load_state_dict(tensors, strict=False)
    out = cs.asnumpy(layer(place.put(np.ones((1, 3, 3, dim), dtype)), residual=None))
    np.testing.assert_allclose(out[0, :, :, 7], [[1, 1, 3], [1, 1, 3], [3, 3, 4]], rtol=1e-6)


@pytest.mark.parametrize("window", [None, 3])
def test_a_layer_interpolates_tables_that_were_made_for_another_side(place, window):
    def output(rows):
        side, rng = len(rows) // 2 + 1, np.random.default_rng(0)
        layer = SamAttention(16, 1, side, window, dtype=BF16, device=place.device, rng=rng)
        table = np.outer(rows, np.arange(16) / 16)
        layer.load_state_dict({"rel_pos_h": table, "rel_pos_w": -table}, strict=False)
        return cs.asnumpy(layer(cs.randn((1, 3, 3, 16), device=place.device, rng=1), residual=None))

    np.testing.assert_array_equal(output([0, 5, 10]), output([0, 2, 5, 8, 10]))
    assert relative_error(output([0, 5, 10]), output([0, 2.5, 5, 7.5, 10])) > 0.01


@pytest.mark.parametrize("grid", [(3, 20), (16, 5), (9, 9)])
def test_positions_are_resized_as_pillow_would(place, grid):
    table = np.random.default_rng(0).normal(size=(9, 9, 1)).astype(F32)
    want = np.asarray(Image.fromarray(table[..., 0]).resize(grid[::-1], Image.Resampling.BICUBIC))
    out = add_positions(place.put(np.ones((1, *grid, 1), F32)), place.put(table))
    assert relative_error(out[0, ..., 0], 1 + want) < 1e-6


def test_a_grid_that_is_not_square_gives_the_transposed_result_of_the_transposed_model(place):
    model, mirror = (SamEncoder.from_pretrained(SAM, dtype=F32, device=place.device) for _ in range(2))
    swapped = {}
    for name, value in model.state_dict().items():
        if value.ndim == 4:
            value = value.swapaxes(1, 2) if name == "pos_embed" else value.swapaxes(2, 3)
        swapped[name[:-1] + {"h": "w", "w": "h"}[name[-1]] if "rel_pos" in name else name] = value
    mirror.load_state_dict(swapped)
    pixels = cs.randn((2, 3, 80, 256), dtype=F32, device="cpu", rng=0)
    out = model(pixels)
    assert out.shape == (2, 64, 5, 16)
    assert relative_error(out, mirror(pixels.swapaxes(2, 3)).swapaxes(2, 3)) < 1e-5


def test_each_image_of_a_batch_is_encoded_alone(place):
    model = SamEncoder.from_pretrained(SAM, device=place.device)
    images = [noise(40, 90), noise(300, 310)]
    both = model.embed(images)
    assert (both.shape, both.dtype) == ((2, 64, 18, 18), F32)
    assert relative_error(both[1:], model(model.preprocess(images[1]))) < 2**-6
    assert model(np.zeros((0, 3, 288, 288))).shape == (0, 64, 18, 18)


def test_the_original_tensor_names_load_too(tmp_path):
    model = SamEncoder.from_pretrained(SAM, device="cpu")
    tensors = {f"image_encoder.{original_name(name)}": x for name, x in model.state_dict().items()}
    assert {"patch_embed.proj.bias", "blocks.1.norm2.weight", "neck.0.weight", "neck.3.bias"} < {
        name.removeprefix("image_encoder.") for name in tensors
    }
    cs.save(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(f'{{"vision_config": {(SAM / "config.json").read_text()}}}')
    loaded = SamEncoder.from_pretrained(tmp_path, device="cpu")
    built = SamEncoder(
        128, 2, 2, global_layers=[1], mlp_dim=256, out_channels=64, image_size=288, device="cpu"
    )
    built.load_state_dict(tensors, prefix="image_encoder.")
    for other in (loaded, built):
        np.testing.assert_equal(other.state_dict(), model.state_dict())


def test_deep_encoder_names_its_tensors_as_its_checkpoint_does():
    model, stored = DeepEncoder.from_pretrained(DEEP, device="cpu"), cs.load(DEEP / "model.safetensors")
    assert {f"model.{name}" for name in model.state_dict()} < stored.keys()
    model.load_state_dict({name: 0 * value.astype(F32) for name, value in model.state_dict().items()})
    assert not any(value.any() for value in model.state_dict().values())


@pytest.mark.parametrize(
    ("shape", "filled"), [((100, 192), (150, 288)), ((64, 3), (288, 14)), ((1, 900), (1, 288))]
)
def test_sam_fits_the_longer_side_and_pads_after_normalising(shape, filled):
    colour = np.array([255, 0, 51], np.uint8)
    pixels = SamEncoder.from_pretrained(SAM, device="cpu").preprocess(np.tile(colour, (*shape, 1)))
    want = np.zeros((288, 288, 3))
    want[: filled[0], : filled[1]] = (colour / 255 - MEAN) / STD
    np.testing.assert_allclose(pixels, want.transpose(2, 0, 1)[None], atol=1e-6)


@pytest.mark.parametrize("shape", [(70, 101), (1300, 333)])
def test_deep_encoder_stretches_a_small_view_and_centres_a_large_one(shape):
    model, image = DeepEncoder.from_pretrained(DEEP, device="cpu"), Image.fromarray(noise(*shape))
    for size, view in {
        512: image.resize((512, 512)),
        1024: ImageOps.pad(image, (1024, 1024), color=(127,) * 3),
    }.items():
        want = np.asarray(view).transpose(2, 0, 1)[None] / 127.5 - 1
        np.testing.assert_allclose(model.preprocess(image, size=size), want, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        ((700, 700), (2, 2)),
        ((1000, 1500), (2, 3)),
        ((9000, 10), (6, 1)),
        ((400, 1000), (1, 2)),
        ((800, 2000), (1, 3)),
    ],
)
def test_the_tiles_are_nearest_in_shape_and_a_tie_goes_by_area(shape, grid):
    assert tile_grid(*shape) == grid


def test_tiles_go_row_by_row_and_a_small_image_has_none():
    pixels = noise(1280, 1920)
    tiles = views(Image.fromarray(pixels), 1024, tiled=True).tiles
    np.testing.assert_allclose(tiles[1, 2].transpose(1, 2, 0), pixels[640:, 1280:] / 127.5 - 1, atol=1e-6)
    assert views(Image.fromarray(noise(640, 640)), 1024, tiled=True).tiles is None


def test_deep_encoder_ends_each_row_of_tokens_and_the_sequence(place):
    model, image = DeepEncoder.from_pretrained(DEEP, device=place.device), noise(50, 70)
    sequence = cs.asnumpy(model.embed(image, size=128))
    assert (sequence.shape, sequence.dtype) == ((4 * 5 + 1, 64), F32)
    rows = sequence[:-1].reshape(4, 5, 64)
    np.testing.assert_array_equal(
        rows[:, :4].reshape(1, 16, 64), cs.asnumpy(model(model.preprocess(image, size=128)))
    )
    assert (rows[:, 4] == cs.asnumpy(model.image_newline)).all()
    assert (sequence[-1] == cs.asnumpy(model.view_seperator)).all()


@pytest.mark.parametrize(
    ("pixels", "kind", "message"),
    [
        (np.zeros((3, 32, 32)), ValueError, r"shape \[batch, 3, height, width\], got \[3, 32, 32\]"),
        (np.zeros((1, 3, 32, 36)), ValueError, "multiple of the patch size, .*, got 36"),
        (np.zeros((1, 3, 0, 32)), ValueError, "at least 1, got 0"),
        (np.zeros((1, 3, 32, 32), np.uint8), TypeError, "pixel_values must be .*, got uint8"),
        ("photo.png", TypeError, "pixel_values must be .* array, got str"),
    ],
)
@pytest.mark.parametrize(("model", "folder"), [(SamEncoder, SAM), (DeepEncoder, DEEP)])
def test_what_is_not_a_batch_of_pixel_values_is_refused(model, folder, pixels, kind, message):
    with pytest.raises(kind, match=f"{model.__name__}: .*{message}"):
        model.from_pretrained(folder, device="cpu")(pixels)


@gpu_only
@pytest.mark.parametrize(("model", "folder", "side"), [(SamEncoder, SAM, 288), (DeepEncoder, DEEP, 80)])
def test_a_forward_replays_in_a_graph(place, model, folder, side):
    model = model.from_pretrained(folder, device="cuda")
    inputs = [cs.randn((2, 3, side, side), device="cuda", rng=seed) for seed in range(2)]
    graph = cs.capture(model, inputs[0])
    for pixels in inputs:
        np.testing.assert_array_equal(cs.asnumpy(graph(pixels)), cs.asnumpy(model(pixels)))


def test_the_published_weights_give_the_known_answer():
    out = SamEncoder.from_pretrained("facebook/sam-vit-base", dtype=F32, device="cpu")(waves(1024))[0]
    got = out[0, 0, 0], out[100, 31, 17], out[255, 63, 63], np.sqrt(np.mean(np.square(out, dtype=float)))
    np.testing.assert_allclose(got, [-0.020729, -0.013128, 0.074879, 0.159902], rtol=0, atol=5e-6)


@pytest.fixture(scope="module")
def first_layers():
    """The first three published layers and their result on the CPU. The variable may name a local copy."""
    source = os.environ.get("CUSPEAR_TEST_SAM", "facebook/sam-vit-base")

    def load(**placement):
        model = SamEncoder.from_pretrained(source, **placement)
        del model.layers[3:]
        return model

    return load, load(dtype=F32, device="cpu")(waves(1024))


@gpu_only
def test_the_first_published_layers_match_the_cpu(first_layers, place):
    load, want = first_layers
    for dtype, tolerance in FIRST_LAYERS.items():
        off_by = relative_error(load(dtype=dtype, device="cuda")(waves(1024)), want)
        print(f"{dtype} is off by {off_by:.1e}")
        assert off_by <= tolerance

"""The GLM vision tower beside transformers' outputs, and its preprocessing."""

import json
import shutil

import numpy as np
import pytest
from array_helpers import DATA, relative_error
from PIL import Image

import cuspear as cs
from cuspear.models import GlmVisionTower
from cuspear.models.glm_patches import MEAN, STD, Patching, patch_positions

GOLDEN, GLM5 = DATA / "glm_vision", DATA / "glm5_vision"
# 1.5 times transformers' own error on the golden; in float32, the usual limit for a single op.
TOLERANCES = {cs.float32: 1e-5, cs.float16: 1.5 * 1.4e-3, cs.bfloat16: 1.5 * 1.3e-2}
PLACES = [
    pytest.param("cpu", "portable", id="cpu"),
    *(pytest.param("cuda", name, marks=pytest.mark.cuda, id=name) for name in ("hopper", "portable")),
]


def golden(device="cpu", dtype=cs.float16, folder=GOLDEN):
    return GlmVisionTower.from_pretrained(folder, dtype=dtype, device=device), np.load(folder / "io.npz")


def edited(tmp_path, name, **changes):
    folder = shutil.copytree(GOLDEN, tmp_path / "tower")
    values = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
    (folder / name).write_text(json.dumps(values | changes))
    return folder


@pytest.mark.parametrize("dtype", TOLERANCES, ids=lambda dtype: dtype.__name__)
@pytest.mark.parametrize(("device", "backend"), PLACES)
def test_the_golden(device, backend, dtype):
    if backend == "hopper" and cs.device_info().arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    tower, io = golden(device, dtype)
    with cs.backend(backend):
        out = tower(io["pixel_values"], io["grid_thw"])
    assert out.dtype == dtype
    assert relative_error(out, io["out"]) <= TOLERANCES[dtype]


def test_glm5_clamps_and_frames_attend_alone(device):
    tower, io = golden(device, cs.float32, GLM5)
    assert relative_error(tower(io["pixel_values"], io["grid_thw"]), io["out"]) <= 1e-5
    assert relative_error(tower(io["pixel_values"][:48], [2, 4, 6]), io["out"][:12]) <= 1e-5


def test_patches_go_by_cells():
    rows, columns = patch_positions([[1, 2, 4]], 2).T
    assert (4 * rows + columns).tolist() == [0, 1, 4, 5, 2, 3, 6, 7]


@pytest.mark.parametrize("grids", [[[1, 2, 4], [1, 4, 2]], [[1, 2, 4], [1, 4, 4]]])
def test_images_in_one_call_do_not_mix(device, grids):
    tower, io = golden(device)
    first, second = io["pixel_values"][:8], io["pixel_values"][8 : 8 + np.prod(grids[1])]
    for clean, (patches, tokens) in enumerate([(first, np.s_[:2]), (second, np.s_[2:])]):
        images = [first * np.nan, second * np.nan]
        images[clean] = patches
        together = cs.asnumpy(tower(np.concatenate(images), grids))
        assert np.isfinite(together).sum() == together[tokens].size == len(patches) // 4 * tower.out_dim
        assert relative_error(tower(patches, grids[clean]), together[tokens]) <= TOLERANCES[cs.float16]


def test_a_forward_replays_in_a_graph(device):
    tower, io = golden(device)
    pixels = cs.asarray(io["pixel_values"], device=device)
    graph = cs.capture(tower, pixels, grid_thw=io["grid_thw"])
    for patches in (pixels, pixels[::-1]):
        assert np.array_equal(cs.asnumpy(graph(patches)), cs.asnumpy(tower(patches, io["grid_thw"])))


@pytest.mark.cuda
def test_a_grid_on_the_device_is_read_but_not_in_a_graph():
    tower, io = golden("cuda")
    pixels, grid = (cs.asarray(io[name], device="cuda") for name in ("pixel_values", "grid_thw"))
    assert relative_error(tower(pixels, grid), io["out"]) <= TOLERANCES[cs.float16]
    with pytest.raises(ValueError, match="grid_thw must stay on the host in a graph"):
        cs.capture(tower, pixels, grid)


def test_the_weights_keep_their_published_shapes_through_a_conversion(device):
    tower, io = golden("cpu", cs.bfloat16)
    stored = cs.load(GOLDEN / "model.safetensors")
    for name, view in tower.to(device, cs.float32).state_dict().items():
        assert np.array_equal(cs.asnumpy(view), cs.asnumpy(stored[f"model.visual.{name}"]))
    assert relative_error(tower(io["pixel_values"], io["grid_thw"]), io["out"]) <= 1e-5


@pytest.mark.parametrize(
    ("shape", "grid", "message"),
    [
        ((12, 1176), [[1, 3, 4]], r"multiples of 2, got \[1, 3, 4\]"),
        ((0, 1176), [[0, 2, 2]], "must be positive"),
        ((12, 1176), [[1, 2, 4]], "the 8 patches of grid_thw, got 12"),
        ((8, 588), [[1, 2, 4]], r"\[patches, 1176\], got \[8, 588\]"),
        ((8, 1176), [[2, 4]], r"grid_thw must have shape \[images, 3\]"),
        ((8, 1176), [[1, 2, 4], [1]], "rows of grid_thw must be equally long"),
        ((8, 1176), [[1.0, 2.0, 4.0]], "grid_thw must hold integers"),
    ],
)
def test_bad_inputs_are_refused(shape, grid, message):
    with pytest.raises((ValueError, TypeError), match=f"GlmVisionTower: .*{message}"):
        golden()[0](np.zeros(shape, np.float32), grid)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "glm4v"}, "model_type = 'glm4v' is not supported"),
        ({"vision_config": {"hidden_act": "gelu"}}, "vision_config.hidden_act = 'gelu'"),
        ({"vision_config": {"num_heads": 3}}, "heads must divide the width, 1024, got 3"),
    ],
)
def test_other_towers_are_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        GlmVisionTower.from_pretrained(edited(tmp_path, "config.json", **changes), device="cpu")


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((760, 980), (756, 980)),
        ((1240, 1600), (1232, 1596)),
        ((98, 126), (112, 112)),  # 3.5 and 4.5 cells: ties go to even.
        ((1, 1), (84, 84)),
        ((10, 300), (28, 840)),
        ((3000, 2600), (2352, 2016)),
    ],
)
def test_the_size_of_a_stretched_image(size, expected):
    assert Patching(14, 2, 2, 12544, 9633792, pads=False).stretched_size(*size) == expected


@pytest.mark.parametrize(
    ("size", "canvas", "content"),
    [
        ((333, 517), (336, 532), (333, 517)),
        ((1, 1), (112, 112), (112, 112)),
        ((3000, 2600), (2688, 2324), (2681, 2324)),
    ],
)
def test_the_size_of_a_padded_image(size, canvas, content):
    assert Patching(14, 2, 2, 16 * 1568, 8000 * 1568, pads=True).padded_size(*size) == (canvas, content)


def test_preprocessing_orders_pixels_by_cell_channel_frame_row_and_column():
    image = np.random.default_rng(0).integers(0, 256, (84, 112, 3), np.uint8)
    patches, grid = golden()[0].preprocess(image)
    assert grid.tolist() == [[1, 6, 8]]
    pixels = ((image / 255 - MEAN) / STD).transpose(2, 0, 1)
    for patch, (y, x) in zip(patches, 14 * patch_positions(grid, 2), strict=True):
        expected = pixels[:, None, y : y + 14, x : x + 14].repeat(2, axis=1)
        np.testing.assert_allclose(patch, expected.ravel(), atol=1e-5)


def test_preprocessing_follows_the_checkpoints_limits(tmp_path):
    folder = edited(tmp_path, "preprocessor_config.json", size={"longest_edge": 2 * 112 * 224}, image_mean=0)
    patches, grid = GlmVisionTower.from_pretrained(folder, device="cpu").preprocess(
        Image.new("L", (1000, 500))
    )
    assert grid.tolist() == [[1, 8, 16]]
    assert not patches.any()


def test_a_sliver_of_an_image_is_refused():
    with pytest.raises(ValueError, match="aspect ratio must be at most 200, got 2010 x 10"):
        golden()[0].preprocess(Image.new("RGB", (2010, 10)))


def test_embed_gives_each_image_its_own_tokens(device):
    tower, _ = golden(device)
    images = [np.random.default_rng(0).random(shape) for shape in [(84, 112, 3), (140, 56)]]
    tokens = tower.embed(images)
    assert [(x.shape, x.dtype) for x in tokens] == [((12, 64), cs.float32), ((10, 64), cs.float32)]
    assert (
        relative_error(tower(*tower.preprocess(images[1])), cs.asnumpy(tokens[1])) <= TOLERANCES[cs.float16]
    )

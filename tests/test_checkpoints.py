"""from_pretrained on folders as they come: sharded, incomplete, cut, or made for something else."""

import json
import os
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
from array_helpers import DATA
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

import cuspear as cs
from cuspear.models import DeepEncoder, GlmVisionTower, LanguageModel, SamEncoder
from cuspear.nn import parameters

QKV = "vision_encoder.layers.1.attn.qkv.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "sam", tmp_path / "a modèl")


def load(source):
    return SamEncoder.from_pretrained(source, device="cpu")


def assert_is_the_stored_model(model):
    stored = cs.load(DATA / "sam/model.safetensors")
    np.testing.assert_equal({f"vision_encoder.{name}": x for name, x in model.state_dict().items()}, stored)


def change_tensors(folder, changes):
    tensors = cs.load(folder / "model.safetensors") | changes
    cs.save({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard(folder):
    """Into two files, with an index that also lists a decoder's file, which is absent."""
    tensors = cs.load(folder / "model.safetensors")
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        cs.save({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files | {"decoder.weight": "decoder.safetensors"}}))
    (folder / "model.safetensors").unlink()
    return files


def test_only_the_needed_files_of_a_hub_model_are_fetched(folder, monkeypatch):
    fetched = []

    def download(repository, name):
        assert repository == "owner/model"
        fetched.append(name)
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        return str(folder / name)

    files = shard(folder)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_is_the_stored_model(load("owner/model"))
    assert sorted(fetched) == sorted(
        {"config.json", "model.safetensors", INDEX, *files.values()}
    )  # Once each.


def test_an_unreachable_hub_is_not_taken_for_a_missing_side_file(folder, monkeypatch):
    def download(repository, name):
        if not (folder / name).exists():
            raise LocalEntryNotFoundError("no connection")
        return str(folder / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(
        FileNotFoundError, match=r"preprocessor_config\.json is neither cached nor within reach"
    ):
        load("owner/model").preprocess(np.zeros((8, 8)))


def test_a_missing_or_wrong_shard_is_named(folder):
    files = shard(folder)
    assert_is_the_stored_model(load(folder))
    cs.save({"other": np.zeros(1)}, folder / files[QKV])
    with pytest.raises(ValueError, match=f"{files[QKV]} lacks the tensor vision_encoder"):
        load(folder)
    (folder / files[QKV]).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {files[QKV]}"):
        load(folder)
    (folder / INDEX).write_text(json.dumps({"weight_map": files | {QKV: "../elsewhere.safetensors"}}))
    with pytest.raises(ValueError, match=f"{QKV} must be in a file beside the index"):
        load(folder)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, f"lacks the tensor {QKV}$"),
        (np.zeros((128, 384)), rf"{QKV} must have shape \[384, 128\] to fit config.json, got \[128, 384\]"),
        (np.zeros((384, 128), np.int8), f"{QKV} must be .*, got I8"),
    ],
)
def test_a_faulty_tensor_is_named(folder, value, message):
    change_tensors(folder, {QKV: value})
    with pytest.raises(ValueError, match=f"^SamEncoder.from_pretrained: .*{message}"):
        load(folder)


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_cut_file_is_named(folder, name, kept):
    os.truncate(folder / name, int(kept * ((folder / name).stat().st_size - 1)))
    with pytest.raises(ValueError, match=f"{name} is cut short"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "relu"}, "hidden_act = 'relu' is not supported; it must be 'gelu'"),
        ({"use_rel_pos": False}, "use_rel_pos = False is not supported"),
        ({"model_type": "bert"}, "model_type = 'bert' is not supported"),
        ({"hidden_size": "128"}, "hidden_size must be an integer, got '128'"),
        ({"global_attn_indexes": 1}, "global_attn_indexes must be a list"),
        ({"layer_norm_eps": -1}, "layer_norm_eps must be a positive number"),
        ({"vision_config": {"patch_size": 0}}, "vision_config.patch_size must be at least 1"),
        ({"vision_config": []}, "vision_config must be a JSON object"),
        ({"num_attention_heads": 3}, "width of 128 must split into heads"),
        ({"num_hidden_layers": 3}, "lacks the tensor vision_encoder.layers.2.* and 13 more"),
    ],
)
def test_an_unsupported_config_is_named(folder, changes, message):
    change_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_deep_encoder_names_a_nested_key(folder):
    change_config(folder, vision_config={"sam_config": {"downsample_channels": [512, 896]}})
    with pytest.raises(ValueError, match=r"vision_config\.sam_config\.downsample_channels must be"):
        DeepEncoder.from_pretrained(folder, device="cpu")


def test_what_is_not_a_folder_of_safetensors_is_refused(folder):
    with pytest.raises(ValueError, match="must be the folder that holds config"):
        load(folder / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        load(str(folder / "missing"))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"pickles .* are never read"):
        load(folder)


def test_a_config_saved_on_windows_loads(folder):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_is_the_stored_model(load(folder))


def test_the_preprocessor_file_is_read_only_when_it_is_needed(folder):
    path = folder / "preprocessor_config.json"
    path.write_text("{")
    model = load(folder)
    with pytest.raises(ValueError, match=r"preprocessor_config\.json is cut short"):
        model.preprocess(np.ones((8, 8)))
    path.write_text(json.dumps({"image_mean": [0, 0.5, 1], "image_std": 0.25}))
    np.testing.assert_allclose(model.preprocess(np.ones((8, 8)))[0, :, 0, 0], [4, 2, 0])


@pytest.mark.parametrize(
    "settings",
    [
        {"image_std": [1, 0, 1]},
        {"image_mean": np.nan},
        {"image_mean": True},
        {"rescale_factor": 1},
        {"do_rescale": False},
    ],
    ids=str,
)
@pytest.mark.parametrize(("model", "name"), [(SamEncoder, "sam"), (GlmVisionTower, "glm_vision")])
def test_preprocessor_settings_that_would_give_wrong_pixels_are_named(tmp_path, model, name, settings):
    folder = shutil.copytree(DATA / name, tmp_path / name)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=f"preprocessor_config.json: {next(iter(settings))}"):
        model.from_pretrained(folder, device="cpu").preprocess(np.ones((8, 8)))


def test_loading_draws_nothing_and_later_layers_are_random_again():
    class Watched(SamEncoder):
        def _load(self, checkpoint):
            assert not self.layers[0].attn.qkv.weight.any()

    Watched.from_pretrained(DATA / "sam", device="cpu")
    assert parameters.uniform((9,), 1, np.random.default_rng(0)).all()


def test_quick_random_weights_have_the_usual_range_and_distinct_rows():
    model = SamEncoder.with_random_weights(256, 1, 4, image_size=32, dtype=cs.float32, device="cpu", rng=0)
    weight = model.layers[0].attn.qkv.weight
    assert 0.99 / 16 < np.abs(weight).max() <= 1 / 16
    assert len(np.unique(weight, axis=0)) == len(weight)


def test_without_the_extra_a_folder_loads_and_the_rest_says_what_to_install(monkeypatch):
    for module in ("huggingface_hub", "PIL.Image"):
        monkeypatch.setitem(sys.modules, module, None)
    model = load(DATA / "sam")
    for call in (lambda: load("owner/model"), lambda: model.embed(np.zeros((8, 8)))):
        with pytest.raises(ImportError, match=r'pip install "\.\[models\]"'):
            call()


def test_the_first_argument_has_its_documented_name():
    assert SamEncoder.from_pretrained(folder_or_hub_id=DATA / "sam", device="cpu").device == "cpu"
    with pytest.raises(TypeError, match="folder_or_hub_id must be"):
        SamEncoder.from_pretrained(None, device="cpu")


@pytest.mark.parametrize(("model", "known"), [(SamEncoder, "device"), (LanguageModel, "device, mixers")])
def test_an_unknown_option_is_refused_before_any_file_is_looked_for(tmp_path, model, known):
    message = f"^{model.__name__}.from_pretrained: there is no option torch_dtype; it takes dtype, {known}$"
    with pytest.raises(TypeError, match=message):
        model.from_pretrained(tmp_path, torch_dtype="auto", device="cpu")

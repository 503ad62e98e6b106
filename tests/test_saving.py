"""Saving a language model and its optimiser, and loading them back, whatever happened in between."""

import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from language_helpers import HYBRID, Smoother, batch, small_model, snapshot, train

import cuspear as cs
from cuspear.models import LanguageModel, saving
from cuspear.models.checkpoint import Checkpoint

FORMAT_1 = Path(__file__).parent / "data/language_model_1"
FORMAT_1_LOSS = 1.4160812588764875  # In float64, when it was saved.


def load(folder, **options):
    return LanguageModel.from_pretrained(folder, **{"device": "cpu", **options})


def contents(folder):
    """The weights, and the optimiser's state or None."""
    model = load(folder)
    if not Checkpoint(folder).config.get("has_optimizer"):
        return snapshot(model), None
    optimizer = cs.optim.AdamW(model, 0.01)
    model.load_optimizer(optimizer)
    return snapshot(model), snapshot(optimizer)


def trained(layers, with_optimizer=True):
    """A function that saves a model after one step, and the `contents` that it must leave."""
    model = small_model(layers, mlp_dim=8)
    optimizer = cs.optim.AdamW(model, 0.01)
    train(model, optimizer, [0])
    kept = optimizer if with_optimizer else None
    return lambda folder: model.save_pretrained(folder, optimizer=kept), (
        snapshot(model),
        kept and snapshot(kept),
    )


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_training_resumes_to_the_same_losses(device, tmp_path):
    layers = [*HYBRID[:3], ("attention", {"window": np.int64(5)}), (Smoother, {"width": 3})]
    model = small_model(layers, device=device, tie_embeddings=True, eps=1e-6)
    optimizer = cs.optim.AdamW(model, 3e-3, max_grad_norm=1.0)
    train(model, optimizer, [0, 1])
    model.save_pretrained(tmp_path / "new/folder", optimizer=optimizer)

    resumed = load(tmp_path / "new/folder", device=device, mixers=[Smoother])
    successor = cs.optim.AdamW(resumed, 3e-3, max_grad_norm=1.0)
    resumed.load_optimizer(successor)
    assert repr(resumed) == repr(model)
    assert train(resumed, successor, [2, 3, 4]) == train(model, optimizer, [2, 3, 4])


def test_format_1_opens_whole():
    model = load(FORMAT_1, mixers=[Smoother])
    optimizer = cs.optim.AdamW(model, 0.01)
    model.load_optimizer(optimizer)
    for owner, file in (model, "model.safetensors"), (optimizer, "optimizer.safetensors"):
        assert snapshot(owner) == {
            name: cs.asnumpy(x).tobytes() for name, x in cs.load(FORMAT_1 / file).items()
        }
    assert int(optimizer.state_dict()["step"]) == 20
    ids = np.arange(25)[None] % 7
    loss = load(FORMAT_1, mixers=[Smoother], dtype=np.float64).loss(ids[:, :-1], ids[:, 1:])
    assert loss == pytest.approx(FORMAT_1_LOSS, rel=1e-9)


@pytest.mark.parametrize("old_optimizer, new_optimizer", [(True, True), (True, False), (False, True)])
def test_a_kill_at_any_point_leaves_one_whole_checkpoint(tmp_path, monkeypatch, old_optimizer, new_optimizer):
    """A killed process cleans nothing up, so the folder is copied as it stands before each change to it."""
    (save_old, old), (save_new, new) = trained(["phalanx"], old_optimizer), trained(["kda"], new_optimizer)
    folder, moments = tmp_path / "live", []
    save_old(folder)
    (folder / "notes.txt").write_text("mine")

    def after_a_copy(change):
        def changing(*args, **options):
            moments.append({p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")})
            return change(*args, **options)

        return changing

    with monkeypatch.context() as patch:
        for name in "mkdir", "rename", "replace", "unlink", "rmdir", "fsync":
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        save_new(folder)

    outcomes, (save_next, following) = [], trained(["attention"], False)
    for index, (files, _) in enumerate(itertools.groupby(moments)):
        left = tmp_path / str(index)
        left.mkdir()
        for path, data in sorted(files.items()):
            (left / path).mkdir() if data is False else (left / path).write_bytes(data)
        outcomes.append([old, new].index(contents(left)))
        if (left / "config.json").exists():  # As a program sees it that takes only the top files.
            top = shutil.copytree(
                left, tmp_path / f"top{index}", ignore=shutil.ignore_patterns("*.committed")
            )
            assert contents(top) in (old, new)
        save_next(left)
        assert contents(left) == following
        assert sorted(os.listdir(left)) == ["config.json", "model.safetensors", "notes.txt"]
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(0), outcomes.count(1)) >= 4
    assert contents(folder) == new


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    (save_old, old), (save_new, _) = trained(["phalanx"]), trained(["kda"])
    save_old(tmp_path)

    def save_weights_only(tensors, path):
        if path.name == saving.OPTIMIZER:
            raise OSError("No space left on device")
        cs.save(tensors, path)

    monkeypatch.setattr(saving, "save", save_weights_only)
    with pytest.raises(OSError, match="No space"):
        save_new(tmp_path)
    assert contents(tmp_path) == old
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors", "optimizer.safetensors"]


def test_a_save_during_a_load_is_noticed(tmp_path, monkeypatch):
    save, _ = trained(["phalanx"])
    save(tmp_path)
    model = load(tmp_path)
    save(tmp_path)
    with pytest.raises(ValueError, match="saved again"):
        model.load_optimizer(cs.optim.AdamW(model, 0.01))

    read = Checkpoint.tensor
    monkeypatch.setattr(Checkpoint, "tensor", lambda *args: save(tmp_path) or read(*args))
    with pytest.raises(ValueError, match="saved again"):
        load(tmp_path)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"format_version": 2, "layers": "anew"}, "format_version = 2 is newer"),
        ({"format_version": None}, "format_version is missing"),
        ({"layers": [{"mixer": "mamba"}]}, r"layers\[0\].mixer = 'mamba' is not supported"),
        ({"layers": [{"class": "collections.Counter"}]}, r"'collections.Counter'.*mixers=\[...\]"),
        ({"layers": [{"class": "Smoother", "options": {"width": 3}}]}, r"'Smoother'.*mixers=\[...\]"),
        ({"layers": [{"mixer": "phalanx", "options": {"future": 1}}]}, "future"),
        ({"layers": ["phalanx"]}, r"layers\[0\] must be a JSON object"),
        ({"layers": [{"mixer": "phalanx"}] * 2}, "lacks the tensor model.layers.1"),
        ({"mlp_dim": 16}, "gate_proj.weight must have shape"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(tmp_path, changes, message):
    small_model(["phalanx"]).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises((TypeError, ValueError), match=message):
        load(tmp_path)


def test_a_config_that_would_drop_saved_tensors_is_refused(tmp_path):
    small_model(["phalanx"]).save_pretrained(tmp_path)
    edit_config(tmp_path, tie_embeddings=True)
    with pytest.raises(ValueError, match=r"unexpected tensors lm_head\.weight"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "optimizer.safetensors"])
def test_a_cut_file_is_named(tmp_path, name):
    trained(["phalanx"])[0](tmp_path)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
    with pytest.raises(ValueError, match=f"{name} is cut short"):
        contents(tmp_path)


def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    class Tagged(Smoother):
        def __init__(self, dim, *, tag, **options):
            super().__init__(dim, width=2, **options)

    for tag in print, float("nan"), {1: "would come back as '1'"}:
        with pytest.raises(TypeError, match="the option tag of Tagged"):
            small_model([(Tagged, {"tag": tag})]).save_pretrained(tmp_path)
    namesake = type("Smoother", (Smoother,), {})
    with pytest.raises(ValueError, match="two different mixer classes are called Smoother"):
        small_model([(Smoother, {"width": 2}), (namesake, {"width": 2})]).save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="optimizer must be"):
        small_model(["phalanx"]).save_pretrained(tmp_path, optimizer={})
    assert os.listdir(tmp_path) == []


def test_an_optimiser_that_was_not_saved_is_refused(tmp_path):
    model = small_model(["phalanx"])
    optimizer = cs.optim.AdamW(model, 0.01)
    with pytest.raises(ValueError, match="does not come from from_pretrained"):
        model.load_optimizer(optimizer)
    model.save_pretrained(tmp_path)
    assert load(tmp_path).loss(*batch()) == model.loss(*batch())
    loaded = load(tmp_path)
    with pytest.raises(ValueError, match="saved without optimizer"):
        loaded.load_optimizer(cs.optim.AdamW(loaded, 0.01))


def test_another_models_optimiser_is_neither_saved_nor_loaded(tmp_path):
    save, saved = trained(["phalanx"])
    save(tmp_path)
    model, stranger = load(tmp_path), cs.optim.AdamW(load(tmp_path), 0.01)
    before = snapshot(stranger)
    with pytest.raises(ValueError, match="save_pretrained: optimizer must have been made for this model"):
        model.save_pretrained(tmp_path, optimizer=stranger)
    with pytest.raises(ValueError, match="load_optimizer: optimizer must have been made for this model"):
        model.load_optimizer(stranger)
    assert (contents(tmp_path), snapshot(stranger)) == (saved, before)


def test_the_optimiser_of_a_part_or_from_before_a_conversion_is_saved(tmp_path):
    model = small_model(["phalanx"])
    optimizer = cs.optim.AdamW(model.lm_head, 0.01)
    optimizer.step({"weight": model.lm_head.weight})
    model.to(dtype=np.float32).save_pretrained(tmp_path, optimizer=optimizer)
    loaded = load(tmp_path)
    successor = cs.optim.AdamW(loaded.lm_head, 0.01)
    loaded.load_optimizer(successor)
    assert snapshot(successor) == snapshot(optimizer)

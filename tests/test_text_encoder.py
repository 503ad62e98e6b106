"""The text encoder beside transformers' outputs, on random weights and on all-MiniLM-L6-v2."""

import json
import os
import shutil

import numpy as np
import pytest
from array_helpers import DATA
from toolchain import ROOT, run_python

import cuspear as cs
from cuspear.models import TextEncoder, text_encoder
from cuspear.models.checkpoint import Checkpoint

# A machine with no network names a folder that holds the checkpoint.
MINILM = os.environ.get("CUSPEAR_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")


def golden(family="bert", device="cpu", folder=None):
    model = TextEncoder.from_pretrained(folder or DATA / "text" / family, dtype=cs.float32, device=device)
    io = np.load(DATA / "text" / family / "io.npz")
    return model, io["input_ids"], io["attention_mask"], io["out"]


def with_files(tmp_path, files):
    folder = shutil.copytree(DATA / "text/bert", tmp_path / "bert")
    for name, values in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(values))
    return folder


def modules(*kinds):
    return [
        {"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", *kinds)
    ]


def assert_close(got, want):
    np.testing.assert_allclose(cs.asnumpy(got), want, rtol=0, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "mpnet"])
def test_padding_on_either_side_and_holes_give_what_transformers_does(device, family):
    model, ids, mask, expected = golden(family, device)
    assert_close(model(ids, mask), expected)
    assert_close(model(cs.asarray(ids, device=device), cs.asarray(mask, device=device)), expected)
    assert_close(model(ids[:1, :9].tolist()), expected[:1, :9])


def test_a_graph_takes_new_ids_and_a_new_mask(device):
    model, ids, mask, expected = golden("mpnet", device)
    graph = cs.capture(model, cs.asarray(ids, device=device), np.ones_like(mask))
    assert_close(graph(ids, mask), expected)
    assert_close(graph(ids[::-1], mask[::-1]), expected[::-1])
    packed = cs.capture(model, cs.asarray(ids, device=device), attention_mask=mask)
    assert_close(packed(ids), expected)


def test_padding_takes_no_rows():
    model, ids, mask, _ = golden()
    assert model._encode(ids, mask)[0].shape == (mask.sum(), model.dim)


def test_a_row_or_a_batch_of_padding_gives_zeros(device):
    model, ids, mask, expected = golden(device=device)
    mask[1], expected[1] = 0, 0
    assert_close(model(ids, mask), expected)
    assert not cs.asnumpy(model.embed_ids(ids, mask))[1].any()
    assert not cs.asnumpy(model(ids, 0 * mask)).any()
    assert not cs.asnumpy(model.embed_ids(ids, 0 * mask)).any()


@pytest.mark.cuda
@pytest.mark.parametrize("unknown", [-1, 40, 2**32 + 3])
def test_an_unknown_id_on_the_device_gives_its_sequence_nan(unknown):
    model, ids, mask, expected = golden(device="cuda")
    ids[0, 2] = unknown
    out = cs.asnumpy(model(cs.asarray(ids, device="cuda"), mask))
    assert np.isnan(out[0, :9]).all()
    assert_close(out[1:], expected[1:])


@pytest.mark.parametrize(
    ("settings", "pooled"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_max_tokens": True, "include_prompt": True}, lambda x: x.max(axis=0)),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(axis=0) / len(x) ** 0.5),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
    ],
)
@pytest.mark.parametrize("normalizes", [False, True])
def test_the_checkpoints_own_pooling(tmp_path, settings, pooled, normalizes):
    listed = modules("Pooling", *["Normalize"] * normalizes)
    model, ids, mask, states = golden(
        folder=with_files(tmp_path, {"modules.json": listed, "Pooling/config.json": settings})
    )
    expected = np.array([pooled(row[kept == 1]) for row, kept in zip(states, mask, strict=True)])
    norms = np.linalg.norm(expected, axis=1, keepdims=True) if normalizes else 1
    assert_close(model.embed_ids(ids, mask), expected / norms)


def test_a_plain_checkpoint_takes_the_mean(device):
    model, ids, mask, states = golden(device=device)
    assert_close(model.embed_ids(ids, mask), states.sum(axis=1) / mask.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": modules("Pooling", "Dense")}, r"'Dense'\] is not supported"),
        (
            {"modules.json": modules("Pooling"), "Pooling/config.json": {"pooling_mode": ["cls", "max"]}},
            r"pooling by \['cls', 'max'\] is not supported",
        ),
        ({"modules.json": modules("Pooling")}, "has no Pooling/config.json"),
        ({"config.json": {"model_type": "deberta-v2"}}, "model_type = 'deberta-v2' is not supported"),
        ({"config.json": {"position_embedding_type": "relative_key"}}, "'relative_key' is not supported"),
        ({"config.json": {"is_decoder": True}}, "is_decoder = True is not supported"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, files, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        golden(folder=with_files(tmp_path, files))[0].embed_ids([[3]])


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([[1, 40]], None, "input_ids must be from 0 to 39, got 1 to 40"),
        ([[3] * 151], None, "at most 150 columns, got 151"),
        ([1, 2], None, r"input_ids must have shape \[B, T\]"),
        ([[1, 2], [3]], None, "rows of input_ids must be equally long"),
        ([[1.5]], None, "input_ids must hold integers"),
        ([[1, 2]], [[1]], r"attention_mask must have shape \[1, 2\]"),
        ([[1, 2]], [[0.0, -1e4]], "1 for a token and 0 for padding, got -10000"),
    ],
)
def test_bad_inputs_are_refused(ids, mask, message):
    with pytest.raises((ValueError, TypeError), match=f"TextEncoder: .*{message}"):
        golden("roberta")[0](ids, mask)


@pytest.mark.parametrize(("texts", "message"), [(b"a", "got bytes"), (["a", None], "NoneType at index 1")])
def test_only_strings_are_embedded(texts, message):
    with pytest.raises(TypeError, match=message):
        golden()[0].embed(texts)


def test_load_state_dict_takes_a_familys_own_names():
    model, ids, mask, expected = golden("distilbert")
    for view in model.state_dict().values():
        view[...] = 0
    model.load_state_dict(cs.load(DATA / "text/distilbert/model.safetensors"))
    assert_close(model(ids, mask), expected)


@pytest.mark.parametrize("dtype", [cs.float16, cs.bfloat16], ids=lambda dtype: dtype.__name__)
def test_minilm_agrees_with_its_published_implementation(device, dtype, monkeypatch):
    monkeypatch.setattr(text_encoder, "TOKENS_PER_PASS", 1024)  # So that there are two passes.
    reference = np.load(DATA / "minilm.npz")
    model = TextEncoder.from_pretrained(MINILM, dtype=dtype, device=device)
    texts = reference["texts"].tolist()
    assert model.preprocess(texts)[1].sum(axis=1).tolist() == reference["lengths"].tolist()
    vectors = cs.asnumpy(model.embed(texts))
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    cosines = (vectors * reference["embeddings"]).sum(axis=1)
    print(f"the least cosine is {cosines.min():.6f}")
    assert cosines.min() >= 0.999
    assert model.embed([]).shape == (0, 384)


def test_a_tokenizer_ignores_its_files_padding_and_length():
    files, texts = Checkpoint(MINILM), ["a", "a " * 300]  # The file pads and cuts to 128.
    for max_length, lengths in (None, [3, 302]), (9, [3, 9]):
        assert [len(x.ids) for x in files.tokenizer(max_length).encode_batch(texts)] == lengths


def test_the_example_searches_minilm_by_meaning(device):
    script = ROOT / "examples/search_sentences.py"
    code = f"import runpy; runpy.run_path({str(script)!r})['search'](['--model', {MINILM!r}])"
    assert "Knead the dough" in run_python(code, CUSPEAR_DEVICE=device).splitlines()[0]

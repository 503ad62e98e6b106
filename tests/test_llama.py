"""Llama-family checkpoints. SmolLM2 (Hugging Face, Apache 2.0) is downloaded by name.

A machine with no network can still check the first layers: call `cut_smollm(folder)` elsewhere, carry the
folder over (15 MB), and name it in CUSPEAR_TEST_SMOLLM_CUT.
"""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors import safe_open
from toolchain import ROOT

import cuspear as cs
from cuspear.models import LanguageModel
from cuspear.models.checkpoint import WEIGHTS, Checkpoint
from cuspear.testing.oracle import rms_error

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# "The history of the printing press begins", and what follows it in transformers 5.27.1 with PyTorch 2.13 on
# a CPU:
# AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=float32).generate(max_new_tokens=32, do_sample=False)
PROMPT = [504, 1463, 282, 260, 7510, 1757, 5634]
CONTINUATION = [
    *(351, 260, 10531, 282, 260, 7510, 1757, 411, 28322, 45382, 281, 260, 216, 33, 37, 373),
    *(2070, 30, 669, 10531, 25774, 260, 970, 701, 9495, 284, 25670, 1096, 28, 1625, 2905, 284),
]
TINY = {
    "model_type": "llama",
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def cut_smollm(folder):
    """Write its first two layers, with the embedding rows of the text above as tokens 0, 1, 2 and so on."""
    files, rows = Checkpoint(SMOLLM), PROMPT + CONTINUATION
    parts = ("model.layers.0.", "model.layers.1.", "model.norm.", "model.embed_tokens.")
    with safe_open(files.file(WEIGHTS), "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in files.shards if name.startswith(parts)}
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][rows]
    return write(folder, {**files.config.values, "num_hidden_layers": 2, "vocab_size": len(rows)}, tensors)


def write(folder, config, tensors):
    (Path(folder) / "config.json").write_text(json.dumps(config))
    cs.save(tensors, Path(folder) / WEIGHTS)
    return folder


@pytest.fixture(scope="module")
def first_layers(tmp_path_factory):
    return os.environ.get("CUSPEAR_TEST_SMOLLM_CUT") or cut_smollm(tmp_path_factory.mktemp("smollm"))


def test_smollm_continues_as_in_transformers():
    model = LanguageModel.from_pretrained(SMOLLM, dtype=np.float32, device="cpu")
    assert model.generate([PROMPT], 32) == [CONTINUATION]


def test_the_example_completes_prompts(monkeypatch):
    monkeypatch.setenv("CUSPEAR_DEVICE", "cpu")
    command = runpy.run_path(str(ROOT / "examples/generate.py"))["main"]
    result = CliRunner().invoke(
        command, ["--tokens=3", "The history of the printing press begins", "1, 2, 3"]
    )
    assert result.stdout == "The history of the printing press begins with the invention\n\n1, 2, 3, 4\n"


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-4), (cs.bfloat16, 0.02)])
def test_first_layers_agree_with_the_cpu_on_real_activations(first_layers, device, dtype, tolerance):
    exact = LanguageModel.from_pretrained(first_layers, dtype=np.float64, device="cpu")
    model = LanguageModel.from_pretrained(first_layers, dtype=dtype, device=device)
    ids = np.arange(model.vocab_size)[None]
    state = model.init_state(1, ids.size)
    pieces = np.split(ids, range(len(PROMPT), ids.size), axis=1)
    decoded = np.concatenate([cs.asnumpy(model.model(piece, state=state)) for piece in pieces], axis=1)
    hidden = exact.model(ids)
    for got, want in (model.model(ids), hidden), (decoded, hidden), (model(ids), exact(ids)):
        # Token by token: the first one's activations dwarf the others'.
        assert max(map(rms_error, cs.asnumpy(got)[0], want[0])) <= tolerance


@pytest.mark.parametrize(
    "changes, attention, options",
    [
        ({"rope_scaling": None, "pretraining_tp": 1}, {}, {}),
        ({"tie_word_embeddings": True, "rms_norm_eps": 0.1}, {}, {"tie_embeddings": True, "eps": 0.1}),
        ({"rope_theta": 50, "head_dim": 6}, {"rope_theta": 50, "head_dim": 6}, {}),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50}}, {"rope_theta": 50}, {}),
        ({"model_type": "mistral", "sliding_window": 3}, {"window": 3}, {}),
        ({"model_type": "mistral", "sliding_window": None}, {}, {}),
        ({"model_type": "mistral"}, {"window": 4096}, {}),
        ({"max_position_embeddings": 9}, {}, {"context_length": 9}),
    ],
)
def test_a_config_builds_its_model_which_can_be_saved_again(tmp_path, changes, attention, options):
    layers = [("attention", {"kv_heads": 2, **attention})] * 2
    wanted = LanguageModel(20, 16, layers, heads=4, mlp_dim=24, device="cpu", **{"eps": 1e-6, **options})
    model = LanguageModel.from_pretrained(write(tmp_path, TINY | changes, wanted.state_dict()), device="cpu")
    model.save_pretrained(tmp_path / "again")
    for loaded in model, LanguageModel.from_pretrained(tmp_path / "again", device="cpu"):
        assert repr(loaded) == repr(wanted)
        assert loaded([range(8)]).tobytes() == wanted([range(8)]).tobytes()


@pytest.mark.parametrize(
    "changes, name",
    [
        ({"model_type": "qwen2"}, "model_type = 'qwen2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "rope_scaling.rope_type = 'llama3'"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling.type = 'linear'"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.rope_type = 'yarn'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, changes, name):
    (tmp_path / "config.json").write_text(json.dumps(TINY | changes))
    with pytest.raises(ValueError, match=f"config.json: {name}.* is not supported"):
        LanguageModel.from_pretrained(tmp_path, device="cpu")

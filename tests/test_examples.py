"""The scripts in examples/ that need no checkpoint run, and what they print is right."""

import re
import runpy

import pytest
from click.testing import CliRunner
from toolchain import ROOT, run_python

import cuspear as cs
from cuspear.dtypes import BF16
from cuspear.testing.case import ROUNDED_ONCE

TEXT = "the quick brown fox jumps over the lazy dog. " * 40


def test_the_quick_start_says_where_it_runs_and_streams_the_same_result(device):
    script = ROOT / "examples/quickstart.py"
    output = run_python(f"import runpy; runpy.run_path({str(script)!r})", CUSPEAR_DEVICE=device)
    place, batch = ("CPU", 4) if device == "cpu" else ("GPU", 1024)
    assert output.startswith(f"Running on the {place}")
    assert f"y is bfloat16 ({batch}, 128, 512)" in output
    assert f"dx is bfloat16 ({batch}, 128, 512)" in output
    assert "proj_out.weight is float32 (512, 512)" in output
    # Each of the two results is rounded.
    assert float(re.search(r"from one call by (\S+)", output)[1]) <= 2 * ROUNDED_ONCE[BF16]


def train_hybrid(*arguments):
    command = runpy.run_path(str(ROOT / "examples/train_hybrid.py"))["main"]
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def test_train_hybrid_learns_plots_saves_and_samples(device, monkeypatch, tmp_path):
    monkeypatch.setenv("CUSPEAR_DEVICE", device)
    (tmp_path / "fox.txt").write_text(TEXT)
    sizes = ["--steps=50", "--dim=64", "--repeat=1", "--batch=4", "--length=32"]
    mixes = ["--mix=phalanx", "--mix=kda,attention"]
    output = train_hybrid(tmp_path / "fox.txt", "--out", tmp_path / "out", *sizes, *mixes).stdout
    losses = [float(loss) for loss in re.findall(r"(\S+) bits per held-out byte", output)]
    assert len(losses) == 2
    assert max(losses) < 1
    assert "quick brown fox" in output.rpartition("like this:")[2][34:]
    assert (tmp_path / "out/mixes.png").read_bytes().startswith(b"\x89PNG")
    assert cs.models.LanguageModel.from_pretrained(tmp_path / "out/best").vocab_size == 256


@pytest.mark.parametrize(
    "text, mix, message", [("", "kda", "needs 650 bytes of text, got 0"), (TEXT, "kda,mamba", "got 'mamba'")]
)
def test_train_hybrid_refuses_before_it_trains(monkeypatch, tmp_path, text, mix, message):
    monkeypatch.setenv("CUSPEAR_DEVICE", "cpu")
    (tmp_path / "text").write_text(text)
    result = train_hybrid(tmp_path / "text", "--mix", mix, "--out", tmp_path / "out")
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


def test_the_custom_mixer_passes_its_check_learns_and_loads(device, monkeypatch, capsys):
    monkeypatch.setenv("CUSPEAR_DEVICE", device)
    runpy.run_path(str(ROOT / "examples/custom_mixer.py"), run_name="__main__")
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r": loss (\S+)", output)]
    assert "passes the checks" in output
    assert losses[-1] < losses[0] / 2
    assert re.search(r"is (\S+) before saving and \1 after", output)


def test_searching_an_empty_file_says_so():
    command = runpy.run_path(str(ROOT / "examples/search_sentences.py"))["search"]
    result = CliRunner().invoke(command, ["--file", "-"], input="\n \n")
    assert (result.exit_code, "no line to search" in result.stderr) == (2, True)

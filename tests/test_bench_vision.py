"""`cuspear bench vision`."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from toolchain import ROOT

from cuspear.cli import main
from cuspear.models import GlmVisionTower
from cuspear.nn.parameters import drawing, nothing_drawn
from cuspear.testing import encoder_runs

DATA = ROOT / "tests/data"


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", "vision", *map(str, arguments)])


def test_the_patches_follow_their_recurrence():
    state, expected = 7, []
    for _ in range(1000):
        state = (1664525 * state + 1013904223) % 2**32
        expected.append((state // 256 / 2**24 - 0.5) * 0.2)
    np.testing.assert_allclose(encoder_runs.congruential((10, 100)).ravel(), expected, atol=1e-8)


def test_the_towers_work_is_counted():
    with drawing(nothing_drawn):
        tower = GlmVisionTower(depth=1, dtype=np.float32, device="cpu")
    tower.depth = 24
    teraflops = [encoder_runs.tower_flops(tower, h * w) / 1e12 for h, w in encoder_runs.TOWER_GRIDS]
    assert teraflops == pytest.approx([4.51, 18.15], abs=0.005)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--checkpoint", DATA / "nowhere"], "there is no folder"),
        (["--checkpoint", DATA / "text/bert"], "model_type = 'bert' is not supported"),
        (["--checkpoint", DATA / "glm_vision", "-k", "sam"], "none of GLM tower 54x70, GLM tower 88x114 has"),
    ],
)
def test_bad_arguments_are_refused_in_a_line(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 1
    assert message in result.output


@pytest.mark.cuda
def test_a_checkpoint_is_timed_split_and_swept(tmp_path):
    path = tmp_path / "results.json"
    result = bench("--checkpoint", DATA / "glm_vision", "-k", "54x70", "--sweep", "attention", "--json", path)
    assert result.exit_code == 0, result.output
    (record,) = json.loads(path.read_text())["encoders"]
    assert len(record["variants"]) >= 5
    assert all(variant["passed"] and variant["ms"] > 0 for variant in record["variants"])
    assert {kernel["name"]: kernel["launches"] for kernel in record["kernels"]}["tower::norm_and_turn"] == 2


@pytest.mark.cuda
def test_an_output_that_is_off_fails(monkeypatch):
    monkeypatch.setattr(encoder_runs, "ROUNDINGS", 0.01)
    result = bench("--checkpoint", DATA / "glm_vision", "-k", "54x70")
    assert result.exit_code == 1
    assert "FAILED" in result.output

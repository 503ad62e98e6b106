"""`cuspear bench attention` and `cuspear bench sam`, and the memory figures behind them."""

import json
import sys

import pytest
from click.testing import CliRunner

from cuspear.cli import bench_attention, main
from cuspear.runtime.devices import DeviceInfo
from cuspear.runtime.target import HOPPER, PORTABLE, Target
from cuspear.testing.attention_ladder import RUNGS
from cuspear.testing.families import sam
from cuspear.testing.families.attention import Size
from cuspear.testing.footprint import footprint


def bench(*args, status=0, device="cpu"):
    environment = {"COLUMNS": "200", "CUSPEAR_DEVICE": device}
    result = CliRunner().invoke(main, ["bench", *map(str, args)], catch_exceptions=False, env=environment)
    assert result.exit_code == status, result.output
    return result.output


def test_only_the_naive_rung_needs_memory_that_is_quadratic_in_length():
    scratch = bench_attention.show_growth(Target())["scratch_bytes_by_length"]
    assert scratch.pop("naive")[131072] == 16 * 131072**2 * 4
    assert list(scratch) == ["tiled", "tensor-core flash", "Hopper flash"]
    for by_length in scratch.values():
        assert by_length[131072] <= 2 * by_length[65536] <= 16 * 131072 * 128 * 2


def test_peak_memory_is_the_inputs_the_output_and_the_scratch():
    assert RUNGS[0].footprint(Size(1, 1, 1, 8, 8, 4), False, Target()) == (4 * 64 + 256, 256)


@pytest.mark.parametrize("backend", [HOPPER, PORTABLE])
def test_only_the_dense_method_stores_sams_scores(backend):
    cases = (sam.benchmark(method, (64, 64), 1, 12).case for method in ("dense", "flash"))
    dense, flash = (footprint(case, Target(backend=backend)).scratch for case in cases)
    assert dense >= 12 * 4096**2 * 4 >= 10 * flash


def test_hidden_pairs_are_not_counted_as_work():
    size = Size(1, 1, 1, 4, 4, 1)
    assert [size.flops(), size.flops(True), size.flops(True, (1, None))] == [4 * 16, 4 * 10, 4 * 7]


@pytest.mark.parametrize("family", ["attention", "sam"])
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "bench needs a GPU"),
        (["--size", "1x2x3"], "--size must be"),
        (["--size", "1x0x3x64"], "each at least 1"),
        (["--size", "1x2x3x257"], "at most 256"),
        (["--size", "1x2x3x64", "-k", "flash"], "which --size leaves out"),
        (["-k", "no such name"], "nothing to run"),
    ],
)
def test_bad_requests_are_refused(family, args, message):
    assert message in bench(family, *args, status=1)


@pytest.mark.parametrize("family", ["attention", "sam"])
def test_scores_that_the_gpu_cannot_hold_are_refused(monkeypatch, family):
    card = DeviceInfo("cuda:0", "a GPU", (9, 0), 132, 232_448, 50 << 20, 1 << 30)
    monkeypatch.setattr(bench_attention, "required_gpu", lambda: card.device)
    for module in (sys.modules["cuspear.cli.bench"], bench_attention.options):
        monkeypatch.setattr(module, "device_info", lambda device: card)
    assert "and the GPU has 1 GiB" in bench(family, "--size", "8x100x1000x64", status=1)


@pytest.mark.cuda
def test_the_ladder_is_timed_and_checked(tmp_path):
    path = tmp_path / "out.json"
    bench("attention", "--size", "1x2x256x64", "--backend", "portable", "--json", path, device="cuda")
    ladder = json.loads(path.read_text())["ladder"]
    assert [rung["name"] for rung in ladder] == ["naive", "tiled", "tensor-core flash"]
    assert all(rung["passed"] and rung["us"] > 0 for rung in ladder)
    assert ladder[0]["scratch_bytes"] == 2 * 256**2 * 4


@pytest.mark.cuda
def test_sam_prints_the_ratio_and_the_dense_buffer(tmp_path):
    output = bench("sam", "--size", "2x5x64x64", "--json", tmp_path / "out.json", device="cuda")
    record = json.loads((tmp_path / "out.json").read_text())
    dense, flash = record["methods"]
    assert record["ratio"] == pytest.approx(dense["us"] / flash["us"])
    assert f"{record['ratio']:.1f}x as long" in output
    assert "0.8192 MB" in output

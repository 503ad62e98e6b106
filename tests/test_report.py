"""benchmarks/report.py draws saved results."""

import json
import runpy

import pytest
from click.testing import CliRunner
from toolchain import ROOT

from cuspear.cli.bench import benchmark_record
from cuspear.profiler import Measurement
from cuspear.testing.benchmarker import BenchmarkReport

GPU = {"name": "a card"}
PEERS = {
    "gpu": GPU,
    "means": [],
    "rows": [
        {"name": "win", "passed": True, "ratio": 2.0, "best_peer": "mm"},
        {"name": "loss", "passed": True, "ratio": 0.5, "best_peer": "mm"},
        {"name": "wrong", "passed": False, "ratio": 9.0, "best_peer": "mm"},
        {"name": "never ran", "passed": False},
    ],
}


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "benchmarks/report.py"))


@pytest.fixture
def bench():
    measured = Measurement(1.0, 0.0, 0.1, 5, "cpu", nbytes=1e6)
    reports = [
        BenchmarkReport("memory-bound", measurement=measured, share=0.9, copy=measured),
        BenchmarkReport("compute-bound", measurement=measured, share=0.7),
    ]
    return {"gpu": GPU, "benchmarks": [{"family": "swr", **benchmark_record(r)} for r in reports]}


def bar_ends(figure):
    return [bar.get_x() + bar.get_width() for bar in figure.axes[0].patches]


def test_wins_and_losses_are_drawn_and_a_failed_row_is_named_without_a_bar(script):
    figure = script["peers_chart"]({"gemm": PEERS})
    assert bar_ends(figure) == [2.0, 0.5]
    texts = [text.get_text().strip() for text in figure.axes[0].texts]
    assert texts == [
        "gemm",
        "win (mm)",
        "2.00x",
        "loss (mm)",
        "0.50x",
        "wrong",
        "failed",
        "never ran",
        "failed",
    ]


def test_only_memory_bound_rows_are_set_beside_a_copy(script, bench):
    assert bar_ends(script["copy_chart"](bench)) == [0.9]


def test_the_command_writes_both_charts_and_passes_over_other_results(script, bench, tmp_path):
    def run():
        return CliRunner().invoke(script["main"], [str(tmp_path)])

    assert "holds neither bench.json" in run().output
    for name, record in {"gemm": PEERS, "bench": bench, "startup": {"gpu": GPU}}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(record))
    assert run().exit_code == 0
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["copy.png", "peers.png"]
    (tmp_path / "cut.json").write_text("{")
    assert "cut.json is not JSON" in run().output

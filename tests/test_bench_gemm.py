"""`cuspear bench gemm`, and the sweep of tiles behind it."""

import json
import sys

import pytest
from click.testing import CliRunner

from cuspear.cli import bench_gemm as command, main
from cuspear.dtypes import BF16, F16, F32, I8
from cuspear.kernels.gemm.tile import Tile
from cuspear.profiler import Measurement
from cuspear.runtime.devices import DeviceInfo
from cuspear.runtime.target import PORTABLE, Target
from cuspear.testing.benchmarker import BenchmarkReport
from cuspear.testing.compilation import planned_launches
from cuspear.testing.families.gemm import FAMILY, LAYOUTS, MAIN_SIZES
from cuspear.testing.gemm_sweep import Work
from cuspear.testing.oracle import Verdict


def bench(*args, status=0):
    result = CliRunner().invoke(
        main, ["bench", "gemm", *map(str, args)], catch_exceptions=False, env={"COLUMNS": "200"}
    )
    assert result.exit_code == status, result.output
    return result.output


def kernels(benchmark, target):
    return tuple((launch.unit, launch.grid) for launch in planned_launches(benchmark, target))


@pytest.fixture
def requested(monkeypatch):
    """The names of the benchmarks that the command goes on to time, as if there were a GPU of 1 GiB."""
    names = []
    card = DeviceInfo("cuda:0", "a GPU", (9, 0), 132, 232_448, 50 << 20, 1 << 30)
    monkeypatch.setattr(command, "required_gpu", lambda: card.device)
    monkeypatch.setattr(sys.modules["cuspear.cli.bench"], "device_info", lambda device: card)
    monkeypatch.setattr(
        command, "run_and_report", lambda rows, *_: names.extend(b.case.name for _, b in rows)
    )
    return names


def test_with_no_options_the_familys_benchmarks_run(requested):
    bench()
    assert requested == [benchmark.case.name for benchmark in FAMILY.benchmarks]


def test_each_combination_of_the_options_runs_once(requested):
    sizes = ("--size", "1x2x3", "--size", "4X5X6", "--size", "1x2x3")
    bench(*sizes, "--dtype", "tf32", "--dtype", "fp16", "--layout", "tn", "--fp32-out")
    assert requested == [
        "gemm tf32 tn 1x2x3",
        "gemm float16 tn 1x2x3, float32 out",
        "gemm tf32 tn 4x5x6",
        "gemm float16 tn 4x5x6, float32 out",
    ]


def test_the_main_sizes_are_the_default_and_can_be_filtered(requested):
    bench("--dtype", "int8", "-k", "x512")
    assert requested == ["gemm int8 nt 131072x1568x512", "gemm int8 nt 131072x512x512"]


@pytest.mark.parametrize(
    ("size", "message"),
    [
        *((text, "must be MxNxK") for text in ["", "64", "8x8", "8x8x8x8", "8x-8x8", "8x8x1e3", "9" * 5000]),
        *((text, "must be from 1 to 2147482624") for text in ["0x8x8", "8x8x2147482625"]),
        ("32768x32768x32768", "take 6 GiB, and the GPU has 1 GiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_size_is_refused_before_any_work(size, message, requested):
    (line,) = bench("--size", "8x8x8", "--size", size, status=1).splitlines()
    assert message in line
    assert requested == []


@pytest.mark.parametrize(("option", "accepted"), [("--dtype", "tf32"), ("--layout", "nt")])
def test_an_unknown_type_or_layout_is_refused(option, accepted):
    assert f"'{accepted}'" in bench(option, "xx", status=2)


def test_a_sweep_without_a_gpu_says_so_and_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("CUSPEAR_DEVICE", "cpu")
    assert "bench needs a GPU" in bench("--sweep", "--json", tmp_path / "out.json", status=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("target", [Target(), Target("sm_80", PORTABLE, 108)], ids=lambda t: t.backend)
@pytest.mark.parametrize(
    "work",
    [
        *(Work(size) for size in [*MAIN_SIZES, (1, 1, 1), (131, 77, 53)]),
        *(Work((4096, 1568, 512), dtype, layout) for dtype in (F16, F32, I8) for layout in LAYOUTS),
        *(Work(size, BF16, layout) for size in [(1, 520, 8192), (520, 1, 8192)] for layout in LAYOUTS),
        Work((1568, 512, 131072), BF16, "tn", wide=True),
        Work((2048, 2048, 2048), F32, "nn", tf32=True),
    ],
    ids=lambda work: work.benchmark.case.name,
)
def test_a_sweep_pins_each_tile_and_names_the_one_that_the_plan_takes(work, target):
    swept = {tile: kernels(benchmark, target) for tile, benchmark in work.on_each_tile(target).items()}
    assert len(set(swept.values())) == len(swept) > 1
    assert swept[work.planned_tile(target)] == kernels(work.benchmark, target)


def test_a_wrong_tile_is_never_the_best(capsys):
    def report(ms, *problems):
        return BenchmarkReport(
            "", Verdict(problems=list(problems)), Measurement(ms, 0, 0, 5, "cpu", flops=1e9)
        )

    reports = {Tile(64, 64): report(3.0), Tile(128, 64): report(1.0, "wrong"), Tile(64, 128): report(2.0)}
    record = command._sweep_record("a product", reports, planned=Tile(64, 64))
    assert (record["planned"], record["best"]) == ("64x64", "64x128")
    ranking = [(tile["name"], tile["over_best"]) for tile in record["tiles"]]
    assert ranking == [("64x128", 1), ("64x64", 1.5), ("128x64", None)]
    command._show_sweep([record])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["64x64", "planned", "3000.0", "0.3333", "1.500x"] in lines
    assert ["128x64", "FAILED"] in lines


@pytest.mark.cuda
def test_a_size_and_its_sweep_are_timed_and_checked(monkeypatch, tmp_path):
    monkeypatch.setenv("CUSPEAR_DEVICE", "cuda")
    arguments = ("--size", "650x520x328", "--backend", "portable", "--json", path := tmp_path / "out.json")
    assert "gemm bfloat16 nt 650x520x328" in bench(*arguments)
    (timed,) = json.loads(path.read_text())["benchmarks"]
    assert timed["passed"] and timed["us"] > 0

    assert "planned" in bench(*arguments, "--sweep")
    (sweep,) = json.loads(path.read_text())["sweeps"]
    names = [tile["name"] for tile in sweep["tiles"]]
    assert names[0] == sweep["best"] and sweep["planned"] in names and len(names) > 1
    assert all(tile["outputs"]["out"]["error"] > 0 and tile["over_best"] >= 1 for tile in sweep["tiles"])

"""The `cuspear` command."""

import json
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner
from toolchain import ROOT, needs_nvrtc, run_python

import cuspear as cs
from cuspear.cli import main
from cuspear.cli.bench import bench
from cuspear.dtypes import F32, F64
from cuspear.ops.dispatch import copy
from cuspear.runtime import compiler
from cuspear.testing.case import Benchmark, Case, Family
from cuspear.testing.families import FAMILIES

ONE_CASE = ("array", "-k", "contiguous")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache, under a name that would be lost if it were read as markup."""
    path = tmp_path / "[bold]:rocket:"
    monkeypatch.setenv("CUSPEAR_CACHE_DIR", str(path))
    monkeypatch.setenv("COLUMNS", "200")
    return path


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUSPEAR_DEVICE", "cpu")


@pytest.fixture
def planted(monkeypatch):
    """A family with a right case and a wrong one."""

    def case(name, run):
        return Case(name, lambda draw: {"x": draw.uniform((1024,), F32, 1, 2)}, lambda x: {"y": copy(run(x))})

    cases = [case("[/wrong]", lambda x: x if x.dtype == F64 else x[::-1]), case("right", lambda x: x)]
    benchmarks = [Benchmark(case, lambda *arrays: arrays, nbytes=8192) for case in cases]
    monkeypatch.setitem(FAMILIES, "planted", Family("planted", cases, benchmarks))


def cuspear(*args, status=0):
    result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def refusal(*args):
    (line,) = cuspear(*args, status=1).splitlines()
    return line


def test_the_module_runs_as_a_command():
    command = [sys.executable, "-m", "cuspear", "--version"]
    assert cs.__version__ in subprocess.check_output(command, cwd=ROOT, text=True)


def test_info_shows_the_version_the_gpu_or_its_absence_and_the_cache(folder):
    output = cuspear("info")
    assert cs.__version__ in output
    assert (cs.device_info().name if cs.cuda_available() else "none: ") in output
    assert str(folder) in output


@needs_nvrtc
@pytest.mark.usefixtures("on_the_cpu")
def test_selftest_without_a_gpu_checks_the_cpu_compiles_and_says_that_no_kernel_ran(tmp_path):
    output = cuspear("selftest", *ONE_CASE, "--json", tmp_path / "out.json")
    assert "1 of 1 cases passed on the CPU. No kernel ran" in output
    assert "Kernels compiled for sm_90a: 1." in output
    record = json.loads((tmp_path / "out.json").read_text())
    assert (record["passed"], record["kernels_ran"], record["gpu"]) == (True, False, None)
    assert record["cases"][0]["runs"]["cpu"]["outputs"] == {"y": {"error": 0, "tolerance": 1e-5}}


@pytest.mark.usefixtures("planted")
def test_selftest_reports_a_failure_goes_on_and_exits_with_an_error(device, monkeypatch, tmp_path):
    monkeypatch.setenv("CUSPEAR_DEVICE", device)
    output = cuspear(
        "selftest", "planted", "--backend", "portable", "--json", tmp_path / "out.json", status=1
    )
    assert "FAILED [/wrong]: " in output
    assert "1 of 2 cases passed" in output
    record = json.loads((tmp_path / "out.json").read_text())
    assert [case["passed"] for case in record["cases"]] == [False, True]
    assert (record["passed"], record["kernels_ran"]) == (False, device != "cpu")
    assert not any("hopper" in place for place in record["cases"][1]["runs"])


@pytest.mark.usefixtures("on_the_cpu")
def test_an_infinite_error_is_still_valid_json(monkeypatch, tmp_path):
    case = Case("nan", lambda draw: {"x": draw.exactly([3e38], F32)}, lambda x: {"y": copy(x + x)})
    monkeypatch.setitem(FAMILIES, "overflow", Family("overflow", [case]))
    with pytest.warns(RuntimeWarning, match="overflow"):
        cuspear("selftest", "overflow", "--json", tmp_path / "out.json", status=1)
    record = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
    assert record["cases"][0]["runs"]["cpu"]["outputs"]["y"]["error"] is None


@needs_nvrtc
@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("command", ["selftest", "compile"])
def test_a_kernel_that_does_not_compile_is_a_failure(command, monkeypatch):
    monkeypatch.setattr(compiler, "FLAGS", ("-std=c++11",))
    assert cuspear(command, *ONE_CASE, status=1).count("cannot compile array::copy") == 1


@needs_nvrtc
def test_compile_fills_the_cache_and_clearing_it_spares_other_files(folder):
    command = ("compile", *ONE_CASE, "--arch", "sm_80", "--arch", "sm_120a")
    assert "2 compiled, 0 already" in cuspear(*command)
    assert "0 compiled, 2 already" in cuspear(*command)
    assert f"{folder}: 2 kernels" in cuspear("cache")
    others = {folder / "notes.json", folder / "mine.cubin"}
    for path in others:
        path.write_text("not the cache's")
    assert "removed 2 kernels" in cuspear("cache", "--clear")
    assert set(folder.iterdir()) == others


def test_a_cache_that_does_not_exist_is_empty(folder):
    assert "0 kernels" in cuspear("cache", "--clear")
    assert not folder.exists()


@pytest.mark.parametrize("command", ["selftest", "bench", "compile"])
def test_an_unknown_family_or_a_filter_that_matches_nothing_is_refused(command):
    assert "unknown family '[red]'; the families are array, " in refusal(command, "swr", "[red]")
    assert "'[/none]' in its name" in refusal(command, "swr", "-k", "[/none]")


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "hopper"])
def test_an_unknown_architecture_is_refused(arch, folder):
    assert "sm_90a" in refusal("compile", "--arch", "sm_80", "--arch", arch)
    assert not folder.exists()


@pytest.mark.parametrize("command", ["selftest", "bench"])
@pytest.mark.parametrize("name", ["missing/out.json", ".", "new/"])
def test_a_bad_json_path_is_refused_before_any_work(command, name, tmp_path):
    assert f"cannot write {tmp_path}/{name}" in refusal(command, "--json", f"{tmp_path}/{name}")
    assert list(tmp_path.iterdir()) == []


def test_a_bad_device_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("CUSPEAR_DEVICE", "gpu")
    assert "CUSPEAR_DEVICE must be" in refusal("selftest")


@pytest.mark.usefixtures("on_the_cpu")
def test_bench_without_a_gpu_says_so_and_writes_nothing(tmp_path):
    assert "bench needs a GPU" in refusal("bench", "--json", tmp_path / "out.json")
    assert list(tmp_path.iterdir()) == []


def test_each_command_says_what_is_missing_without_the_cuda_extra():
    code = f"""
        import json
        from click.testing import CliRunner
        from cuspear.cli import main
        commands = [["info"], ["selftest", *{ONE_CASE}], ["compile"], ["bench"]]
        results = [CliRunner().invoke(main, command, catch_exceptions=False) for command in commands]
        print(json.dumps([(result.exit_code, result.output) for result in results]))
    """
    results = json.loads(run_python(code, blocked=["cupy", "cuda.bindings"], CUSPEAR_DEVICE=""))
    statuses, (info, selftest, compiled, timed) = zip(*results, strict=True)
    assert statuses == (0, 0, 1, 1)
    assert all(piece in output for piece in ("CuPy", "NVRTC", "[cuda12]") for output in (info, selftest))
    assert "No kernel was compiled" in selftest
    assert compiled.startswith("Error: NVRTC")
    assert timed.startswith("Error: bench needs a GPU: CuPy")
    assert compiled.count("\n") == timed.count("\n") == 1


@pytest.mark.usefixtures("on_the_cpu", "planted")
def test_a_family_can_have_its_own_bench_command(monkeypatch):
    @click.command(help="Time planted sizes.")
    @click.option("--size")
    def own(size):
        click.echo(f"size {size}")

    monkeypatch.setitem(bench.own_commands, "planted", own)
    assert cuspear("bench", "planted", "--size", "2x3") == "size 2x3\n"
    assert "Time planted sizes." in cuspear("bench", "--help")
    assert "bench needs a GPU" in refusal("bench", "planted", "swr")


@pytest.mark.cuda
@pytest.mark.usefixtures("planted")
def test_bench_times_each_benchmark_and_fails_on_a_wrong_output(monkeypatch, tmp_path):
    monkeypatch.setenv("CUSPEAR_DEVICE", "cuda")
    output = cuspear("bench", "planted", "--backend", "portable", "--json", tmp_path / "out.json", status=1)
    assert "FAILED [/wrong]: " in output
    assert "% copy" in output
    record = json.loads((tmp_path / "out.json").read_text())
    wrong, right = record["benchmarks"]
    assert (record["backend"], wrong["passed"], right["passed"]) == ("portable", False, True)
    assert right["share"] == pytest.approx(right["copy_us"] / right["us"])
    assert right["host_us"] > 0

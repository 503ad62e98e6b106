"""Kernels and attention variants from files outside the package."""

import runpy

import numpy as np
import pytest
from toolchain import ROOT, needs_nvrtc

import cuspear as cs
from cuspear.ops.dispatch import dry_run
from cuspear.runtime import cache
from cuspear.runtime.compiler import CompileError
from cuspear.runtime.target import Target

FILL = """// Größe: any text may stand in a comment.
#include "common/pack.cuh"
#include "beside.cuh"
struct Arguments { cuspear::View<float, 1> y; float value; };
namespace mine {
template <class Options> __global__ void fill(Arguments args) {
    *args.y.at(threadIdx.x) = args.value * Options::kFactor + kOffset;
}
}
"""


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "my kernels é"
    folder.mkdir()
    (folder / "beside.cuh").write_text("constexpr int kOffset = 1;")
    (folder / "fill.cu").write_text(FILL, encoding="utf-8")
    return folder / "fill.cu"


@needs_nvrtc
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("cp1252", "\r\n")]
)
def test_a_file_compiles_however_it_was_saved(source, encoding, newline):
    source.write_text(FILL, encoding=encoding, newline=newline)
    assert cs.Kernel(source, "mine::fill", kFactor=2).compile(y=np.zeros(4, "f"), value=1.0).registers > 0


@needs_nvrtc
def test_a_field_of_the_wrong_type_is_named(source):
    with pytest.raises(CompileError, match="value is passed as int"):
        cs.Kernel(source, "mine::fill", kFactor=2).compile(y=np.zeros(4, "f"), value=1)


@needs_nvrtc
def test_an_edit_to_a_neighbouring_header_is_noticed(source):
    fields = {"y": np.zeros(4, "f"), "value": 1.0}
    cs.Kernel(source, "mine::fill", kFactor=2).compile(**fields)
    source.with_name("beside.cuh").write_text("#error edited")
    with pytest.raises(CompileError, match="edited"):
        cs.Kernel(source, "mine::fill", kFactor=2).compile(**fields)


def test_bad_arguments_are_named(source):
    with pytest.raises(ValueError, match=r"missing\.cu is no file"):
        cs.Kernel(source.with_name("missing.cu"), "fill")
    with pytest.raises(TypeError, match="option kFactor"):
        cs.Kernel(source, "mine::fill", kFactor=0.5)
    fill, y = cs.Kernel(source, "mine::fill", kFactor=2), np.zeros(4, "f")
    with pytest.raises(ValueError, match="block must be at least 1"):
        fill(grid=1, block=0, y=y, value=1.0)
    with pytest.raises(TypeError, match="value must be a real number"):
        fill(grid=1, block=4, y=y, value="1")
    with pytest.raises(ValueError, match="runs on GPU arrays"):
        fill(grid=1, block=4, y=y, value=1.0)


@pytest.mark.cuda
def test_a_kernel_runs_is_traced_and_follows_edits(source):
    y = cs.zeros((8,), dtype=cs.float32, device="cuda")
    with cs.profiler.trace() as launches:
        cs.Kernel(source, "mine::fill", kFactor=2)(grid=1, block=4, y=y[::2], value=3.0)
    assert cs.asnumpy(y).tolist() == [7, 0] * 4
    assert ["mine::fill" in launch.name for launch in launches] == [True]

    source.with_name("beside.cuh").write_text("constexpr int kOffset = 4;")
    cs.Kernel(source, "mine::fill", kFactor=2)(grid=1, block=4, y=y[1::2], value=3.0)
    assert cs.asnumpy(y).tolist() == [7, 10] * 4


@needs_nvrtc
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_the_example_kernel(gpu, monkeypatch, capsys):
    monkeypatch.setattr(cs, "cuda_available", lambda: gpu)
    runpy.run_path(str(ROOT / "examples" / "own_kernel.py"), run_name="__main__")
    assert ("matches NumPy" if gpu else "registers") in capsys.readouterr().out


@needs_nvrtc
@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_the_attention_variant_compiles(backend):
    attend = runpy.run_path(str(ROOT / "examples" / "attention_variant.py"))["chunked_attention"]
    q = np.empty((2, 4, 500, 64), cs.bfloat16)
    with dry_run(Target(backend=backend)) as plans:
        attend(q, q, q)
    assert cache.fetch(plans[0].launches[0].unit, "sm_90a").resources.notes == []


def test_the_attention_variant_matches_numpy(device, monkeypatch, capsys):
    monkeypatch.setenv("CUSPEAR_DEVICE", device)
    runpy.run_path(str(ROOT / "examples" / "attention_variant.py"), run_name="__main__")
    assert f"ms on {device}" in capsys.readouterr().out

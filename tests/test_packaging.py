"""What importing the package costs and needs, and what its wheel holds."""

import json
import re
import subprocess
import sys
import zipfile

import pytest
from toolchain import ROOT, needs_nvrtc, run_python

from cuspear.origin import install_command
from cuspear.runtime import libraries


def test_importing_every_public_name_loads_no_heavy_library():
    loaded = set(run_python("from cuspear import *; print(*sys.modules)").split())
    assert "cuspear.profiler" in loaded
    assert loaded.isdisjoint({"cupy", "cuda.bindings", "torch", "rich", "click", "matplotlib"})


def test_the_testing_package_loads_on_first_use():
    code = "import cuspear as cs; print(cs.testing.__name__, hasattr(cs, 'missing'))"
    assert run_python(code) == "cuspear.testing False"


def test_importing_takes_less_than_three_times_as_long_as_numpy_alone(tmp_path):
    # That is 0.3 s where NumPy takes its usual 0.1 s, and it holds on a slow or busy machine too.
    code = """
        from time import thread_time
        start = thread_time()
        import numpy
        numpy_alone = thread_time() - start
        from cuspear import swr
        print((thread_time() - start) / numpy_alone)
    """
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": tmp_path}
    _compiling, *ratios = (float(run_python(code, **bytecode)) for _ in range(3))
    assert min(ratios) < 3


@pytest.mark.parametrize(
    ("missing", "advice"),
    [({"blocked": ["cupy"]}, "cuda12"), ({"CUDA_VISIBLE_DEVICES": ""}, "nvidia-smi|cuda12")],
    ids=["no CuPy", "no GPU"],
)
def test_the_cpu_works_with_one_warning_and_asking_for_the_gpu_says_what_is_missing(missing, advice):
    code = f"""
        import pytest
        import cuspear as cs

        assert not cs.cuda_available()
        with pytest.warns(RuntimeWarning, match="{advice}") as caught:
            y = cs.swr(cs.randn((1, 5, 2)), cs.randn((1, 5, 2, 16)))
        with pytest.raises(cs.CudaUnavailableError, match="{advice}"):
            cs.zeros((1,), device="cuda")
        print(len(caught), y.shape)
    """
    assert run_python(code, CUSPEAR_DEVICE="", **missing) == "1 (1, 5, 2, 16)"


@pytest.mark.parametrize("call", ["cs.zeros((1,))", "cs.nn.Linear(8, 8)", "cs.capture(lambda: None)"])
def test_the_warning_about_the_cpu_names_the_users_line(call):
    code = f"""
        import pytest
        import cuspear as cs

        def build():
            return {call}

        with pytest.warns(RuntimeWarning, match="running on the CPU") as caught:
            build()
        print(caught[0].filename, caught[0].lineno - build.__code__.co_firstlineno)
    """
    assert run_python(code, CUSPEAR_DEVICE="", blocked=["cupy"]) == "<string> 1"


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        ({"url": "file:///w/c.whl", "archive_info": {}}, '"cuspear[plot] @ file:///w/c.whl"'),
        (
            {"url": "file:///r", "vcs_info": {"vcs": "git", "commit_id": "1f"}},
            '"cuspear[plot] @ git+file:///r@1f"',
        ),
        ({"url": "file:///r", "dir_info": {"editable": True}}, '".[plot]" in a checkout'),
        (None, '".[plot]" in a checkout'),
    ],
    ids=["wheel", "git", "checkout", "unrecorded"],
)
def test_the_advice_to_add_an_extra_follows_how_cuspear_was_installed(
    origin, requirement, tmp_path, monkeypatch
):
    (folder := tmp_path / "cuspear-0.1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: cuspear\nVersion: 0.1.0\n")
    if origin:
        (folder / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert install_command("plot") == f"pip install {requirement}"


@pytest.mark.parametrize(
    ("driver", "advice"),
    [
        (0, "no driver is installed"),
        (12080, "uninstall CuPy.*cuda12"),
        (11080, "its own"),
        (13000, "its own"),
    ],
)
def test_an_absent_driver_is_told_from_one_that_is_too_old_for_cupy(driver, advice):
    assert re.search(advice, libraries._driver_problem(RuntimeError("its own words"), driver, 13000))


@needs_nvrtc
def test_the_wheel_holds_the_sources_and_compiles_a_kernel_from_another_folder(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT]
    subprocess.run(build, check=True)
    (path,) = tmp_path.glob("cuspear-*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    headers = {f"cuspear/{header.relative_to(ROOT).as_posix()}" for header in ROOT.glob("cuda_src/**/*.cuh")}
    assert {"cuspear/py.typed", "cuspear/cuda_src/array/copy.cuh", *headers} <= names
    assert any(name.endswith("/LICENSE") for name in names)

    code = """
        from cuspear.cli import main
        from cuspear.runtime.compiler import SOURCE_ROOT
        print(SOURCE_ROOT)
        main(["compile", "array", "-k", "contiguous", "--arch", "sm_80"])
    """
    output = run_python(
        code, cwd=tmp_path, PYTHONPATH=tmp_path / "site", CUSPEAR_CACHE_DIR=tmp_path / "cache"
    )
    assert output.startswith(str(tmp_path / "site/cuspear/cuda_src"))
    assert list(tmp_path.glob("cache/array_copy-sm_80-*.cubin"))

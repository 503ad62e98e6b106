"""The cache of compiled kernels: races, damage, its key, and a folder that cannot be written."""

import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from toolchain import copy_unit, needs_nvrtc, output_of, run_python, start_python

import cuspear as cs
from cuspear.dtypes import BF16, F16
from cuspear.ops.dispatch import dry_run
from cuspear.runtime import cache, compiler
from cuspear.runtime.target import HOPPER_ARCH as ARCH, Target

pytestmark = needs_nvrtc

# The start of a script that runs the recurrence on the GPU and counts its compiles.
ON_THE_GPU = """
import warnings
import numpy as np
import cuspear as cs
from cuspear.runtime import compiler, memory

compiles, compile_unit = [], compiler.compile_unit
compiler.compile_unit = lambda *job: compiles.append(job) or compile_unit(*job)

def check(length=48):
    a, u = (memory.upload(np.ones(shape, "f4"), "cuda:0") for shape in [(1, length, 1), (1, length, 1, 16)])
    y = memory.download(cs.swr(a, u))[0, :, 0, 0]
    assert y.tolist() == [t + 1 if t < 16 else t % 16 + 17 for t in range(length)], y
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUSPEAR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def unwritable(folder):
    folder.write_text("Root ignores mode bits, but no one can make a folder where a file is.")


def test_the_folder_comes_from_the_environment(folder, monkeypatch):
    assert cache.directory() == folder
    monkeypatch.delenv("CUSPEAR_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    assert cache.directory() == folder / "cuspear"


def test_an_entry_gives_back_what_was_compiled():
    first, second = (cache.fetch(copy_unit(), ARCH) for _ in range(2))
    assert (first.was_cached, second.was_cached) == (False, True)
    assert (first.path, first.symbol, first.resources) == (second.path, second.symbol, second.resources)
    assert second.symbol.encode() in second.path.read_bytes()


def test_racing_threads_compile_once():
    cubins = list(cache.fetch_all([(copy_unit(), ARCH)] * 8, workers=8))
    assert sorted(cubin.was_cached for cubin in cubins) == [False] + 7 * [True]


def test_racing_processes_all_get_the_kernel_and_leave_one_entry(folder):
    code = """
        from toolchain import copy_unit
        from cuspear.runtime import cache
        cubin = cache.fetch(copy_unit(), "sm_90a")
        print(cubin.path.name, cubin.symbol.encode() in cubin.path.read_bytes())
    """
    outputs = {output_of(process) for process in [start_python(code) for _ in range(8)]}
    cubin, record = sorted(folder.iterdir())
    assert outputs == {f"{cubin.name} True"}
    assert record == cubin.with_suffix(".json")


DAMAGE = {
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "replaced": lambda path: path.write_text("[]"),
    "removed": lambda path: path.unlink(),
}


@pytest.mark.parametrize("suffix", [".cubin", ".json"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage, suffix):
    intact = cache.fetch(copy_unit(), ARCH)
    damage(intact.path.with_suffix(suffix))
    assert cache.fetch(copy_unit(), ARCH) == intact  # Compiled again, as that one was.
    assert intact.symbol.encode() in intact.path.read_bytes()
    assert cache.fetch(copy_unit(), ARCH).was_cached


@pytest.mark.parametrize("layout", ["bthd", "bhdt"])
def test_hundreds_of_lengths_need_only_a_few_kernels(layout):
    with dry_run(Target()) as plans:
        for length in range(1, 301):
            size = {"b": 2, "t": length, "h": 4, "d": 16}
            a, u = (
                np.empty([size[axis] for axis in axes], BF16) for axes in (layout.replace("d", ""), layout)
            )
            cs.swr(a, u, layout=layout)
    assert 1 <= len({launch.unit for plan in plans for launch in plan.launches}) <= 5


def test_a_new_process_finds_the_entry_without_nvrtc():
    cache.fetch(copy_unit(), ARCH)
    code = """
        from toolchain import copy_unit
        from cuspear.runtime import cache
        print(cache.fetch(copy_unit(), "sm_90a").was_cached)
    """
    assert run_python(code, blocked=["cuda.bindings"]) == "True"


def test_the_key_holds_the_options_and_the_architecture():
    cubins = list(
        cache.fetch_all([(copy_unit(F16), ARCH), (copy_unit(BF16), ARCH), (copy_unit(F16), "sm_80")])
    )
    assert len({cubin.path.read_bytes() for cubin in cubins}) == 3


def test_the_key_holds_the_text_of_a_header_that_is_included_indirectly(tmp_path, monkeypatch):
    sources = shutil.copytree(compiler.SOURCE_ROOT, tmp_path / "sources")
    monkeypatch.setattr(compiler, "SOURCE_ROOT", sources)
    cache.fetch(copy_unit(), ARCH)
    with (sources / "common/types.cuh").open("a") as header:
        header.write('static_assert(false, "the edit was seen");\n')
    with pytest.raises(compiler.CompileError, match="the edit was seen"):
        cache.fetch(copy_unit(), ARCH)


@pytest.mark.usefixtures("unwritable")
def test_an_unwritable_cache_still_gives_kernels_and_warns_once():
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(2) as pool:
        warnings.simplefilter("always")
        cubins = list(pool.map(lambda dtype: cache.fetch(copy_unit(dtype), ARCH), [F16, BF16]))
    assert all(cubin.path.read_bytes().startswith(b"\x7fELF") for cubin in cubins)
    assert ["CUSPEAR_CACHE_DIR" in str(warning.message) for warning in caught] == [True]


def test_compiling_without_nvrtc_says_how_to_get_it():
    code = """
        import pytest
        from toolchain import copy_unit
        import cuspear as cs
        from cuspear.runtime import cache
        with pytest.raises(cs.CudaUnavailableError) as caught:
            cache.fetch(copy_unit(), "sm_90a")
        print(caught.value)
    """
    message = run_python(code, blocked=["cuda.bindings"])
    assert "NVRTC" in message
    assert "cuda12" in message


@pytest.mark.cuda
def test_processes_and_their_threads_race_on_an_empty_cache():
    code = """
from concurrent.futures import ThreadPoolExecutor
print(len(list(ThreadPoolExecutor(8).map(check, [48] * 8))))
"""
    assert [output_of(process) for process in [start_python(ON_THE_GPU + code) for _ in range(8)]] == [
        "8"
    ] * 8


@pytest.mark.cuda
def test_a_few_compiles_then_none_until_the_entries_are_damaged():
    code = """
for _ in range(2):
    for length in range(1, 301):
        check(length)
    print(len(compiles))
"""

    def compiles():
        return [int(count) for count in run_python(ON_THE_GPU + code).split()]

    few, after_a_second_pass = compiles()
    assert 1 <= few == after_a_second_pass <= 5
    assert compiles() == [0, 0]
    for path in cache.directory().glob("*.cubin"):
        DAMAGE["halved"](path)
    assert compiles() == [few, few]


@pytest.mark.cuda
@pytest.mark.usefixtures("unwritable")
def test_an_op_runs_with_an_unwritable_cache():
    code = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    check(), check(1)
print(sum("kernel cache" in str(warning.message) for warning in caught))
"""
    assert run_python(ON_THE_GPU + code) == "1"


@pytest.mark.cuda
def test_the_first_launch_without_nvrtc_says_that_it_is_missing():
    code = """
import cuda.bindings
cs.cuda_available()
vars(cuda.bindings).pop("nvrtc", None)
sys.modules["cuda.bindings.nvrtc"] = None
try:
    check()
except cs.CudaUnavailableError as error:
    print(error)
"""
    assert "NVRTC" in run_python(ON_THE_GPU + code)

"""The kernels compile, and compile well. This needs NVRTC but no GPU."""

import functools

import pytest
from toolchain import copy_unit, needs_nvrtc

from cuspear.dtypes import F16, F32
from cuspear.runtime import cache
from cuspear.runtime.compiler import CompileError, Resources, compile_unit
from cuspear.runtime.plan import Plan
from cuspear.runtime.target import HOPPER_ARCH, PORTABLE, SHARED_BYTES, Target
from cuspear.runtime.tensor import Tensor
from cuspear.testing.compilation import checked_targets, compile_kernels, planned_launches
from cuspear.testing.families import FAMILIES

PORTABLE_ARCHS = ["sm_80", "sm_100a", "sm_120a"]
BENCHMARKED = [name for name, family in FAMILIES.items() if family.benchmarks]


@functools.cache
def launches_on(target):
    rows = [row for family in FAMILIES.values() for row in (*family.benchmarks, *family.cases)]
    return [launch for row in rows for launch in planned_launches(row, target)]


@needs_nvrtc
@pytest.mark.parametrize("family", BENCHMARKED)
def test_tuned_variants_have_no_spills_and_no_serialised_wgmma(family):
    compilation = compile_kernels(FAMILIES[family].benchmarks, [Target()])
    assert not compilation.problems, "\n".join(set(compilation.problems.values()))
    assert compilation.cubins
    resources = {str(unit.kernel): cubin.resources for (unit, _), cubin in compilation.cubins.items()}
    assert {name: r for name, r in resources.items() if r.local_bytes or r.notes or not r.registers} == {}


@needs_nvrtc
@pytest.mark.parametrize("arch", PORTABLE_ARCHS)
def test_each_portable_template_compiles_and_fits_in_shared_memory(arch):
    by_size = sorted(launches_on(Target(arch, PORTABLE)), key=lambda launch: launch.shared_bytes)
    largest = {launch.unit.kernel.name: launch for launch in by_size}.values()
    assert largest
    for launch, cubin in zip(largest, cache.fetch_all((x.unit, arch) for x in largest), strict=True):
        shared_bytes = launch.shared_bytes + cubin.resources.static_shared_bytes
        assert shared_bytes <= SHARED_BYTES[PORTABLE] == 99 * 1024, launch.unit.kernel


@pytest.mark.parametrize("target", checked_targets(HOPPER_ARCH), ids=lambda t: f"{t.backend}-{t.sm_count}")
def test_every_plan_fits_in_the_shared_memory_of_its_back_end(target):
    assert max(launch.shared_bytes for launch in launches_on(target)) <= target.shared_bytes


def test_the_report_of_ptxas_is_read():
    log = """
        ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized
        ptxas         .     24 bytes stack frame, 16 bytes spill stores, 16 bytes spill loads
        ptxas info    : Used 168 registers, used 1 barriers, 4096 bytes smem
    """
    resources = Resources.parse(log)
    assert (resources.registers, resources.local_bytes, resources.static_shared_bytes) == (168, 24, 4096)
    assert "serialized" in resources.notes[0]


def compile_copy_with(**members):
    plan = Plan(Target())
    plan.launch(copy_unit().kernel, grid=1, block=1, **members)
    return compile_unit(plan.launches[0].unit, HOPPER_ARCH)


VIEW = Tensor.contiguous(0, (2,) * 5, F32)
SHAPE = {f"n{axis}": 2 for axis in range(5)}
REST = {"shape": SHAPE, "share": {"length": 2, "threads": 1}}
MATCHING = {"target": VIEW, "source": VIEW, **REST}
MISMATCHES = {
    "order": ({"source": VIEW, "target": VIEW, **REST}, "out of order"),
    "scalar type": (MATCHING | {"shape": SHAPE | {"n4": 2.0}}, "n4 is passed as float"),
    "element type": (MATCHING | {"target": Tensor.absent(5, F16)}, "passed as View<f16"),
    "rank": (MATCHING | {"source": VIEW[0]}, "passed as View<float, 4>"),
    "name": ({"target": VIEW, "origin": VIEW, **REST}, "origin"),
    "omission": ({"target": VIEW, "source": VIEW}, "omits an argument"),
}


@needs_nvrtc
def test_arguments_that_match_the_struct_compile():
    assert compile_copy_with(**MATCHING).cubin.startswith(b"\x7fELF")


@needs_nvrtc
@pytest.mark.parametrize(("members", "message"), MISMATCHES.values(), ids=MISMATCHES)
def test_arguments_that_differ_from_the_struct_do_not_compile(members, message):
    with pytest.raises(CompileError, match=message):
        compile_copy_with(**members)


@needs_nvrtc
def test_a_kernel_that_fails_to_compile_is_blamed_on_the_rows_that_use_it():
    cases, good, bad = FAMILIES["array"].cases[:2], Target(), Target("sm_1", PORTABLE)
    compilation = compile_kernels(cases, [bad, good])
    assert set(compilation.problems) == {(0, bad), (1, bad)}
    assert [arch for _, arch in compilation.cubins] == [HOPPER_ARCH] * 2


@needs_nvrtc
def test_a_compile_error_names_the_kernel_and_the_architecture():
    with pytest.raises(CompileError, match=r"array::copy<To=float.* for sm_1"):
        compile_unit(copy_unit(), "sm_1")

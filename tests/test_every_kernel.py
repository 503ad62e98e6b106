"""The faults that any kernel can have, looked for in every kernel that the table of cases reaches.

A family's own tests hold its worked values. These give the inputs of a few of its cases in hostile ways.
"""

import functools
from dataclasses import replace

import numpy as np
import pytest
from array_helpers import overwrite
from gemm_helpers import LAYOUTS, gpu_only

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32
from cuspear.ops.dispatch import copy
from cuspear.runtime import libraries, memory
from cuspear.runtime.guards import GuardedMemory
from cuspear.runtime.plan import round_up
from cuspear.runtime.target import HOPPER, PORTABLE, Target
from cuspear.testing.case import ROUNDED_ONCE
from cuspear.testing.compilation import planned_launches
from cuspear.testing.draws import HostDraw, UntouchedDraw
from cuspear.testing.families import FAMILIES
from cuspear.testing.oracle import expected_outputs, judge_case, on_host

every_family = pytest.mark.parametrize("family", FAMILIES)
packing_families = pytest.mark.parametrize(
    "family",
    [
        name
        for name, family in FAMILIES.items()
        if any("cu_seqlens" in case.inputs(UntouchedDraw()) for case in family.cases)
    ],
)
LENGTHS = ("cu_seqlens", "kv_lengths")
# A delta layer and the optimiser make these inputs of their private ops themselves, so they are never views.
NEVER_VIEWS = {"kda": "projected", "optim": "state"}


def packing(inputs):
    return {"packed" if "cu_seqlens" in inputs else "unpacked"}


def packing_and_narrow_access(inputs):
    """Float32 and odd widths can be read an element at a time, and then a strided axis looks aligned."""
    data = max(inputs.values(), key=np.ndim)
    holds = {"float32": data.dtype == F32, "odd width": data.shape[-1] % 2}
    return packing(inputs) | {trait for trait in holds if holds[trait]}


@functools.cache
def solved_cases(family, traits_of=packing):
    """(case, inputs, expected) for the first cases that reach each kernel with each trait of their inputs."""
    reached, solved = set(), []
    for case in FAMILIES[family].cases:
        traits = traits_of(case.inputs(UntouchedDraw()))
        launches = (x for name in (HOPPER, PORTABLE) for x in planned_launches(case, Target(backend=name)))
        if kernels := {(x.unit.kernel.name, trait) for x in launches for trait in traits} - reached:
            reached |= kernels
            inputs = case.inputs(HostDraw(case.name))
            solved.append((case, inputs, expected_outputs(case, inputs)))
    return solved


def packed_cases(family):
    return [(case, inputs, y) for case, inputs, y in solved_cases(family) if "cu_seqlens" in inputs]


def assert_right(case, outputs, expected):
    assert judge_case(case, on_host(outputs), expected).problems == [], case.name


def placed(place, inputs):
    return {name: place.put(x) for name, x in inputs.items()}


def never_views(place, family, inputs):
    return {name: place.put(x) for name, x in inputs.items() if name == NEVER_VIEWS.get(family)}


def far_apart(device, inputs, rank):
    """Views in which the `rank`-th axis that is longer than 1, the last aside, spans over 2^31 elements.

    All lie in one buffer. Each has its own part of a period, and that axis steps by whole periods.
    """
    axes = {}
    for name, x in inputs.items():
        long = [axis for axis, length in enumerate(x.shape[:-1]) if length > 1]
        if long and x.size and x.itemsize <= F32.itemsize:
            axes[name] = long[min(rank, len(long) - 1)]
    stored = {name: np.ascontiguousarray(np.moveaxis(inputs[name], axis, 0)) for name, axis in axes.items()}
    *starts, period = np.cumsum([0, *(round_up(x[0].nbytes, 128) for x in stored.values())]).tolist()
    steps = {name: round_up(2**31 * x.itemsize // (len(x) - 1) + 1, period) for name, x in stored.items()}
    size = max((steps[name] * (len(x) - 1) + period for name, x in stored.items()), default=0)

    library, buffer = np if device == "cpu" else libraries.cupy(), memory.empty((size,), np.uint8, device)
    views = {name: cs.asarray(x.copy(), device=device) for name, x in inputs.items()}
    for (name, x), start in zip(stored.items(), starts, strict=True):
        first = buffer[start : start + x.itemsize].view(x.dtype)
        view = library.lib.stride_tricks.as_strided(first, x.shape, (steps[name], *x.strides[1:]))
        views[name] = copy(views[name], out=library.moveaxis(view, 0, axes[name]))
    return views


@every_family
@pytest.mark.parametrize("layout", ["aligned", "misaligned", "reversed"])
def test_inputs_may_be_views_inside_poison(place, family, layout):
    for case, inputs, expected in solved_cases(family, packing_and_narrow_access):
        views = {name: place.view(x, LAYOUTS[layout]) for name, x in inputs.items()}
        assert_right(case, case.run(**views | never_views(place, family, inputs)), expected)


@gpu_only
@every_family
@pytest.mark.usefixtures("large_gpu")
def test_each_leading_axis_may_reach_past_32_bits(place, family):
    for case, inputs, expected in solved_cases(family):
        for rank in range(max(x.ndim for x in inputs.values()) - 1):
            views = far_apart(cs.device_info().device, inputs, rank)
            assert_right(case, case.run(**views | never_views(place, family, inputs)), expected)
            del views  # Or two such buffers would live at once.


@every_family
def test_another_type_of_the_same_size_is_refused_or_converted(place, family):
    for case, inputs, expected in solved_cases(family):
        as_for_bfloat16 = replace(case, tolerance=case.tolerance or ROUNDED_ONCE[BF16])
        for name in (name for name, x in inputs.items() if x.dtype == BF16):
            try:
                outputs = case.run(**placed(place, inputs | {name: inputs[name].astype(F16)}))
            except TypeError as error:
                assert "float16" in str(error), case.name
            else:
                assert_right(as_for_bfloat16, outputs, expected)


@packing_families
def test_lengths_may_be_64_bit(place, family):
    for case, inputs, expected in packed_cases(family):
        wide = {name: inputs[name].astype(np.int64) for name in LENGTHS if name in inputs}
        assert_right(case, case.run(**placed(place, inputs | wide)), expected)


@gpu_only
@packing_families
def test_malformed_cu_seqlens_stay_in_bounds_and_the_next_call_is_right(place, family):
    for case, inputs, expected in packed_cases(family):
        edges = inputs["cu_seqlens"]
        odd = np.arange(len(edges)) % 2
        for malformed in (
            edges + 37,
            edges - 37,
            edges[::-1],
            odd * edges[-1],
            odd * (2**31 - 1),
            -odd << 31,
        ):
            guarded = GuardedMemory()
            with guarded.allocating(0x7F):
                case.run(**placed(place, inputs | {"cu_seqlens": malformed.astype(edges.dtype)}))
            assert guarded.breaches() == [], (case.name, malformed)
        assert_right(case, case.run(**placed(place, inputs)), expected)


@gpu_only
@every_family
def test_a_capture_runs_nothing_and_a_replay_reads_the_lengths_afresh(place, family):
    """A launch on any stream but the current one would escape the capture, so this finds those too."""
    for case, inputs, expected in solved_cases(family):
        stale = inputs | {name: 0 * inputs[name] for name in LENGTHS if name in inputs}
        arrays = placed(place, stale)
        graph = cs.capture(lambda case=case, arrays=arrays: case.run(**arrays))
        for name, x in on_host(arrays).items():
            assert x.tobytes() == stale[name].tobytes(), (case.name, name)
        for name in arrays.keys() & LENGTHS:
            overwrite(arrays[name], inputs[name])
        assert_right(case, graph(), expected)


@gpu_only
@every_family
def test_twenty_runs_give_the_same_bits(place, family):
    for case, inputs, _ in solved_cases(family):
        runs = (on_host(case.run(**placed(place, inputs))) for _ in range(20))
        bits = {
            tuple(y.tobytes() for name, y in run.items() if name not in case.unrepeatable) for run in runs
        }
        assert len(bits) == 1, case.name

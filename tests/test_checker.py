"""The checker and the benchmark runner catch the faults that they are there for."""

import dataclasses
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from cuspear.dtypes import BF16, F32, F64, I32
from cuspear.ops.dispatch import copy
from cuspear.runtime import libraries, memory, raw
from cuspear.runtime.devices import device_info
from cuspear.runtime.target import backends, current_target
from cuspear.testing.benchmarker import run_benchmarks
from cuspear.testing.case import Benchmark, Case
from cuspear.testing.checker import check_case, check_cases
from cuspear.testing.draws import HostDraw, TiledDraw
from cuspear.testing.oracle import judge

NAN, INF = math.nan, math.inf


def case_of(run, length=64):
    return Case(run.__name__, lambda draw: {"x": draw.normal((length,), F32)}, run)


def sound(x):
    return {"y": copy(x)}


def reverses_all_but_the_oracle(x):
    return {"y": copy(x if x.dtype == F64 else x[::-1])}


def raises(x):
    raise ValueError("a planted fault")


def only_on_the_gpu(fault):
    """A copy whose GPU version is `fault`."""
    return case_of(lambda x: {"y": fault(x)} if memory.is_on_gpu(x) else sound(x))


def problems_of(got, want, dtype=F32, tolerance=None):
    return judge({"y": np.array(got, dtype)}, {"y": np.array(want)}, tolerance).problems


def test_the_error_is_the_largest_one_over_the_largest_finite_value():
    verdict = judge({"y": np.array([1.5, -8, INF], F32)}, {"y": np.array([1, -8, INF])}, 0.1)
    assert verdict.deviations == {"y": (0.5 / 8, 0.1)}
    assert verdict.problems == []


def test_a_wrong_value_is_reported_with_its_place():
    (problem,) = problems_of([[1, 2], [3, 5]], [[1.0, 2.0], [3.0, 4.0]])
    assert "5.0 for 4.0 at [1, 1]" in problem


def test_the_default_tolerance_is_one_rounding_to_the_type_of_the_output():
    assert problems_of([1.0], [1 + 2.0**-8], BF16) == []
    assert problems_of([1.0], [1 + 2.0**-7], BF16)
    assert problems_of([1.0], [1 + 2.0**-8], F32)
    assert problems_of([2**60], [2**60 + 1], np.int64)


@pytest.mark.parametrize(("got", "want"), list(itertools.product([1.0, NAN, INF, -INF], repeat=2)))
def test_values_that_are_not_finite_must_match_in_kind(got, want):
    assert (problems_of([2.0, got], [2.0, want], tolerance=1e6) == []) == (str(got) == str(want))


def test_an_oracle_of_zeros_needs_zeros():
    assert problems_of([0.0, -0.0], [0.0, 0.0]) == []
    assert problems_of([0.0, 1e-20], [0.0, 0.0])


def test_empty_and_scalar_outputs_are_compared():
    assert problems_of([], []) == problems_of(2.0, 2.0) == []
    assert problems_of(2.0, 3.0)


def test_a_wrong_shape_or_a_missing_output_fails():
    assert "shape" in problems_of([[1.0]], [1.0])[0]
    assert judge({"y": np.ones(1)}, {"y": np.ones(1), "z": np.ones(1)}, None).problems
    assert judge({}, {}, None).problems


def test_a_failing_or_raising_case_does_not_stop_the_others(device):
    cases = [case_of(run) for run in (reverses_all_but_the_oracle, raises, sound)]
    wrong, raised, right = check_cases(cases, device=device)
    assert "64 of 64 values are off" in wrong.problems[0]
    assert "a planted fault" in raised.problems[0]
    assert right.problems == []


def test_the_oracle_and_each_run_get_their_own_copy_of_the_inputs(device):
    def rotates(x):
        copy(x[1:], out=x[:-1])
        return {"x": x}

    assert check_case(case_of(rotates), device=device).problems == []


def test_draws_are_repeatable_and_within_their_bounds():
    first, second = (HostDraw("name").uniform((4096,), BF16, 0.8, 1.0).astype(F64) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert 0.8 <= first.min() < first.max() < 1.0
    assert set(HostDraw("name").uniform((256,), I32, -1, 2)) == {-1, 0, 1}


@pytest.mark.cuda
def test_a_case_runs_twice_on_each_back_end_with_all_sms_and_with_two():
    card, seen = device_info(), []

    def spy(x):
        target = current_target(card)
        seen.append((target.backend, target.sm_count))
        return copy(x)

    assert check_case(only_on_the_gpu(spy)).problems == []
    assert sorted(seen) == sorted(2 * list(itertools.product(backends(card.arch), (2, card.sm_count))))


@pytest.mark.cuda
def test_an_unwritten_output_is_caught():
    def skips_the_last(x):
        y = libraries.cupy().ndarray(x.shape, x.dtype)
        copy(x[:-1], out=y[:-1])
        return y

    assert "is nan for" in check_case(only_on_the_gpu(skips_the_last)).problems[0]


@pytest.mark.cuda
@pytest.mark.parametrize(("offset", "side"), [(-1, "before"), (64 * 4, "after")])
@pytest.mark.parametrize("victim", ["input", "output"])
def test_a_write_beside_an_array_is_caught(victim, offset, side):
    def strays(x):
        y = copy(x)
        ((x if victim == "input" else y).data + offset).memset_async(0, 1)
        return y

    problem = check_case(only_on_the_gpu(strays)).problems[0]
    assert f"guard band overwritten: 1 bytes, from 0 to 0 {side}" in problem


@pytest.mark.cuda
def test_copying_one_guard_band_onto_another_is_caught():
    def overruns_both(x):
        y = copy(x)
        y.data.copy_from_device_async(x.data, x.nbytes + 4)
        return y

    assert "guard band overwritten: 4 bytes" in check_case(only_on_the_gpu(overruns_both)).problems[0]


@pytest.mark.cuda
def test_bits_that_change_between_runs_are_caught():
    runs = itertools.count()

    def wavers(x):
        y = copy(x)
        y.data.memset_async(next(runs) % 2, 1)  # The lowest byte of a float: within the tolerance.
        return y

    case = only_on_the_gpu(wavers)
    assert "different bits" in check_case(case).problems[0]
    assert check_case(dataclasses.replace(case, unrepeatable=["y"])).problems == []


@pytest.mark.cuda
def test_a_large_draw_repeats_its_pattern_and_any_view_of_it_downloads():
    shape = (5, 700, 700)
    pattern = HostDraw("name").normal((raw.PATTERN_LENGTH,), BF16)
    expected, drawn = np.resize(pattern, shape), TiledDraw("name", "cuda:0").normal(shape, BF16)
    for index in (..., np.s_[::-2, :3], np.s_[1, ::-1, 5::7], np.s_[:, :0]):
        np.testing.assert_array_equal(raw.download_view(drawn[index]).view("u2"), expected[index].view("u2"))


@pytest.mark.cuda
def test_a_benchmark_is_timed_beside_a_copy_and_the_timed_call_is_checked():
    length = 1 << 24

    def benchmark(timed):
        def sample(inputs, outputs):
            return {"x": inputs["x"][-99:]}, {"y": outputs["y"][-99:]}

        return Benchmark(case_of(sound, length), sample, nbytes=8 * length, timed=timed)

    wrong, raised, right = run_benchmarks(
        [benchmark(lambda x: lambda: sound(x[::-1])), benchmark(raises), benchmark(None)]
    )
    assert "values are off" in wrong.problems[0]
    assert "a planted fault" in raised.problems[0]
    assert raised.measurement is None
    assert right.problems == []
    assert right.share == right.copy.ms / right.measurement.ms
    assert 0.3 < right.share < 1.5


def test_many_small_errors_fail_the_rms_limit():
    def biased(x):
        return {"y": x if x.dtype == F64 else x + 0.02}

    case = replace(case_of(biased), tolerance=0.05)
    assert check_case(replace(case, rms_tolerance=0.05), device="cpu").problems == []
    (problem,) = check_case(replace(case, rms_tolerance=0.005), device="cpu").problems
    assert "y: the RMS error is 0.0" in problem


@pytest.mark.cuda
def test_a_wrong_number_of_launches_fails():
    assert check_case(replace(case_of(sound), launches=1)).problems == []
    (problem,) = check_case(replace(case_of(sound), launches=2)).problems
    assert "there were 1 launches, and there should be 2" in problem

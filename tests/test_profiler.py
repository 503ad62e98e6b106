"""measure, compare and trace."""

import sys
import time

import numpy as np
import pytest

import cuspear as cs
from cuspear.dtypes import F32
from cuspear.ops.dispatch import copy
from cuspear.profiler import Measurement, ceilings, compare, measure, timing, trace
from cuspear.runtime import memory


def test_a_sleep_is_timed_by_the_clock_of_the_host():
    measured = measure(time.sleep, 0.005, flops=10**9, nbytes=10**6)
    assert measured.device == "cpu"
    assert 5 <= measured.ms < 50
    assert measured.tflops == pytest.approx(1 / measured.ms)
    assert measured.gbps == pytest.approx(1 / measured.ms)
    assert "TFLOP/s" in str(measured)


def test_slow_first_calls_and_outliers_do_not_move_the_result():
    delays = iter([0.1, 0, 0, 0.1])
    assert measure(lambda: time.sleep(next(delays, 0))).ms < 10


def test_the_number_of_repeats_is_bounded_on_both_sides():
    assert measure(lambda: None).repeats <= timing.MAX_ROUNDS
    assert measure(time.sleep, 0.05).repeats == timing.MIN_ROUNDS


@pytest.mark.parametrize(
    ("flops", "nbytes", "bottleneck", "share"),
    [(8e8, 1e5, "compute", 0.8), (1e8, 5e5, "memory", 0.5), (0, 5e5, "memory", 0.5), (0, 0, None, None)],
)
def test_the_bottleneck_is_the_nearer_ceiling(monkeypatch, flops, nbytes, bottleneck, share):
    monkeypatch.setattr(ceilings, "bytes_per_second", lambda device: 1e9)
    monkeypatch.setattr(ceilings, "flops_per_second", (lambda device: 1e12) if flops else None)
    measured = Measurement(ms=1, spread_ms=0, host_ms=1, repeats=5, device="cpu", flops=flops, nbytes=nbytes)
    assert (measured.bottleneck, measured.share) == (bottleneck, pytest.approx(share))


def test_the_measured_ceilings_tell_a_product_from_a_copy(device):
    x = cs.randn((256, 256), device=device)
    assert measure(copy, x, flops=x.size, nbytes=2 * x.nbytes).bottleneck == "memory"
    assert measure(copy, x, flops=10**12, nbytes=2 * x.nbytes).bottleneck == "compute"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: measure(np.ones(3)), TypeError, "measure: fn must be callable, got ndarray"),
        (lambda: measure(pytest.fail, flops=-1), ValueError, "flops must be at least 0"),
        (lambda: measure(pytest.fail, nbytes="1"), TypeError, "nbytes must be a real number"),
        (lambda: measure(pytest.fail, device="gpu"), ValueError, "device must be"),
        (lambda: compare({}), ValueError, "at least one"),
        (lambda: compare([pytest.fail]), TypeError, "map names to functions"),
        (lambda: compare({"good": pytest.fail, "bad": 3}), TypeError, "compare: bad must be callable"),
    ],
)
def test_bad_arguments_are_refused_before_any_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_contestants_take_turns_in_shuffled_rounds():
    order = []
    compare({name: lambda log, name=name: log.append(name) for name in "abc"}, order)
    rounds = [tuple(order[start : start + 3]) for start in range(0, len(order), 3)]
    assert all(sorted(turns) == ["a", "b", "c"] for turns in rounds)
    assert len(set(rounds)) > 1


@pytest.fixture(scope="module")
def comparison():
    return compare({"[bold]slow": lambda: time.sleep(0.02), "$quick^$": lambda: None}, nbytes=10**6)


def test_a_comparison_prints_as_a_table_with_names_as_given(comparison):
    assert comparison["[bold]slow"].ms > comparison["$quick^$"].ms
    _, slow, quick = str(comparison).splitlines()
    assert "[bold]slow" in slow
    assert "GB/s" in slow
    assert " 1.00x" in quick


def test_a_comparison_plots_a_bar_for_each_time(comparison, tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    figure = comparison.plot()
    figure.savefig(tmp_path / "times.png")
    assert [bar.get_width() for bar in figure.axes[0].patches] == [m.ms for m in comparison.values()]


def test_plotting_without_matplotlib_names_the_extra(comparison, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        comparison.plot()


def test_work_on_the_cpu_leaves_a_trace_empty():
    with trace() as launches:
        copy(np.ones(4))
    assert launches == []


@pytest.mark.cuda
def test_gpu_work_is_recognised_by_its_launches_or_its_arrays():
    x = memory.zeros((1024,), F32, "cuda:0")

    def returns_nothing():
        copy(x)

    assert measure(returns_nothing).device == "cuda:0"
    assert measure(lambda: {"x": x}).device == "cuda:0"
    assert measure(copy, np.ones(4)).device == "cpu"


@pytest.mark.cuda
def test_the_time_of_the_host_is_not_counted_as_that_of_the_gpu():
    x = memory.zeros((1024,), F32, "cuda:0")

    def dawdles():
        copy(x)
        time.sleep(0.001)
        copy(x)

    measured = measure(dawdles)
    assert measured.host_ms > 1
    assert measured.ms < 0.1


@pytest.mark.cuda
def test_a_trace_lists_the_launches_of_its_block_but_not_those_of_a_capture():
    x = memory.zeros((1 << 20,), F32, "cuda:0")
    with trace() as launches:
        copy(x)
        cs.capture(lambda: copy(x))
    copy(x)
    (launch,) = launches
    assert launch.name.startswith("array::copy<To=float")
    assert (launch.grid, launch.block, launch.shared_bytes) == ((1024, 1, 1), (256, 1, 1), 0)
    assert launch.registers > 0
    assert launch.ms > 0
    assert "registers" in repr(launch)

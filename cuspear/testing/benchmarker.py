"""Timing benchmarks beside their ceilings, and checking the outputs of the very calls that are timed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cuspear.profiler import Measurement, ceilings, compare, measure
from cuspear.profiler.timing import Call
from cuspear.runtime import raw
from cuspear.runtime.devices import device_info
from cuspear.runtime.guards import GuardedMemory
from cuspear.runtime.target import current_target
from cuspear.testing.case import Benchmark, Inputs, Outputs
from cuspear.testing.compilation import compile_kernels
from cuspear.testing.draws import TiledDraw
from cuspear.testing.oracle import Verdict, expected_outputs, explain, judge_case, on_host
from cuspear.testing.workers import ORACLE_THREADS, Track, thread_pool, untracked

Sample = tuple[Inputs, Outputs]


@dataclass
class BenchmarkReport:
    name: str
    verdict: Verdict = field(default_factory=Verdict)
    measurement: Measurement | None = None  # None if it could not run.
    # The fraction reached of the speed of `copy` if there is one, and else of the tensor cores'.
    share: float | None = None
    copy: Measurement | None = None  # For memory-bound work: a copy of as many bytes, interleaved with it.

    @property
    def problems(self) -> list[str]:
        """Empty if it ran and its output was right."""
        return self.verdict.problems


def run_benchmarks(
    benchmarks: Sequence[Benchmark], *, device: str = "cuda", track: Track = untracked
) -> list[BenchmarkReport]:
    """A report for each benchmark, run under this thread's back end and pinned choices."""
    card = device_info(device)
    target = current_target(card)
    unbuilt = compile_kernels(benchmarks, [target], track).problems
    reports = [BenchmarkReport(benchmark.case.name) for benchmark in benchmarks]
    samples: dict[int, Sample] = {}
    with raw.using_device(card.device):
        for index, benchmark in enumerate(track(benchmarks, "Timing")):
            if (index, target) in unbuilt:
                reports[index].problems.append(unbuilt[index, target])
                continue
            try:
                call, samples[index] = _first_call(benchmark, reports[index], card.device)
                _time(call, benchmark, reports[index], card.device)
            except Exception as error:
                reports[index].problems.append(explain(error))

    # The oracles come last, because they would disturb the host's timing.
    with thread_pool(ORACLE_THREADS) as pool:
        checks = [(reports[i], pool.submit(_check, benchmarks[i], *sample)) for i, sample in samples.items()]
        for report, check in track(checks, "Checking"):
            report.verdict.deviations.update(check.result().deviations)
            report.problems.extend(check.result().problems)
    return reports


def run_variants(variants: Sequence[Benchmark], *, device: str = "cuda") -> list[BenchmarkReport]:
    """A report for each of several ways to do one piece of work. They take turns on the first one's inputs.

    The calls must not update their inputs.
    """
    first, device = variants[0], device_info(device).device
    reports = [BenchmarkReport(variant.case.name) for variant in variants]
    calls = {}
    with raw.using_device(device):
        try:
            inputs = first.case.inputs(TiledDraw(first.case.name, device))
            sampled_inputs = None
            for index, (variant, report) in enumerate(zip(variants, reports, strict=True)):
                guarded, call = GuardedMemory(), variant.timed_call(inputs)
                with guarded.allocating():
                    input_views, output_views = variant.sample(inputs, call())
                sampled_inputs = sampled_inputs or on_host(input_views)
                report.verdict = _check(variant, sampled_inputs, on_host(output_views))
                report.problems.extend(guarded.breaches())
                calls[str(index)] = call
            measured = compare(calls, flops=first.flops, nbytes=first.nbytes, device=device)
            for report, measurement in zip(reports, measured.values(), strict=True):
                report.measurement = measurement
        except Exception as error:
            for report in reports:
                report.problems.append(explain(error))
    return reports


def _first_call(benchmark: Benchmark, report: BenchmarkReport, device: str) -> tuple[Call, Sample]:
    guarded = GuardedMemory()
    with guarded.allocating():
        inputs = benchmark.case.inputs(TiledDraw(benchmark.case.name, device))
        originals = {name: raw.clone(array) for name, array in inputs.items()}  # The call may update a state.
        call = benchmark.timed_call(inputs)
        outputs = call()
    report.problems.extend(guarded.breaches())
    sampled_inputs, sampled_outputs = benchmark.sample(originals, outputs)
    return call, (on_host(sampled_inputs), on_host(sampled_outputs))


def _time(call: Call, benchmark: Benchmark, report: BenchmarkReport, device: str) -> None:
    flops, nbytes = benchmark.flops, benchmark.nbytes
    if ceilings.bottleneck(flops, nbytes, device) == ceilings.MEMORY:
        contestants = {"benchmark": call, "copy": ceilings.copy_call(nbytes, device)}
        report.measurement, report.copy = compare(
            contestants, flops=flops, nbytes=nbytes, device=device
        ).values()
        report.share = report.copy.ms / report.measurement.ms
    else:
        report.measurement = measure(call, flops=flops, nbytes=nbytes, device=device)
        report.share = report.measurement.share


def _check(benchmark: Benchmark, inputs: Inputs, outputs: Outputs) -> Verdict:
    try:
        expected = expected_outputs(benchmark.case, inputs)
        if benchmark.timed:
            expected = {name: value for name, value in expected.items() if name in outputs}
        return judge_case(benchmark.case, outputs, expected)
    except Exception as error:
        return Verdict(problems=[explain(error)])

"""Timing cuspear beside its peers, which PyTorch reaches. A script lists its `Row`s and calls `main`.

All contestants read the same memory, shared by DLPack, and take turns on the default stream with L2 flushed.
The output of the last timed call is compared, in full, with a float64 reference. Work that updates a state
is the exception: each contestant has its own copy of the inputs, and its first call is compared.
"""

import contextlib
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import torch

import cuspear as cs
from cuspear.cli import options, output
from cuspear.cli.bench import required_gpu
from cuspear.profiler import Measurement, ceilings
from cuspear.runtime import raw
from cuspear.runtime.target import current_target
from cuspear.testing.case import ROUNDED_ONCE, Benchmark, Inputs, Outputs
from cuspear.testing.compilation import compile_kernels
from cuspear.testing.draws import TiledDraw
from cuspear.testing.oracle import Deviation, Verdict, explain
from cuspear.testing.workers import thread_pool

OURS, COPY = "cuspear", "copy"
PEER_TOLERANCE = 2.0**-4  # Only to show that a peer does the same work.

Tensors = torch.Tensor | Sequence[torch.Tensor]  # Several are in the order of cuspear's outputs.


@dataclass(frozen=True)
class Mean:
    """A target for the geometric mean of the ratios of several rows."""

    name: str
    least_ratio: float


@dataclass(frozen=True)
class Row:
    """One piece of work. Its ratio is the fastest peer's time over cuspear's, so above 1 is a win."""

    benchmark: Benchmark
    # Each takes the inputs by keyword, as tensors, and returns the call to time.
    peers: Mapping[str, Callable[..., Callable[[], Tensors]]]
    reference: Callable[..., Tensors]  # Takes the inputs by keyword, the floating ones in float64.
    least_ratio: float | None = None
    most_us: float | None = None
    mean: Mean | None = None
    backend: str | None = None
    on_host: bool = False  # Compare the time to queue a repeated call, and not the GPU's time.
    updates_state: bool = False
    steps: int = 1  # In one call. Times are shown for each.
    least_of_copy: float | None = None  # A target for the speed, as a share of a copy of as many bytes.
    is_model: bool = False  # Its weights are on the GPU, so its kernels cannot be found by a dry run.

    @property
    def name(self) -> str:
        traits = [self.backend, "host time" if self.on_host else None]
        return ", ".join(filter(None, [self.benchmark.case.name, *traits]))

    def using_backend(self) -> contextlib.AbstractContextManager[None]:
        return cs.backend(self.backend) if self.backend else contextlib.nullcontext()


@dataclass
class Report:
    row: Row
    verdict: Verdict = field(default_factory=Verdict)
    measurements: dict[str, Measurement] = field(default_factory=dict)  # Empty if the row could not run.
    peer_errors: dict[str, float] = field(default_factory=dict)
    rms_errors: dict[str, float] = field(default_factory=dict)  # Over the RMS value, if the case limits that.

    def us(self, contestant: str = OURS) -> float:
        measured = self.measurements[contestant]
        return 1e3 * (measured.host_ms if self.row.on_host else measured.ms) / self.row.steps

    @property
    def best_peer(self) -> str:
        return min(self.row.peers, key=self.us)

    @property
    def ratio(self) -> float:
        return self.us(self.best_peer) / self.us()

    @property
    def share_of_copy(self) -> float:
        return self.us(COPY) / self.us()

    @property
    def meets_target(self) -> bool:
        fast_enough = self.ratio >= (self.row.least_ratio or 0) and self.us() <= (
            self.row.most_us or math.inf
        )
        if self.row.least_of_copy:
            fast_enough &= self.share_of_copy >= self.row.least_of_copy
        return fast_enough and not self.verdict.problems


def main(
    rows: Sequence[Row],
    description: str | None,
    more: Callable[[str], Mapping[str, Any]] = lambda _: {},
    warming: Mapping[str, str] | None = None,
) -> None:
    """Run a script's command line. A wrong output makes it fail; a missed target is only reported.

    `more(device)` may print further results, and returns them for the JSON. `warming` holds environment
    variables for the processes of `--warm`.
    """

    @click.command(help=description, context_settings={"help_option_names": ["-h", "--help"]})
    @options.filter_option
    @options.json_option
    @click.option("--warm", is_flag=True, help="Only let the peers compile, in a process for each row.")
    @click.option("--warm-row", type=int, hidden=True)
    def command(text: str, json_path: Path | None, warm: bool, warm_row: int | None) -> None:
        chosen = [row for row in rows if text.lower() in row.name.lower()]
        if not chosen:
            raise click.ClickException(f"no row has {text!r} in its name")
        if warm:
            return _warm_in_processes([rows.index(row) for row in chosen], warming or {})
        device, reports = required_gpu(), []
        with torch.cuda.device(device):
            if warm_row is not None:
                return _warm(rows[warm_row], device)
            _compile(chosen, device)
            for row in chosen:
                reports.append(_run(row, device))
                _show_finished(reports[-1])
        means = _geometric_means(rows, reports)
        _show(reports, means, device)
        results = {
            "torch": torch.__version__,
            "rows": [_record(report) for report in reports],
            "means": [{**vars(mean), "ratio": ratio} for mean, ratio in means.items()],
            **more(device),
        }
        output.finish(not any(report.verdict.problems for report in reports), json_path, device, results)

    command()


def _compile(rows: Sequence[Row], device: str) -> None:
    """Fill the kernel cache in parallel. A kernel that does not compile fails again when its row runs."""
    with thread_pool() as pool:
        jobs = []
        for row in (row for row in rows if not row.is_model):
            with row.using_backend():
                jobs.append(
                    pool.submit(compile_kernels, [row.benchmark], [current_target(cs.device_info(device))])
                )
        # Meanwhile PyTorch starts cuBLAS, and the profiler compiles the kernel that flushes L2.
        ones = torch.ones(64, 64, device=device)
        cs.profiler.measure(torch.mm, ones, ones)
        for job in jobs:
            job.result()


def _warm_in_processes(indices: Sequence[int], variables: Mapping[str, str]) -> None:
    commands = [[sys.executable, sys.argv[0], "--warm-row", str(index)] for index in indices]
    processes = [subprocess.Popen(command, env={**os.environ, **variables}) for command in commands]
    if failures := sum(process.wait() != 0 for process in processes):
        raise click.ClickException(f"{failures} of {len(processes)} rows could not be warmed")


def _warm(row: Row, device: str) -> None:
    inputs = row.benchmark.case.inputs(TiledDraw(row.benchmark.case.name, device))
    for peer in row.peers.values():
        peer(**_as_tensors(inputs))()
    torch.cuda.synchronize()
    output.show(f"{row.name}: warm")


def _as_tensors(inputs: Inputs) -> dict[str, torch.Tensor]:
    return {name: torch.from_dlpack(array) for name, array in inputs.items()}


def _run(row: Row, device: str) -> Report:
    report, benchmark = Report(row), row.benchmark
    latest: dict[str, Any] = {}

    def keeping(name: str, call: Callable[[], Any]) -> Callable[[], None]:
        def timed() -> None:
            latest[name] = call()

        return timed

    def own_inputs() -> Inputs:
        return {name: raw.clone(array) for name, array in inputs.items()} if row.updates_state else inputs

    def check(results: dict[str, Any]) -> None:
        wide = {name: x.double() if x.is_floating_point() else x for name, x in _as_tensors(inputs).items()}
        _check(report, results.pop(OURS), results, _as_sequence(row.reference(**wide)))

    try:
        inputs = benchmark.case.inputs(TiledDraw(benchmark.case.name, device))
        with row.using_backend():
            calls = {OURS: benchmark.timed_call(own_inputs())}
            calls |= {name: peer(**_as_tensors(own_inputs())) for name, peer in row.peers.items()}
            if row.updates_state:
                check({name: call() for name, call in calls.items()})
            contestants = {name: keeping(name, call) for name, call in calls.items()}
            if row.least_of_copy:
                contestants[COPY] = ceilings.copy_call(benchmark.nbytes, device)
            report.measurements = cs.profiler.compare(
                contestants, flops=benchmark.flops, nbytes=benchmark.nbytes, device=device
            )
        if not row.updates_state:
            check(latest)
    except Exception as error:
        report.verdict.problems.append(explain(error))
    return report


def _check(
    report: Report, ours: Outputs, peers: dict[str, Tensors], expected: Sequence[torch.Tensor]
) -> None:
    case, verdict = report.row.benchmark.case, report.verdict
    for (name, got), want in zip(ours.items(), expected, strict=True):
        allowed = ROUNDED_ONCE[got.dtype] if case.tolerance is None else case.tolerance
        error = _error(torch.from_dlpack(got), want)
        verdict.deviations[name] = Deviation(error, allowed)
        if error > allowed:
            verdict.problems.append(f"{name} is off by {error:.2g} of its largest value, over {allowed:.2g}")
        if case.rms_tolerance is not None and math.isfinite(error):
            rms = report.rms_errors[name] = (
                (torch.from_dlpack(got).double() - want).norm() / want.norm()
            ).item()
            if rms > case.rms_tolerance:
                verdict.problems.append(
                    f"{name} has an RMS error of {rms:.2g}, over {case.rms_tolerance:.2g}"
                )
    for peer, results in peers.items():
        error = max(_error(*pair) for pair in zip(_as_sequence(results), expected, strict=True))
        if error > PEER_TOLERANCE:
            verdict.problems.append(f"the peer {peer} is off by {error:.2g} of the largest value")
        else:
            report.peer_errors[peer] = error


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest error over the largest value; infinite for a wrong shape or a NaN."""
    if got.shape != want.shape:
        return math.inf
    error = ((got.double() - want).abs_().max() / want.abs().max()).item()
    return math.inf if math.isnan(error) else error


def _as_sequence(tensors: Tensors) -> Sequence[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _geometric_means(rows: Sequence[Row], reports: Sequence[Report]) -> dict[Mean, float]:
    """Only those whose rows all ran and were right."""
    means = {}
    for mean in dict.fromkeys(row.mean for row in rows if row.mean):
        ratios = [
            report.ratio for report in reports if report.row.mean == mean and not report.verdict.problems
        ]
        if len(ratios) == sum(row.mean == mean for row in rows):
            means[mean] = statistics.geometric_mean(ratios)
    return means


def _show_finished(report: Report) -> None:
    """One line for a row, so that a run that is cut short has still told something."""
    times = [f"{name} {report.us(name):.2f} us" for name in report.measurements]
    errors = [f"RMS error of {name} {error:.2g}" for name, error in report.rms_errors.items()]
    output.show(f"{report.row.name}: {'; '.join([*times, *errors, *report.verdict.problems])}")


def _show(reports: Sequence[Report], means: Mapping[Mean, float], device: str) -> None:
    table = output.table(
        ["work", "fastest peer"], ["peer us", "us", "rate", "ratio", "target", "met", "error", "peer error"]
    )
    for report in reports:
        peer_error = report.peer_errors.get(report.best_peer) if report.measurements else None
        errors = output.error_cell(report.verdict), "" if peer_error is None else f"{peer_error:.1e}"
        table.add_row(report.row.name, *_timing_cells(report), *errors)
    for mean, ratio in means.items():
        met = "yes" if ratio >= mean.least_ratio else "NO"
        table.add_row(f"geometric mean, {mean.name}", *[""] * 4, f"{ratio:.3f}x", f"{mean.least_ratio}x", met)
    output.show(table)
    output.show_problems((r.row.name, problem) for r in reports for problem in r.verdict.problems)
    output.show(f"{cs.device_info(device).name}, PyTorch {torch.__version__}. Above 1x, cuspear is faster.")


def _timing_cells(report: Report) -> list[str]:
    if not report.measurements:
        return [""] * 7
    row, peer = report.row, report.best_peer
    rate = "" if row.on_host else next(iter(report.measurements[OURS].rates), "")
    target = ", ".join(f"{n}{unit}" for n, unit in [(row.least_ratio, "x"), (row.most_us, " us")] if n)
    if row.least_of_copy:
        target = f"{row.least_of_copy:.0%} of a copy (is {report.share_of_copy:.1%})"
    met = ("yes" if report.meets_target else "NO") if target else ""
    return [peer, f"{report.us(peer):.1f}", f"{report.us():.1f}", rate, f"{report.ratio:.3f}x", target, met]


def _record(report: Report) -> dict[str, Any]:
    row = report.row
    targets = {"least_ratio": row.least_ratio, "most_us": row.most_us, "least_of_copy": row.least_of_copy}
    record = {"name": row.name, "steps": row.steps, **targets}
    if report.measurements:
        times = {
            name: {
                "us": 1e3 * m.ms,
                "spread_us": 1e3 * m.spread_ms,
                "host_us": 1e3 * m.host_ms,
                "tflops": m.tflops,
            }
            for name, m in report.measurements.items()
        }
        record |= {
            "ratio": report.ratio,
            "best_peer": report.best_peer,
            "meets_target": report.meets_target,
            "contestants": times,
            "peer_errors": report.peer_errors,
            "rms_errors": report.rms_errors,
        }
    return record | output.verdict_record(report.verdict)

"""The command line and the tables of a comparison with peers. A script lists its `Row`s and calls `main`."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import torch
from contest import OURS, Mean, Report, Row, as_tensors, run_row

import cuspear as cs
from cuspear.cli import options, output
from cuspear.cli.bench import required_gpu
from cuspear.runtime.target import current_target
from cuspear.testing.compilation import compile_kernels
from cuspear.testing.draws import TiledDraw
from cuspear.testing.workers import thread_pool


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
                reports.append(run_row(row, device))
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
        peer(**as_tensors(inputs))()
    torch.cuda.synchronize()
    output.show(f"{row.name}: warm")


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

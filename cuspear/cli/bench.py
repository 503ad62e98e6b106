"""`cuspear bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from cuspear.cli import options, output
from cuspear.runtime.devices import CPU, device_info
from cuspear.testing.benchmarker import BenchmarkReport, run_benchmarks
from cuspear.testing.case import Benchmark, Family
from cuspear.testing.families import FAMILIES


class BenchCommand(click.Command):
    """Hands `bench FAMILY ...` to that family's own command, if it has one and is the only family named."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.own_commands: dict[str, click.Command] = {}

    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        several = len(args) > 1 and args[0] in FAMILIES and any(arg in FAMILIES for arg in args[1:])
        if args and args[0] in self.own_commands and not several:
            return self.own_commands[args[0]].make_context(
                f"{info_name} {args[0]}", args[1:], parent, **extra
            )
        return super().make_context(info_name, args, parent, **extra)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.own_commands:
            with formatter.section("With options of their own"):
                formatter.write_dl(
                    [(name, c.get_short_help_str(70)) for name, c in self.own_commands.items()]
                )


@click.command(cls=BenchCommand)
@options.families_argument
@options.filter_option
@options.backend_option
@options.json_option
def bench(families: Sequence[Family], text: str, backend: str | None, json_path: Path | None) -> None:
    """Time the kernels, and check the outputs that were timed.

    A time is the median with L2 flushed. Its share is of the speed of a device copy of as many bytes, or of
    the measured bf16 tensor-core rate. The host's time is that of queuing a repeated call.
    """
    run_and_report(options.select(families, lambda family: family.benchmarks, text), backend, json_path)


def required_gpu() -> str:
    """The GPU to time."""
    device = options.chosen_device()
    if device == CPU:
        raise click.ClickException(f"bench needs a GPU: {options.why_no_gpu()}")
    return device


def check_fits(subject: str, nbytes: int, device: str) -> None:
    """Refuse work that the GPU cannot hold. `subject` ends in its verb, such as "the matrices take"."""
    if nbytes > (available := device_info(device).memory_bytes):
        raise click.ClickException(
            f"{subject} {nbytes / 2**30:.0f} GiB, and the GPU has {available / 2**30:.0f} GiB"
        )


def show_failures(reports: Sequence[BenchmarkReport]) -> None:
    output.show_problems((report.name, problem) for report in reports for problem in report.problems)


def run_and_report(
    rows: Sequence[tuple[str, Benchmark]], backend: str | None, json_path: Path | None
) -> None:
    """Time each (family name, benchmark), print the table and write the JSON."""
    device = required_gpu()
    passed, results = run_and_show(rows, backend, device)
    output.finish(passed, json_path, device, results)


def run_and_show(
    rows: Sequence[tuple[str, Benchmark]], backend: str | None, device: str
) -> tuple[bool, dict[str, Any]]:
    """Time the rows and print their table. Returns whether all passed, and the results for JSON."""
    family_names, benchmarks = zip(*rows, strict=True)
    with options.using_backend(backend, device) as target:
        reports = run_benchmarks(benchmarks, device=device, track=output.track)

    table = output.table(["benchmark"], ["us", "rate", "share", "host us", "error"])
    for report in reports:
        table.add_row(report.name, *_timing_cells(report), output.error_cell(report.verdict))
    output.show(table)
    show_failures(reports)
    output.show_card(device, target.backend)
    records = [
        {"family": name, **benchmark_record(report)}
        for name, report in zip(family_names, reports, strict=True)
    ]
    passed = not any(report.problems for report in reports)
    return passed, {"backend": target.backend, "benchmarks": records}


def _timing_cells(report: BenchmarkReport) -> list[str]:
    if not (measured := report.measurement):
        return [""] * 4
    rate = share = ""
    if report.share is not None:
        rate = measured.rates[-1 if report.copy else 0]
        share = f"{report.share:.0%} {'copy' if report.copy else 'tensor'}"
    return [f"{measured.ms * 1e3:.1f}", rate, share, f"{measured.host_ms * 1e3:.1f}"]


def benchmark_record(report: BenchmarkReport) -> dict[str, Any]:
    record = {"name": report.name, **output.verdict_record(report.verdict)}
    if measured := report.measurement:
        record |= {
            "us": measured.ms * 1e3,
            "spread_us": measured.spread_ms * 1e3,
            "host_us": measured.host_ms * 1e3,
            "tflops": measured.tflops,
            "gbps": measured.gbps,
            "bottleneck": measured.bottleneck,
            "share": report.share,
            "copy_us": report.copy and report.copy.ms * 1e3,
        }
    return record

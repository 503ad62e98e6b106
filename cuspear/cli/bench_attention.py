"""`cuspear bench attention` and `cuspear bench sam`."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from cuspear.cli import options, output
from cuspear.cli.bench import (
    benchmark_record,
    check_fits,
    required_gpu,
    run_and_report,
    run_and_show,
    show_failures,
)
from cuspear.dtypes import F32, Shape
from cuspear.ops.attention import MAX_HEAD_DIM
from cuspear.runtime.target import Target
from cuspear.testing.attention_ladder import rungs_up_to
from cuspear.testing.benchmarker import BenchmarkReport, run_variants
from cuspear.testing.case import Family
from cuspear.testing.families import attention, sam
from cuspear.testing.families.attention import Size
from cuspear.testing.footprint import Footprint, footprint

LADDER_SIZE = (2, 8, 2048, 64)
SAM_SIZE = (12, 64, 64, 64)  # The global attention of SAM ViT-B.
LONG_SIZES = [Size(1, 16, 16, length, length, 128) for length in (32768, 65536, 131072)]
MIB = 2**20

Results = dict[str, Any]


def _size_option(form: str, default: Shape) -> Callable[..., Any]:
    """An option of four sides, the last of which is the head dim."""
    example = "x".join(map(str, default))

    def parse(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Shape | None:
        if text is None:
            return None
        if not (match := re.fullmatch("x".join(["([1-9][0-9]{0,8})"] * 4), text.lower())):
            raise click.ClickException(
                f"--size must be {form}, each at least 1, such as {example}, got {text!r}"
            )
        if int(match[4]) > MAX_HEAD_DIM:
            raise click.ClickException(
                f"the head dim of --size must be at most {MAX_HEAD_DIM}, got {match[4]}"
            )
        return tuple(map(int, match.groups()))

    return click.option(
        "--size", metavar=form, callback=parse, help=f"Compare only this. Default: {example}."
    )


@click.command()
@_size_option("BxHxTxD", LADDER_SIZE)
@click.option("--causal/--full", "is_causal", default=True, help="The ladder's mask. Default: causal.")
@options.filter_option
@options.backend_option
@options.json_option
def attention_command(
    size: Shape | None, is_causal: bool, text: str, backend: str | None, json_path: Path | None
) -> None:
    """Time each rung from naive to flash attention, with its memory.

    The memory of long sequences and the family's benchmarks follow. -k runs only benchmarks.
    """

    def ladder(device: str, target: Target) -> tuple[Sequence[BenchmarkReport], Results]:
        batch, heads, length, dim = size or LADDER_SIZE
        work, rungs = Size(batch, heads, heads, length, length, dim), rungs_up_to(target.backend)
        _check_scores_fit(work, device)
        reports = run_variants([rung.benchmark(work, is_causal) for rung in rungs], device=device)
        output.show(f"{'Causal' if is_causal else 'Full'} attention, bfloat16, {work}:")
        records = _show_variants(reports, [rung.footprint(work, is_causal, target) for rung in rungs])
        return reports, {"size": work._asdict(), "ladder": records} | ({} if size else show_growth(target))

    _run(attention.FAMILY, ladder, size, text, backend, json_path)


@click.command()
@_size_option("HxGHxGWxD", SAM_SIZE)
@options.filter_option
@options.backend_option
@options.json_option
def sam_command(size: Shape | None, text: str, backend: str | None, json_path: Path | None) -> None:
    """Time SAM's attention, dense against flash.

    A size is heads, the grid's rows and columns, and the head dim. The family's benchmarks follow. -k runs
    only those.
    """

    def dense_and_flash(device: str, target: Target) -> tuple[Sequence[BenchmarkReport], Results]:
        heads, height, width, dim = size or SAM_SIZE
        buffer_bytes = _check_scores_fit(Size(1, heads, heads, height * width, height * width, dim), device)
        variants = [sam.benchmark(method, (height, width), 1, heads, dim) for method in ("dense", "flash")]
        dense, flash = reports = run_variants(variants, device=device)
        records = _show_variants(reports, [footprint(variant.case, target) for variant in variants])
        ratio = _speedup(dense, flash)
        if ratio:
            output.show(f"Dense takes {ratio:.1f}x as long as flash.")
        output.show(f"The dense buffer of scores is {buffer_bytes / 1e6:.4g} MB; flash has none.\n")
        return reports, {"methods": records, "ratio": ratio, "dense_buffer_bytes": buffer_bytes}

    _run(sam.FAMILY, dense_and_flash, size, text, backend, json_path)


def show_growth(target: Target) -> Results:
    """Print how each rung's memory grows with length. It is read from the plans; nothing runs."""
    scratch = {
        rung.name: {size.keys: rung.footprint(size, True, target).scratch for size in LONG_SIZES}
        for rung in rungs_up_to(target.backend)
    }
    output.show(f"MiB beyond inputs and output, as planned for causal {LONG_SIZES[-1]} and shorter:")
    table = output.table(["length"], [str(size.keys) for size in LONG_SIZES])
    for name, by_length in scratch.items():
        table.add_row(name, *(f"{nbytes / MIB:,.1f}" for nbytes in by_length.values()))
    output.show(table)
    output.show("")
    return {"scratch_bytes_by_length": scratch}


def _run(
    family: Family,
    compare: Callable[[str, Target], tuple[Sequence[BenchmarkReport], Results]],
    size: Shape | None,
    text: str,
    backend: str | None,
    json_path: Path | None,
) -> None:
    if size and text:
        raise click.ClickException("-k picks among the family's benchmarks, which --size leaves out")
    rows = options.select([family], lambda family: family.benchmarks, text)
    if text:
        run_and_report(rows, backend, json_path)
        return
    device = required_gpu()
    with options.using_backend(backend, device) as target:
        reports, results = compare(device, target)
    if size:
        output.show_card(device, target.backend)
    passed, others = (True, {"backend": target.backend}) if size else run_and_show(rows, backend, device)
    output.finish(passed and not any(r.problems for r in reports), json_path, device, results | others)


def _check_scores_fit(size: Size, device: str) -> int:
    """The bytes of all the scores."""
    nbytes = size.batch * size.heads * size.queries * size.keys * F32.itemsize
    check_fits(f"with its scores stored, {size} takes", nbytes + size.nbytes(), device)
    return nbytes


def _speedup(baseline: BenchmarkReport, other: BenchmarkReport) -> float | None:
    if baseline.problems or other.problems or not (baseline.measurement and other.measurement):
        return None
    return baseline.measurement.ms / other.measurement.ms


def _show_variants(reports: Sequence[BenchmarkReport], footprints: Sequence[Footprint]) -> list[Results]:
    table = output.table([""], ["us", "TFLOP/s", "speed-up", "peak MiB", "scratch MiB", "error"])
    records = []
    for report, memory in zip(reports, footprints, strict=True):
        measured, speedup = report.measurement, _speedup(reports[0], report)
        times = [f"{measured.ms * 1e3:.1f}", f"{measured.tflops:.4g}"] if measured else ["", ""]
        sizes = [f"{nbytes / MIB:.1f}" for nbytes in memory]
        gain = f"{speedup:.1f}x" if speedup else ""
        table.add_row(report.name, *times, gain, *sizes, output.error_cell(report.verdict))
        records.append(
            benchmark_record(report) | {"peak_bytes": memory.peak, "scratch_bytes": memory.scratch}
        )
    output.show(table)
    show_failures(reports)
    output.show("")
    return records

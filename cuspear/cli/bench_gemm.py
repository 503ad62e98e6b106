"""`cuspear bench gemm`."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from cuspear.cli import options, output
from cuspear.cli.bench import benchmark_record, check_fits, required_gpu, run_and_report, show_failures
from cuspear.dtypes import BF16, F16, F32, I8
from cuspear.kernels.gemm.planner import MAX_SIDE
from cuspear.kernels.gemm.tile import Tile
from cuspear.testing.benchmarker import BenchmarkReport, run_variants
from cuspear.testing.compilation import compile_kernels
from cuspear.testing.families.gemm import FAMILY, LAYOUTS, MAIN_SIZES, Size
from cuspear.testing.gemm_sweep import Work

DTYPES = {"bf16": BF16, "fp16": F16, "fp32": F32, "tf32": F32, "int8": I8}


def _sizes(_context: click.Context, _parameter: click.Parameter, given: Sequence[str]) -> list[Size]:
    return [_size(text) for text in given]


def _size(text: str) -> Size:
    match = re.fullmatch("x".join(["([0-9]{1,20})"] * 3), text.lower())
    if not match:
        raise click.ClickException(f"--size must be MxNxK, such as 4096x3072x768, got {text!r}")
    m, n, k = map(int, match.groups())
    if not all(1 <= side <= MAX_SIDE for side in (m, n, k)):
        raise click.ClickException(f"each side of --size must be from 1 to {MAX_SIDE}, got {text}")
    return m, n, k


@click.command()
@click.option("--size", "sizes", multiple=True, metavar="MxNxK", callback=_sizes, help="Default: nine sizes.")
@click.option("--dtype", "dtypes", multiple=True, type=click.Choice(list(DTYPES)), help="Default: bf16.")
@click.option(
    "--layout", "layouts", multiple=True, type=click.Choice(LAYOUTS), help="Default: nt, which is a @ b.T."
)
@click.option("--fp32-out", is_flag=True, help="Give 16-bit operands a float32 result.")
@click.option("--sweep", is_flag=True, help="Time each candidate tile, to compare the plan's with the best.")
@options.filter_option
@options.backend_option
@options.json_option
def gemm_command(
    sizes: Sequence[Size],
    dtypes: Sequence[str],
    layouts: Sequence[str],
    fp32_out: bool,
    sweep: bool,
    text: str,
    backend: str | None,
    json_path: Path | None,
) -> None:
    """Time matrix products of any size and type, or sweep their tiles.

    --size, --dtype and --layout can be repeated, and every combination runs. With none of the first five
    options, the family's own benchmarks run.
    """
    if not (sizes or dtypes or layouts or fp32_out or sweep):
        run_and_report(options.select([FAMILY], lambda family: family.benchmarks, text), backend, json_path)
        return

    works = {
        Work(size, DTYPES[name], layout, fp32_out and DTYPES[name].itemsize == 2, name == "tf32"): None
        for size, name, layout in itertools.product(
            sizes or MAIN_SIZES, dtypes or ["bf16"], layouts or ["nt"]
        )
    }
    by_benchmark = {work.benchmark: work for work in works}
    rows = options.select([FAMILY], lambda _: list(by_benchmark), text)
    device = required_gpu()
    for _, benchmark in rows:
        check_fits(f"the matrices of {benchmark.case.name} take", benchmark.nbytes, device)
    if sweep:
        _sweep([by_benchmark[benchmark] for _, benchmark in rows], device, backend, json_path)
    else:
        run_and_report(rows, backend, json_path)


def _sweep(works: Sequence[Work], device: str, backend: str | None, json_path: Path | None) -> None:
    records, everything = [], []
    with options.using_backend(backend, device) as target:
        variants = {work: work.on_each_tile(target) for work in works}
        compile_kernels([b for tiles in variants.values() for b in tiles.values()], [target], output.track)
        for work in output.track(works, "Timing"):
            reports = run_variants(list(variants[work].values()), device=device)
            by_tile = dict(zip(variants[work], reports, strict=True))
            records.append(_sweep_record(work.benchmark.case.name, by_tile, work.planned_tile(target)))
            everything += reports

    _show_sweep(records)
    show_failures(everything)
    output.show_card(device, target.backend)
    passed = not any(report.problems for report in everything)
    output.finish(passed, json_path, device, {"backend": target.backend, "sweeps": records})


def _sweep_record(name: str, reports: Mapping[Tile, BenchmarkReport], planned: Tile) -> dict[str, Any]:
    """A tile that failed has no part in the ranking, however fast it was."""
    ms = {tile: r.measurement.ms for tile, r in reports.items() if r.measurement and not r.problems}
    best = min(ms, key=ms.__getitem__, default=None)
    tiles = [
        {
            **benchmark_record(report),
            "name": str(tile),
            "tile": asdict(tile),
            "over_best": ms[tile] / ms[best] if best and tile in ms else None,
        }
        for tile, report in sorted(reports.items(), key=lambda item: (item[0] not in ms, ms.get(item[0], 0)))
    ]
    return {"name": name, "planned": str(planned), "best": best and str(best), "tiles": tiles}


def _show_sweep(records: Sequence[Mapping[str, Any]]) -> None:
    table = output.table(["product", "tile", ""], ["us", "TFLOP/s", "over best"])
    for record in records:
        for index, tile in enumerate(record["tiles"]):
            marks = ", ".join(mark for mark in ("best", "planned") if record[mark] == tile["name"])
            cells = ["", "", "FAILED"]
            if tile["passed"]:
                cells = [f"{tile['us']:.1f}", f"{tile['tflops']:.4g}", f"{tile['over_best']:.3f}x"]
            table.add_row("" if index else record["name"], tile["name"], marks, *cells)
        table.add_section()
    output.show(table)

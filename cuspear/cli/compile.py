"""`cuspear compile`."""

from collections.abc import Sequence

import click

from cuspear.cli import options, output
from cuspear.runtime import cache
from cuspear.runtime.cache import Cubin
from cuspear.runtime.devices import CPU, device_info
from cuspear.runtime.target import Target
from cuspear.testing.case import Benchmark, Case, Family
from cuspear.testing.compilation import architectures, checked_targets, compile_kernels


@click.command("compile")
@options.families_argument
@click.option(
    "--arch", "archs", multiple=True, metavar="A", help="Such as sm_80. Default: the GPU's, or sm_90a."
)
@options.filter_option
def compile_command(families: Sequence[Family], archs: Sequence[str], text: str) -> None:
    """Compile the kernels of the cases and benchmarks into the cache. Needs no GPU."""
    rows = [row for _, row in options.select(families, _cases_and_benchmarks, text)]
    device = CPU if archs else options.chosen_device()
    card = Target() if device == CPU else device_info(device)
    targets = []
    for arch in dict.fromkeys(archs or [card.arch]):
        if arch not in architectures():
            raise click.ClickException(f"unknown architecture {arch!r}; use {', '.join(architectures())}")
        targets += checked_targets(arch, card.sm_count)

    compilation = compile_kernels(rows, targets, output.track)
    variants: dict[tuple[str, str], list[Cubin]] = {}
    for (unit, arch), cubin in compilation.cubins.items():
        variants.setdefault((unit.kernel.name, arch), []).append(cubin)
    table = output.table(["kernel", "arch"], ["variants", "most registers", "most local bytes"])
    for labels, cubins in sorted(variants.items()):
        registers = max(cubin.resources.registers for cubin in cubins)
        local_bytes = max(cubin.resources.local_bytes for cubin in cubins)
        table.add_row(*labels, str(len(cubins)), str(registers), str(local_bytes))
    output.show(table)
    output.show_problems((options.name_of(rows[i]), text) for (i, _), text in compilation.problems.items())
    cached = sum(cubin.was_cached for cubin in compilation.cubins.values())
    output.show(f"{len(compilation.cubins) - cached} compiled, {cached} already in {cache.directory()}")
    if compilation.problems:
        raise click.exceptions.Exit(1)


def _cases_and_benchmarks(family: Family) -> list[Case | Benchmark]:
    return [*family.cases, *family.benchmarks]

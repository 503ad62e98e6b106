"""`cuspear selftest`."""

from collections.abc import Sequence
from pathlib import Path

import click

from cuspear.cli import options, output
from cuspear.runtime.devices import CPU, device_info
from cuspear.runtime.libraries import CudaUnavailableError
from cuspear.runtime.target import HOPPER_ARCH
from cuspear.testing.case import Case, Family
from cuspear.testing.checker import CaseReport, check_cases
from cuspear.testing.compilation import checked_targets, compile_kernels


@click.command()
@options.families_argument
@options.filter_option
@options.backend_option
@options.json_option
def selftest(families: Sequence[Family], text: str, backend: str | None, json_path: Path | None) -> None:
    """Check the kernels against a float64 reference.

    Each case runs twice on poisoned buffers between guard bands, on each back end of the card, and also as
    planned for 2 SMs. The table gives the largest error over the largest value. With no GPU, the CPU path is
    checked and the kernels are only compiled.
    """
    family_names, cases = zip(*options.select(families, lambda family: family.cases, text), strict=True)
    device = options.chosen_device()
    with options.refusing_bad_settings():
        reports = check_cases(cases, device=device, backend=backend, track=output.track)
    problems = [report.problems for report in reports]
    if device == CPU:
        compiled = _compile_only(cases, backend, problems)
        scope = f"on the CPU. No kernel ran: {options.why_no_gpu()}.\n{compiled}"
    else:
        scope = f"on {device_info(device).name}."

    _show_errors(family_names, reports)
    output.show_problems((case.name, p) for case, found in zip(cases, problems, strict=True) for p in found)
    output.show(f"{problems.count([])} of {len(cases)} cases passed {scope}")
    records = [
        {
            "family": family,
            "name": report.name,
            "passed": not found,
            "problems": found,
            "runs": {place: output.verdict_record(verdict) for place, verdict in report.verdicts.items()},
        }
        for family, report, found in zip(family_names, reports, problems, strict=True)
    ]
    output.finish(not any(problems), json_path, device, {"kernels_ran": device != CPU, "cases": records})


def _compile_only(cases: Sequence[Case], backend: str | None, problems: list[list[str]]) -> str:
    """Add each case's failures to compile to its `problems`, and say what was done."""
    try:
        compilation = compile_kernels(cases, checked_targets(HOPPER_ARCH, backend=backend), output.track)
    except CudaUnavailableError as error:
        return f"No kernel was compiled: {error}."
    for (index, _), problem in compilation.problems.items():
        if problem not in problems[index]:
            problems[index].append(problem)
    return f"Kernels compiled for {HOPPER_ARCH}: {len(compilation.cubins)}."


def _show_errors(family_names: Sequence[str], reports: Sequence[CaseReport]) -> None:
    table = output.table(["family", "case"], [place.replace(", ", "\n") for place in reports[0].verdicts])
    for family, report in zip(family_names, reports, strict=True):
        table.add_row(family, report.name, *map(output.error_cell, report.verdicts.values()))
    output.show(table)

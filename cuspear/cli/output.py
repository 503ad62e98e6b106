"""What the commands print and write."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import rich.progress
from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

from cuspear.atomic import replacing
from cuspear.runtime.devices import CPU, device_info
from cuspear.testing.oracle import Verdict
from cuspear.testing.workers import T
from cuspear.version import __version__


def show(item: RenderableType) -> None:
    """Print a table, or a line as it is: brackets and colons in a path or a name mean nothing."""
    Console(markup=False, emoji=False, highlight=False).print(item, soft_wrap=isinstance(item, str))


def track(items: Sequence[T], description: str, /) -> Iterable[T]:
    """With a progress bar, if there is a terminal to show it."""
    console = Console(stderr=True)
    return (
        rich.progress.track(items, description, console=console, transient=True)
        if console.is_terminal
        else items
    )


def table(labels: Sequence[str], numbers: Sequence[str]) -> Table:
    """An empty table with these headers. Long text is folded, never cut."""
    columns = [Column(header, overflow="fold") for header in labels]
    columns += [Column(header, justify="right", overflow="fold") for header in numbers]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def kernel_table(kernels: Mapping[str, tuple[int, float]]) -> Table:
    """The result of `by_kernel`, with each kernel's share of the time."""
    shares, total = table(["kernel"], ["launches", "ms", "share"]), sum(ms for _, ms in kernels.values())
    for name, (launches, ms) in kernels.items():
        shares.add_row(name, str(launches), f"{ms:.3f}", f"{ms / total:.1%}")
    return shares


def error_cell(verdict: Verdict) -> str:
    return "FAILED" if verdict.problems else f"{verdict.largest_error:.1e}"


def show_card(device: str, backend: str, *more: str) -> None:
    """Print what the figures were measured on."""
    show(f"{', '.join([device_info(device).name, f'{backend} back end', *more])}.")


def show_problems(problems: Iterable[tuple[str, str]]) -> None:
    """Print each (name, problem). A problem that many share, such as a compiler's log, appears once."""
    names: dict[str, dict[str, None]] = {}
    for name, problem in problems:
        names.setdefault(problem, {})[name] = None
    for problem, (first, *others) in names.items():
        show(f"FAILED {first}{f' and {len(others)} more' if others else ''}: {problem}")


def verdict_record(verdict: Verdict) -> dict[str, Any]:
    """A verdict for JSON, which has no infinity: such an error is null."""
    outputs = {
        name: {"error": error if math.isfinite(error) else None, "tolerance": tolerance}
        for name, (error, tolerance) in verdict.deviations.items()
    }
    return {"passed": not verdict.problems, "outputs": outputs, "problems": verdict.problems}


def finish(passed: bool, json_path: Path | None, device: str, results: Mapping[str, Any]) -> None:
    """Write the results if that was asked for, and exit with a failure unless they `passed`."""
    if json_path:
        gpu = None if device == CPU else asdict(device_info(device))
        record = {"version": __version__, "gpu": gpu, "passed": passed, **results}
        try:
            with replacing(json_path) as draft:
                draft.write_text(json.dumps(record, indent=2, allow_nan=False) + "\n")
        except OSError as error:
            raise click.ClickException(f"cannot write {json_path}: {error.strerror}") from error
    if not passed:
        raise click.exceptions.Exit(1)

"""The arguments that commands share. Each is refused, in one line, before any work starts."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import click

from cuspear.runtime import libraries, target
from cuspear.runtime.devices import CPU, device_info, resolve_device
from cuspear.testing.case import Benchmark, Case, Family
from cuspear.testing.families import FAMILIES

Row = TypeVar("Row", bound=Case | Benchmark)


def _known_families(
    _context: click.Context, _parameter: click.Parameter, names: Sequence[str]
) -> list[Family]:
    for name in names:
        if name not in FAMILIES:
            raise click.ClickException(f"unknown family {name!r}; the families are {', '.join(FAMILIES)}")
    return [FAMILIES[name] for name in dict.fromkeys(names or FAMILIES)]


def _writable_file(_context: click.Context, _parameter: click.Parameter, given: str | None) -> Path | None:
    if given is None:
        return None
    path = Path(os.path.realpath(given))
    try:
        if given.endswith(os.sep) or (path.exists() and not path.is_file()):
            raise click.ClickException(f"cannot write {given}: --json takes a regular file")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise click.ClickException(f"cannot write {given}: {error.strerror}") from error
    return path


families_argument = click.argument("families", nargs=-1, metavar="[FAMILY]...", callback=_known_families)
filter_option = click.option("-k", "text", default="", metavar="TEXT", help="Only names that contain TEXT.")
backend_option = click.option(
    "--backend", type=click.Choice([target.HOPPER, target.PORTABLE]), help="Use only this back end."
)
json_option = click.option(
    "--json", "json_path", metavar="FILE", callback=_writable_file, help="Also write the results to FILE."
)


def name_of(row: Case | Benchmark) -> str:
    return row.case.name if isinstance(row, Benchmark) else row.name


def select(
    families: Sequence[Family], rows_of: Callable[[Family], Sequence[Row]], text: str
) -> list[tuple[str, Row]]:
    """Each (family name, row) whose name contains `text`. To select nothing is an error."""
    rows = [(f.name, row) for f in families for row in rows_of(f) if text.lower() in name_of(row).lower()]
    if not rows:
        where = ", ".join(family.name for family in families)
        raise click.ClickException(f"nothing to run in {where}{f' has {text!r} in its name' if text else ''}")
    return rows


@contextlib.contextmanager
def refusing_bad_settings() -> Iterator[None]:
    """Show the ValueError of a wrong device or back end as a message, with no traceback."""
    try:
        yield
    except ValueError as error:
        raise click.ClickException(str(error)) from error


def chosen_device() -> str:
    """CUSPEAR_DEVICE, else the GPU, else the CPU."""
    with refusing_bad_settings():
        return resolve_device(None) if os.environ.get("CUSPEAR_DEVICE") or libraries.cuda_available() else CPU


def why_no_gpu() -> str:
    """Why `chosen_device` gave the CPU, in one line."""
    return " ".join((libraries.gpu_problem() or "CUSPEAR_DEVICE is cpu").split())


@contextlib.contextmanager
def using_backend(name: str | None, device: str) -> Iterator[target.Target]:
    """Force the back end `name`, if one is given, once the GPU is known to have it."""
    with target.backend(name) if name else contextlib.nullcontext():
        with refusing_bad_settings():
            chosen = target.current_target(device_info(device))
        yield chosen

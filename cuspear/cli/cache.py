"""`cuspear cache`."""

import click

from cuspear.cli import output
from cuspear.runtime.cache import directory, files


@click.command()
@click.option("--clear", is_flag=True, help="Remove the kernels. Other files in the folder stay.")
def cache(clear: bool) -> None:
    """Show the cache of compiled kernels. CUSPEAR_CACHE_DIR sets its folder."""
    try:
        paths = files()
        kernels = sum(path.suffix == ".cubin" for path in paths)
        size = f"{kernels} kernels, {sum(path.stat().st_size for path in paths) / 1e6:.1f} MB"
        if clear:
            for path in paths:
                path.unlink(missing_ok=True)
    except OSError as error:
        verb = "clear" if clear else "read"
        raise click.ClickException(f"cannot {verb} the cache {directory()}: {error.strerror}") from error
    output.show(f"{directory()}: {'removed ' if clear else ''}{size}")

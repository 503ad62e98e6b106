"""`cuspear info`."""

import platform
from collections.abc import Iterator

import click
import numpy as np

from cuspear.cli import output
from cuspear.runtime import cache, compiler, libraries
from cuspear.runtime.devices import device_info
from cuspear.runtime.libraries import CudaUnavailableError
from cuspear.runtime.target import backends
from cuspear.testing.families import FAMILIES
from cuspear.version import __version__


@click.command()
def info() -> None:
    """Show the versions, the GPUs, and anything that is missing."""
    for label, value in _facts():
        output.show(f"{label:<9} {' '.join(value.splitlines())}")


def _facts() -> Iterator[tuple[str, str]]:
    yield "cuspear", __version__
    yield "Python", platform.python_version()
    yield "NumPy", np.__version__
    try:
        yield "NVRTC", compiler.nvrtc_version()
    except CudaUnavailableError as error:
        yield "NVRTC", f"none: {error}"
    if problem := libraries.gpu_problem():
        yield "GPU", f"none: {problem}"
    else:
        yield from _gpu_facts()
    yield "families", ", ".join(FAMILIES)
    yield "cache", str(cache.directory())


def _gpu_facts() -> Iterator[tuple[str, str]]:
    cupy = libraries.cupy()
    driver_version = cupy.cuda.runtime.driverGetVersion()
    yield "CuPy", cupy.__version__
    yield "driver", f"CUDA {driver_version // 1000}.{driver_version % 1000 // 10}"
    for index in range(cupy.cuda.runtime.getDeviceCount()):
        card = device_info(f"cuda:{index}")
        sizes = f"{card.sm_count} SMs, {card.memory_bytes / 2**30:.0f} GiB, {card.l2_bytes >> 20} MiB of L2"
        usable = ", ".join(backends(card.arch)) if card.compute_capability >= (8, 0) else "none (needs sm_80)"
        yield card.device, f"{card.name} ({card.arch}), {sizes}; back ends: {usable}"

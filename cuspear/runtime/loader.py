"""Kernels that are loaded on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cuspear.runtime import cache, compiler, libraries
from cuspear.runtime.compiler import Resources
from cuspear.runtime.devices import read_device
from cuspear.runtime.kernel import Unit


@dataclass(frozen=True)
class Function:
    raw_kernel: Any  # Keeps its cupy.RawModule loaded.
    handle: Any
    resources: Resources


# Never evicted: graphs refer to these, and their number is bounded by that of the kernel variants.
_functions: dict[tuple[Unit, int, str], Function] = {}


def load_functions(units: Sequence[Unit], arch: str, device: int) -> list[Function]:
    """The function of each unit on `device`, which must be the current GPU."""
    # A user's file may have been edited since it was loaded, so its contents are part of the key.
    keys = [
        (unit, device, compiler.fingerprint(unit, arch) if unit.kernel.reads_users_files else "")
        for unit in units
    ]
    if missing := {key: key[0] for key in keys if key not in _functions}:
        cubins = cache.fetch_all((unit, arch) for unit in missing.values())
        for (key, unit), cubin in zip(missing.items(), cubins, strict=True):
            try:
                function = _load(cubin, device)
            except libraries.cupy().cuda.driver.CUDADriverError:
                # A shared cache may hold the work of an NVRTC that is too new for this driver.
                function = _load(cache.fetch(unit, arch, rebuild=True), device)
            _functions.setdefault(key, function)
    return [_functions[key] for key in keys]


def _load(cubin: cache.Cubin, device: int) -> Function:
    raw_kernel = libraries.cupy().RawModule(path=str(cubin.path)).get_function(cubin.symbol)
    most_shared = read_device(f"cuda:{device}").shared_bytes
    raw_kernel.max_dynamic_shared_size_bytes = most_shared - raw_kernel.shared_size_bytes
    return Function(raw_kernel, libraries.driver().CUfunction(raw_kernel.kernel.ptr), cubin.resources)

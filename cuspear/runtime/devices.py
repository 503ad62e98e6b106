"""Naming devices and reading their facts."""

import functools
import inspect
import os
import re
import warnings
from dataclasses import dataclass

from cuspear.runtime import libraries

CPU = "cpu"


@dataclass(frozen=True)
class DeviceInfo:
    """The facts of one GPU."""

    device: str
    name: str
    compute_capability: tuple[int, int]
    sm_count: int
    shared_bytes: int  # The most that one block can have.
    l2_bytes: int
    memory_bytes: int

    @property
    def arch(self) -> str:
        """The architecture that kernels are compiled for, such as "sm_90a"."""
        major, minor = self.compute_capability
        return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def resolve_device(device: str | None) -> str:
    """Turn a `device=` argument into "cpu" or "cuda:N"."""
    source = "device"
    if device is None:
        source, device = "CUSPEAR_DEVICE", os.environ.get("CUSPEAR_DEVICE") or _default_device()
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
    if not match:
        raise ValueError(f'{source} must be "cuda", "cuda:N" or "cpu", got {device!r}')
    if match[0] == CPU:
        return CPU
    runtime = libraries.cupy().cuda.runtime
    index = int(match[1]) if match[1] else runtime.getDevice()
    if index >= runtime.getDeviceCount():
        raise ValueError(f"{source} is {device!r}, but the last GPU is cuda:{runtime.getDeviceCount() - 1}")
    return f"cuda:{index}"


@functools.cache
def _default_device() -> str:
    if problem := libraries.gpu_problem():
        advice = 'Pass device="cpu" or set CUSPEAR_DEVICE=cpu to silence this.'
        message = f"cuspear is running on the CPU: {problem}. {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=_users_stacklevel())
        return CPU
    return "cuda"


def _users_stacklevel() -> int:
    """The `stacklevel` of the first frame outside cuspear. `skip_file_prefixes` needs Python 3.12."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "cuspear":
        level, frame = level + 1, frame.f_back
    return level


def gpu_index(device: str) -> int:
    """N, for a resolved "cuda:N"."""
    return int(device.removeprefix("cuda:"))


def device_info(device: str | None = None) -> DeviceInfo:
    """The facts of a GPU, by default the current one. Raises CudaUnavailableError if there is none."""
    resolved = resolve_device(device or "cuda")
    if resolved == CPU:
        raise ValueError('device_info describes a GPU: device must be "cuda" or "cuda:N", got "cpu"')
    return read_device(resolved)


@functools.cache
def read_device(device: str) -> DeviceInfo:
    """`device_info` of a resolved "cuda:N"."""
    facts = libraries.cupy().cuda.runtime.getDeviceProperties(gpu_index(device))
    return DeviceInfo(
        device=device,
        name=facts["name"].decode(),
        compute_capability=(facts["major"], facts["minor"]),
        sm_count=facts["multiProcessorCount"],
        shared_bytes=facts["sharedMemPerBlockOptin"],
        l2_bytes=facts["l2CacheSize"],
        memory_bytes=facts["totalGlobalMem"],
    )

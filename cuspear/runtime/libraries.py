"""CuPy, the driver and NVRTC, imported on first use so that cuspear imports without them."""

import functools
from typing import Any

from cuspear.origin import install_command


class CudaUnavailableError(RuntimeError):
    """The GPU was asked for, but CuPy, the driver, a supported card or NVRTC is missing."""


@functools.cache
def gpu_problem() -> str | None:
    """What keeps this process from using a GPU, or None."""
    try:
        import cuda.bindings.driver  # noqa: F401
        import cupy
    except ImportError as error:
        return f"CuPy or cuda-bindings cannot be imported ({error}); {_install_hint()}"
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        versions = cupy.cuda.runtime.driverGetVersion(), cupy.cuda.driver.get_build_version()
        return f"no NVIDIA GPU with a working driver was found {_driver_problem(error, *versions)}"
    return None


def _driver_problem(error: Exception, driver_version: int, cupy_version: int) -> str:
    """CUDA's own error says "insufficient" both for an old driver and for none. Versions are 1000 x major."""
    driver_major, cupy_major = driver_version // 1000, cupy_version // 1000
    if 12 <= driver_major < cupy_major:
        cause = f"the driver is for CUDA {driver_major}, and this CuPy for CUDA {cupy_major}"
        return f"({cause}); uninstall CuPy, then {install_command(f'cuda{driver_major}')}"
    return f"({error if driver_version else 'no driver is installed'}); check that nvidia-smi lists one"


def _install_hint() -> str:
    return f"install the extra cuda12 or cuda13: {install_command('cuda12')}"


def cuda_available() -> bool:
    """Whether CuPy is installed and sees a GPU."""
    return gpu_problem() is None


@functools.cache
def cupy() -> Any:
    """The CuPy module, once it is known to see a GPU."""
    if problem := gpu_problem():
        raise CudaUnavailableError(problem)
    import cupy

    return cupy


@functools.cache
def driver() -> Any:
    """The driver API, for what CuPy does not wrap: launch attributes and tensor maps."""
    cupy()
    from cuda.bindings import driver

    return driver


@functools.cache
def nvrtc() -> Any:
    """The run-time compiler. It needs neither a GPU nor a driver."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        message = f"NVRTC, the CUDA compiler, is missing ({cause}); {_install_hint()}"
        raise CudaUnavailableError(message) from error
    return nvrtc


def checked(result: tuple[Any, ...]) -> Any:
    """Unwrap the (status, values...) that a driver or NVRTC call returns."""
    status, *values = result
    if status:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else tuple(values)

"""CuPy, the driver and NVRTC, imported on first use so that cuspear imports without them."""

import functools
from typing import Any

INSTALL_HINT = 'install cuspear with its CUDA extra: pip install ".[cuda12]" in a checkout (or cuda13)'


class CudaUnavailableError(RuntimeError):
    """The GPU was asked for, but CuPy, the driver, a supported card or NVRTC is missing."""


@functools.cache
def gpu_problem() -> str | None:
    """What keeps this process from using a GPU, or None."""
    try:
        import cuda.bindings.driver  # noqa: F401
        import cupy
    except ImportError as error:
        return f"CuPy or cuda-bindings cannot be imported ({error}); {INSTALL_HINT}"
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return f"no NVIDIA GPU with a working driver was found ({error}); check that nvidia-smi lists one"
    return None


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
        message = f"NVRTC, the CUDA compiler, is missing ({cause}); {INSTALL_HINT}"
        raise CudaUnavailableError(message) from error
    return nvrtc


def checked(result: tuple[Any, ...]) -> Any:
    """Unwrap the (status, values...) that a driver or NVRTC call returns."""
    status, *values = result
    if status:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else tuple(values)

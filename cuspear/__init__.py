"""Hopper-speed kernels for hybrid model architectures, called like NumPy.

CuPy arrays run on the GPU and NumPy arrays on the CPU. Importing the package needs neither a GPU nor CuPy.
"""

import importlib
from typing import TYPE_CHECKING

from ml_dtypes import bfloat16
from numpy import float16, float32

from cuspear import nn, profiler
from cuspear.arrays import asarray, asnumpy, randn, zeros
from cuspear.capture import capture
from cuspear.files import load, save
from cuspear.ops.conv import causal_conv1d, causal_conv1d_planes
from cuspear.ops.gemm import gemm, tensor_core_gemm, tensor_core_gemm_int8
from cuspear.ops.kda import kda
from cuspear.ops.linear import linear, linear_vjp
from cuspear.ops.norm import rms_norm
from cuspear.ops.swr import swr, swr_state, swr_vjp
from cuspear.runtime.devices import device_info
from cuspear.runtime.libraries import CudaUnavailableError, cuda_available
from cuspear.runtime.streams import stream
from cuspear.runtime.target import backend
from cuspear.state import State
from cuspear.version import __version__

if TYPE_CHECKING:
    from cuspear import testing
else:

    def __getattr__(name: str) -> object:
        """`testing` loads on first use."""
        if name == "testing":
            return importlib.import_module("cuspear.testing")
        raise AttributeError(f"module 'cuspear' has no attribute {name!r}")


__all__ = [
    "CudaUnavailableError",
    "State",
    "__version__",
    "asarray",
    "asnumpy",
    "backend",
    "bfloat16",
    "capture",
    "causal_conv1d",
    "causal_conv1d_planes",
    "cuda_available",
    "device_info",
    "float16",
    "float32",
    "gemm",
    "kda",
    "linear",
    "linear_vjp",
    "load",
    "nn",
    "profiler",
    "randn",
    "rms_norm",
    "save",
    "stream",
    "swr",
    "swr_state",
    "swr_vjp",
    "tensor_core_gemm",
    "tensor_core_gemm_int8",
    "testing",
    "zeros",
]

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
from cuspear.ops.attention import flash_attention, naive_attention, tiled_attention
from cuspear.ops.gemm import gemm, tensor_core_gemm, tensor_core_gemm_int8
from cuspear.ops.linear import linear, linear_vjp
from cuspear.ops.rope import rope
from cuspear.ops.sam import sam_attention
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
    "cuda_available",
    "device_info",
    "flash_attention",
    "float16",
    "float32",
    "gemm",
    "linear",
    "linear_vjp",
    "load",
    "naive_attention",
    "nn",
    "profiler",
    "randn",
    "rope",
    "sam_attention",
    "save",
    "stream",
    "swr",
    "swr_state",
    "swr_vjp",
    "tensor_core_gemm",
    "tensor_core_gemm_int8",
    "testing",
    "tiled_attention",
    "zeros",
]

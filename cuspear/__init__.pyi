"""The public names. `__init__.py` reads this file to import each of them on first use."""

from ml_dtypes import bfloat16 as bfloat16
from numpy import float16 as float16, float32 as float32

from cuspear import models as models, nn as nn, optim as optim, profiler as profiler, testing as testing
from cuspear.arrays import asarray as asarray, asnumpy as asnumpy, randn as randn, zeros as zeros
from cuspear.files import load as load, save as save
from cuspear.graph import capture as capture
from cuspear.ops.attention import (
    flash_attention as flash_attention,
    naive_attention as naive_attention,
    tiled_attention as tiled_attention,
)
from cuspear.ops.attention_vjp import flash_attention_vjp as flash_attention_vjp
from cuspear.ops.conv import causal_conv1d as causal_conv1d, causal_conv1d_planes as causal_conv1d_planes
from cuspear.ops.conv_backward import causal_conv1d_vjp as causal_conv1d_vjp
from cuspear.ops.gemm import (
    gemm as gemm,
    tensor_core_gemm as tensor_core_gemm,
    tensor_core_gemm_int8 as tensor_core_gemm_int8,
)
from cuspear.ops.kda import kda as kda
from cuspear.ops.kda_backward import kda_vjp as kda_vjp
from cuspear.ops.linear import linear as linear, linear_vjp as linear_vjp
from cuspear.ops.loss import cross_entropy as cross_entropy, cross_entropy_vjp as cross_entropy_vjp
from cuspear.ops.norm import layer_norm as layer_norm, rms_norm as rms_norm
from cuspear.ops.norm_backward import layer_norm_vjp as layer_norm_vjp, rms_norm_vjp as rms_norm_vjp
from cuspear.ops.rope import rope as rope, rope_vjp as rope_vjp
from cuspear.ops.sam import sam_attention as sam_attention
from cuspear.ops.swr import swr as swr, swr_state as swr_state, swr_vjp as swr_vjp
from cuspear.runtime.devices import device_info as device_info
from cuspear.runtime.libraries import (
    CudaUnavailableError as CudaUnavailableError,
    cuda_available as cuda_available,
)
from cuspear.runtime.streams import stream as stream
from cuspear.runtime.target import backend as backend
from cuspear.state import State as State
from cuspear.user_kernel import Kernel as Kernel
from cuspear.version import __version__ as __version__

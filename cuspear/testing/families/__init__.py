"""The table of cases: a file for each family of kernels."""

from cuspear.testing.case import Family
from cuspear.testing.families import (
    array,
    attention,
    attention_backward,
    conv,
    conv_backward,
    embedding,
    gemm,
    kda,
    kda_backward,
    loss,
    norm,
    norm_backward,
    optim,
    phalanx,
    residual,
    rope,
    sam,
    sampling,
    swr,
)

_IN_ORDER = (
    array,
    swr,
    gemm,
    phalanx,
    attention,
    attention_backward,
    sam,
    rope,
    conv,
    conv_backward,
    norm,
    norm_backward,
    embedding,
    loss,
    kda,
    residual,
    optim,
    sampling,
    kda_backward,
)
FAMILIES: dict[str, Family] = {module.FAMILY.name: module.FAMILY for module in _IN_ORDER}

"""The table of cases: a file for each family of kernels."""

from cuspear.testing.case import Family
from cuspear.testing.families import array, swr, gemm, phalanx, attention, attention_backward, sam, rope, conv, conv_backward, norm, norm_backward, kda, kda_backward, grid, tower, text, embedding, loss, optim, residual, sampling

_IN_ORDER = (array, swr, gemm, phalanx, attention, attention_backward, sam, rope, conv, conv_backward, norm, norm_backward, kda, kda_backward, grid, tower, text, embedding, loss, optim, residual, sampling)
FAMILIES: dict[str, Family] = {module.FAMILY.name: module.FAMILY for module in _IN_ORDER}

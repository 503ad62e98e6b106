"""The table of cases: a file for each family of kernels."""

from cuspear.testing.case import Family
from cuspear.testing.families import (
    array,
    attention,
    conv,
    gemm,
    grid,
    kda,
    norm,
    phalanx,
    rope,
    sam,
    swr,
    text,
    tower,
)

_IN_ORDER = (array, swr, gemm, phalanx, attention, sam, grid, rope, conv, norm, kda, tower, text)
FAMILIES: dict[str, Family] = {module.FAMILY.name: module.FAMILY for module in _IN_ORDER}

"""The table of cases: a file for each family of kernels."""

from cuspear.testing.case import Family
from cuspear.testing.families import array, conv, gemm, kda, norm, phalanx, swr

FAMILIES: dict[str, Family] = {
    module.FAMILY.name: module.FAMILY for module in (array, swr, gemm, phalanx, conv, norm, kda)
}

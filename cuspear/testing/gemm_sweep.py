"""The tiles that a matrix product could run on, and the one that its plan takes. Needs no GPU."""

from dataclasses import dataclass, replace

from cuspear.dtypes import BF16, F32, I8, I32, DType
from cuspear.kernels.gemm.planner import laid_out_for_kernels
from cuspear.kernels.gemm.product import Product
from cuspear.kernels.gemm.tile import Tile
from cuspear.kernels.gemm.tiling import candidates, choose_tile
from cuspear.runtime.plan import Plan
from cuspear.runtime.target import Target
from cuspear.testing.case import Benchmark
from cuspear.testing.families.gemm import Size, product_benchmark, with_tile


@dataclass(frozen=True)
class Work:
    """The arguments of `product_benchmark`."""

    size: Size
    dtype: DType = BF16
    layout: str = "nt"
    wide: bool = False
    tf32: bool = False

    @property
    def benchmark(self) -> Benchmark:
        return product_benchmark(self.size, self.dtype, self.layout, wide=self.wide, tf32=self.tf32)

    def planned_tile(self, target: Target) -> Tile:
        return choose_tile(self._product(target), target)

    def on_each_tile(self, target: Target) -> dict[Tile, Benchmark]:
        benchmark, tiles = self.benchmark, candidates(self._product(target), target)
        return {tile: replace(benchmark, case=with_tile(benchmark.case, tile)) for tile in tiles}

    def _product(self, target: Target) -> Product:
        """As the planner sees it when it chooses."""
        plan, (m, n, k) = Plan(target), self.size
        a, b = (
            plan.empty((1, 1, k, side), self.dtype).swapaxes()
            if transposed
            else plan.empty((1, 1, side, k), self.dtype)
            for side, transposed in [(m, self.layout[0] == "t"), (n, self.layout[1] == "n")]
        )
        out = plan.empty((1, 1, m, n), I32 if self.dtype == I8 else F32 if self.wide else self.dtype)
        return laid_out_for_kernels(plan, Product(out, a, b, tf32=self.tf32))

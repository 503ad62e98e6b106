"""Plans for matrix products."""

from cuspear.kernels.gemm.planner import plan_gemm, plan_product
from cuspear.kernels.gemm.product import Product

__all__ = ["Product", "plan_gemm", "plan_product"]

"""Plans for a dense layer and its gradients."""

import math

from cuspear.dtypes import F32, DType
from cuspear.kernels.copy import empty_aligned, staged_input
from cuspear.kernels.gemm import Product, plan_product
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.sum_rows import plan_sum_rows
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

THREADS = 256


def plan_linear(
    plan: Plan,
    out: Tensor,
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    out_dtype: DType | None = None,
) -> None:
    if x.ndim == 1:
        out, x, residual = out[None], x[None], residual and residual[None]
    weight = weight.broadcast_to((*x.shape[:-2], *weight.shape))
    plan_product(plan, Product(out, x, weight, residual, bias, activation=activation, gated=gated))


def plan_linear_backward(
    plan: Plan,
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor | None,
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dy: Tensor,
    activation: str | None,
    gated: bool,
) -> None:
    x, dsums = _as_matrix(plan, x), _as_matrix(plan, dy)
    if activation is not None:
        sums = empty_aligned(plan, (x.shape[0], weight.shape[0]), F32)
        plan_product(plan, Product(sums, x, weight, bias=bias))
        dy, dsums = dsums, empty_aligned(plan, sums.shape, dy.dtype)
        _through_activation(plan, dsums, sums, dy, activation, gated)
    plan_product(plan, Product(dx.reshape(*x.shape), dsums, weight.swapaxes()))
    plan_product(plan, Product(dweight, dsums.swapaxes(), x.swapaxes()))
    if dbias is not None:
        plan_sum_rows(plan, dbias, dsums)


def plan_gate(plan: Plan, y: Tensor, *, sums: Tensor, activation: str) -> None:
    y, sums = _as_matrix(plan, y), _as_matrix(plan, sums)
    m, n = y.shape
    run = math.gcd(n, sums.vector_width())
    kernel = Kernel(
        "gemm/gate.cuh", "gemm::gate", T=y.dtype, Activation=ACTIVATION_TYPES[activation], kRun=run
    )
    plan.launch(kernel, grid=ceil_div(y.size // run, THREADS), block=THREADS, y=y, sums=sums, m=m, n=n)


def plan_gate_backward(plan: Plan, dsums: Tensor, *, sums: Tensor, dy: Tensor, activation: str) -> None:
    dsums, sums, dy = (_as_matrix(plan, tensor) for tensor in (dsums, sums, dy))
    _through_activation(plan, dsums, sums, dy, activation, gated=True)


def _as_matrix(plan: Plan, tensor: Tensor) -> Tensor:
    shape = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    return staged_input(plan, tensor, lambda x: x.can_reshape(*shape)).reshape(*shape)


def _through_activation(
    plan: Plan, dsums: Tensor, sums: Tensor, dy: Tensor, activation: str, gated: bool
) -> None:
    m, n = dy.shape
    run = math.gcd(n, sums.vector_width(), dy.vector_width())
    options = {"T": dy.dtype, "Activation": ACTIVATION_TYPES[activation], "kGated": gated, "kRun": run}
    plan.launch(
        Kernel("gemm/activation_backward.cuh", "gemm::activation_backward", Sum=sums.dtype, **options),
        grid=ceil_div(dy.size // run, THREADS),
        block=THREADS,
        dsums=dsums,
        sums=sums,
        dy=dy,
        m=m,
        n=n,
    )

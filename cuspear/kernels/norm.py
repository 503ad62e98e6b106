"""Plans for the norms."""

from typing import Any

from cuspear.dtypes import DType
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.rows import RowLayout
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor


def plan_rms_norm(
    plan: Plan,
    y: Tensor,
    *,
    x: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    eps: float,
    gate_activation: str,
) -> None:
    """y must be row-major."""
    if y.size == 0:
        return
    layout = RowLayout.of(x.shape[-1], x.dtype)
    y, x, *gates = layout.arrange(plan, y, x, *([gate] if gate else []))
    weight = layout.readable(plan, weight) if weight else Tensor.absent(1, x.dtype)
    kernel = Kernel(
        "norm/rms.cuh",
        "norm::rms",
        T=x.dtype,
        Weight=weight.dtype,
        Gate=(gate or x).dtype,
        kGated=gate is not None,
        Activation=ACTIVATION_TYPES[gate_activation if gate else None],
        **layout.options(),
    )
    geometry, rows = layout.cover(x)
    gate = gates[0] if gate else Tensor.absent(4, x.dtype)
    plan.launch(kernel, **geometry, x=x, gate=gate, weight=weight, y=y, rows=rows, eps=float(eps))


def plan_layer_norm(
    plan: Plan, y: Tensor, *, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    """y must be row-major."""
    if y.size == 0:
        return
    layout = RowLayout.of(x.shape[-1], x.dtype)
    y, x = layout.arrange(plan, y, x)
    options, affine = prepare_affine(plan, layout, x.dtype, weight, bias, eps)
    geometry, rows = layout.cover(x)
    plan.launch(
        Kernel("norm/layer.cuh", "norm::layer", **options), **geometry, x=x, y=y, affine=affine, rows=rows
    )


def prepare_affine(
    plan: Plan, layout: RowLayout, dtype: DType, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of a kernel that ends in a layer norm, and its struct Affine."""
    weight, bias = (layout.readable(plan, x) if x else Tensor.absent(1, dtype) for x in (weight, bias))
    options = {"T": dtype, "Weight": weight.dtype, "Bias": bias.dtype, **layout.options()}
    return options, {"weight": weight, "bias": bias, "eps": float(eps)}

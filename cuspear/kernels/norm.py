"""Plans for the norms."""

from dataclasses import replace
from typing import Any

from cuspear.dtypes import DType
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.norm_moments import plan_moments
from cuspear.kernels.rows import RowLayout
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

LEAST_BLOCK_BYTES = 2048  # With fewer to read, memory outruns the rate at which a card starts blocks.
MAX_TURNS = 4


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
    """y must be row-major, and start on a 16-byte boundary."""
    if y.size == 0:
        return
    layout = _layout(x)
    y, x, *gates = layout.arrange(plan, y, x, *([gate] if gate else []))
    weight = layout.readable(plan, weight) if weight else Tensor.absent(1, x.dtype)
    kernel = Kernel(
        "norm/rms.cuh",
        "norm::rms",
        T=x.dtype,
        Weight=weight.dtype,
        Gate=(gate or x).dtype,
        kHasWeight=weight.size > 0,
        kGated=gate is not None,
        Activation=ACTIVATION_TYPES[gate_activation if gate else None],
        **layout.options(),
    )
    geometry, rows = layout.cover(x)
    gate = gates[0] if gate else Tensor.absent(4, x.dtype)
    moments = plan_moments(plan, layout, x, centered=False)
    plan.launch(
        kernel, **geometry, x=x, gate=gate, weight=weight, y=y, moments=moments, rows=rows, eps=float(eps)
    )


def plan_layer_norm(
    plan: Plan,
    y: Tensor,
    *,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
) -> None:
    """y must be row-major, and start on a 16-byte boundary."""
    if y.size == 0:
        return
    layout = _layout(x)
    y, x = layout.arrange(plan, y, x)
    options, affine = prepare_affine(plan, layout, x.dtype, weight, bias, eps, activation)
    geometry, rows = layout.cover(x)
    moments = plan_moments(plan, layout, x, centered=True)
    plan.launch(
        Kernel("norm/layer.cuh", "norm::layer", **options),
        **geometry,
        x=x,
        y=y,
        affine=affine,
        moments=moments,
        rows=rows,
    )


def _layout(x: Tensor) -> RowLayout:
    layout = RowLayout.of(x.shape[-1], x.dtype)
    if layout.columns > 2 * layout.held:  # Up to here, one block that reads part of a row again is faster.
        return layout.sliced()
    block_bytes = layout.threads // layout.row_threads * layout.columns * layout.itemsize
    return replace(layout, turns=min(ceil_div(LEAST_BLOCK_BYTES, block_bytes), MAX_TURNS))


def prepare_affine(
    plan: Plan,
    layout: RowLayout,
    dtype: DType,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of a kernel that ends in a layer norm, and its struct Affine."""
    weight, bias = (layout.readable(plan, x) if x else Tensor.absent(1, dtype) for x in (weight, bias))
    options = {
        "T": dtype,
        "Weight": weight.dtype,
        "Bias": bias.dtype,
        "kHasWeight": weight.size > 0,
        "kHasBias": bias.size > 0,
        "Activation": ACTIVATION_TYPES[activation],
        **layout.options(),
    }
    return options, {"weight": weight, "bias": bias, "eps": float(eps)}

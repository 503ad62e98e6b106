"""A dense layer with its bias, activation and residual in one launch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cuspear.dtypes import Array, DType, Shape, compute_type
from cuspear.kernels.linear import plan_linear, plan_linear_backward
from cuspear.ops import checks
from cuspear.ops.checks import Result, flag
from cuspear.ops.dispatch import Op, copy
from cuspear.ops.gemm import check_result_type, result_type
from cuspear.ops.gradient import gradient_of, hold, taking_blame
from cuspear.reference import linear as reference
from cuspear.reference.activations import ACTIVATIONS as ACTIVATIONS
from cuspear.runtime import memory


class LinearGradients(NamedTuple):
    """None for an input that was not given."""

    x: Array
    weight: Array
    bias: Array
    residual: Array


def linear(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    activation: str | None = None,
    residual: Array = None,
    gated: bool = False,
    out_dtype: Any = None,
    out: Array = None,
) -> Array:
    """activation(x @ weight.T + bias) + residual, computed in float32 and rounded once.

    x is [..., K], weight [N, K] of the same type, bias [N] and residual [..., N]; those two may be float32.
    `activation` is None, "gelu", "gelu_tanh", "quick_gelu", "silu" or "sigmoid".

    With `gated=True`, weight is [2N, K] and bias [2N], the gate's rows before the up projection's, and the
    result is activation(gate) * up + residual.

    `out_dtype` is the type of x or float32; the default is the type of `out`, or else of x.
    """
    x = memory.adopt(x, "linear: x")
    return LINEAR(
        {"x": x, "weight": weight, "bias": bias, "residual": residual},
        out,
        activation=activation,
        gated=flag("linear", "gated", gated),
        out_dtype=result_type("linear", x, out_dtype, out),
    )


@taking_blame
def linear_vjp(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    activation: str | None = None,
    residual: Array = None,
    gated: bool = False,
    out_dtype: Any = None,
    out: Array = None,
) -> tuple[Array, Callable[[Array], LinearGradients]]:
    """`linear`, and a pullback from the result's gradient to those of x, weight, bias and residual.

    The gradients of weight and bias are float32; the others have their input's type. The pullback holds x,
    weight and bias by reference and recomputes the activation's input from them, so `out` must lie apart.
    """
    held = hold("linear_vjp", out, x=x, weight=weight, bias=bias)
    residual_type = None if residual is None else memory.adopt(residual, "linear_vjp: residual").dtype
    gated = flag("linear_vjp", "gated", gated)
    y = linear(**held, activation=activation, residual=residual, gated=gated, out_dtype=out_dtype, out=out)
    return y, linear_pullback(held, y.shape, activation, gated, residual_type)


def linear_pullback(
    held: dict[str, Array],
    shape: Shape,
    activation: str | None = None,
    gated: bool = False,
    residual_type: DType | None = None,
) -> Callable[[Array], LinearGradients]:
    """For a call of `linear` on the adopted x, weight and bias in `held`, whose result had `shape`."""
    like_y = Result(shape, held["x"].dtype)

    def pullback(dy: Array) -> LinearGradients:
        dy = memory.adopt(dy, "linear_vjp: dy")
        cast = gradient_of(like_y, "linear_vjp: dy", dy)
        dx, dweight, dbias = LINEAR_BACKWARD({**held, "dy": cast}, activation=activation, gated=gated)
        dresidual = None if residual_type is None else copy(dy, dtype=residual_type)
        return LinearGradients(dx, dweight, dbias, dresidual)

    return pullback


def _check(
    x: Array,
    weight: Array,
    bias: Array,
    residual: Array,
    activation: str | None,
    gated: bool,
    out_dtype: DType,
) -> Result:
    checks.array("x", x, None)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., K], got a scalar")
    checks.array("weight", weight, ["2N" if gated else "N", x.shape[-1]], [x.dtype])
    checks.choice("activation", activation, ACTIVATIONS if gated else (None, *ACTIVATIONS))
    rows = weight.shape[0]
    if gated and rows % 2:
        raise ValueError(f"weight must have an even number of rows with gated=True, got {rows}")
    addend_types = check_result_type(x, out_dtype)
    shape = (*x.shape[:-1], rows // 2 if gated else rows)
    if bias is not None:
        checks.array("bias", bias, [rows], addend_types)
    if residual is not None:
        checks.array("residual", residual, shape, addend_types)
    return Result(shape, out_dtype)


def _gradient_results(x: Array, weight: Array, bias: Array, **_: Any) -> tuple[Result | None, ...]:
    """The forward call and the pullback have checked every argument already."""
    wide = compute_type(x.dtype)
    dbias = None if bias is None else Result(bias.shape, wide)
    return Result(x.shape, x.dtype), Result(weight.shape, wide), dbias


LINEAR = Op("linear", _check, reference.linear, plan_linear)
LINEAR_BACKWARD = Op("linear_vjp", _gradient_results, reference.linear_backward, plan_linear_backward)

"""The gradients of the short causal convolution."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cuspear.dtypes import Array, compute_type
from cuspear.kernels.conv_backward import plan_conv_backward
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.conv import causal_conv1d
from cuspear.ops.dispatch import Op, copy
from cuspear.ops.gradient import final_gradient, gradient_of, hold, taking_blame
from cuspear.reference.conv_backward import causal_conv1d_backward

NAME = "causal_conv1d_vjp"


class ConvGradients(NamedTuple):
    """None for an input that was not given. Those of weight and bias are float32."""

    x: Array
    weight: Array
    bias: Array
    state: Array


@taking_blame
def causal_conv1d_vjp(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    activation: str | None = None,
    state: Array = None,
    cu_seqlens: Array = None,
    out: Array = None,
) -> tuple[Array, Callable[..., ConvGradients]]:
    """`causal_conv1d`, and a pullback to the gradients of x, weight, bias and the state on entry.

    `pullback(dy)` takes the result's gradient, and `pullback(dy, dstate)` also that of the final state. It
    holds the inputs by reference and saves only a copy of the state, so `out` must lie apart from them.
    """
    held = hold(NAME, out, x=x, weight=weight, bias=bias, state=state)
    entry = None if state is None else copy(held["state"])
    y = causal_conv1d(**held, activation=activation, cu_seqlens=cu_seqlens, out=out)
    like_y = Result(held["x"].shape, held["x"].dtype)

    def pullback(dy: Array, dstate: Array = None) -> ConvGradients:
        dy, dfinal = gradient_of(like_y, f"{NAME}: dy", dy), final_gradient(NAME, entry, held["x"], dstate)
        arrays = {**held, "state": entry, "cu_seqlens": cu_seqlens, "dy": dy, "dfinal": dfinal, "dx": None}
        dweight, dx, dbias, dentry = CONV_BACKWARD(arrays, activation=activation)
        return ConvGradients(dx, dweight, dbias, dentry)

    return y, pullback


def _check(
    x: Array, weight: Array, bias: Array, state: Array, cu_seqlens: Array, dx: Array, **_: Any
) -> tuple[Result | None, ...]:
    """The forward call and the pullback have checked the arguments, but offsets may have changed since."""
    sequences = checks.sequence_count(cu_seqlens, *x.shape[:2])
    if state is not None:
        checks.array("state", state, [sequences, "C", "W - 1"])
    wide = compute_type(x.dtype)
    return (
        Result(weight.shape, wide),
        Result(x.shape, x.dtype) if dx is None else None,
        None if bias is None else Result(bias.shape, wide),
        None if state is None else Result(state.shape, state.dtype),
    )


def _reference(x: Array, dy: Array, dx: Array, **others: Any) -> tuple[Array, ...]:
    gradients = causal_conv1d_backward(x=x.reshape(dy.shape), dy=dy, **others)
    if dx is not None:
        dx[...] = gradients[1].reshape(x.shape)
    return gradients


# For layers, x may be [B,T,G,C/G], with its gradient written to `dx` and that of weight to a row-major `out`.
CONV_BACKWARD = Op(NAME, _check, _reference, plan_conv_backward, updates=("dx",), indices=("cu_seqlens",))

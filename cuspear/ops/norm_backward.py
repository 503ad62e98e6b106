"""The gradients of the norms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cuspear.dtypes import Array, compute_type
from cuspear.kernels.norm_backward import plan_norm_backward
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.gradient import gradient_of, taking_blame
from cuspear.ops.norm import layer_norm, rms_norm
from cuspear.reference.norm_backward import norm_backward


class RmsNormGradients(NamedTuple):
    """None for an input that was not given. The weight's is float32."""

    x: Array
    weight: Array
    gate: Array


class LayerNormGradients(NamedTuple):
    """None for an input that was not given. Those of weight and bias are float32."""

    x: Array
    weight: Array
    bias: Array


@dataclass(frozen=True)
class RmsNormPullback:
    """The inputs of one call of `rms_norm`."""

    _arrays: dict[str, Array]
    _y: Result
    _eps: float
    _gate_activation: str

    def __call__(self, dy: Array) -> RmsNormGradients:
        return self._fused(dy)

    def _fused(self, dy: Array, *, addend: Array = None, dgate: Array = None) -> RmsNormGradients:
        """For layers: `addend` is added to the gradient of x, and that of the gate is written to `dgate`."""
        dy = gradient_of(self._y, "rms_norm_vjp: dy", dy)
        arrays = {**self._arrays, "dy": dy, "addend": addend, "dgate": dgate}
        dx, dweight, _, new_dgate = RMS_NORM_BACKWARD(
            arrays, eps=self._eps, gate_activation=self._gate_activation, centered=False
        )
        return RmsNormGradients(dx, dweight, new_dgate if dgate is None else dgate)


@taking_blame
def rms_norm_vjp(
    x: Array, weight: Array = None, *, eps: float = 1e-5, gate: Array = None, gate_activation: str = "sigmoid"
) -> tuple[Array, RmsNormPullback]:
    """`rms_norm`, and a pullback from the result's gradient to those of x, weight and gate.

    The pullback holds the inputs by reference and saves nothing else.
    """
    y = rms_norm(x, weight, eps=eps, gate=gate, gate_activation=gate_activation)
    held = {"x": x, "weight": weight, "bias": None, "gate": gate}
    return y, RmsNormPullback(held, Result(y.shape, y.dtype), eps, gate_activation)


@taking_blame
def layer_norm_vjp(
    x: Array, weight: Array = None, bias: Array = None, *, eps: float = 1e-5
) -> tuple[Array, Callable[[Array], LayerNormGradients]]:
    """`layer_norm`, and a pullback from the result's gradient to those of x, weight and bias.

    The pullback holds the inputs by reference and saves nothing else.
    """
    y = layer_norm(x, weight, bias, eps=eps)
    held = {"x": x, "weight": weight, "bias": bias, "gate": None, "addend": None, "dgate": None}
    like_y = Result(y.shape, y.dtype)

    def pullback(dy: Array) -> LayerNormGradients:
        arrays = {**held, "dy": gradient_of(like_y, "layer_norm_vjp: dy", dy)}
        return LayerNormGradients(
            *LAYER_NORM_BACKWARD(arrays, eps=eps, gate_activation=None, centered=True)[:3]
        )

    return y, pullback


def _check(
    x: Array, weight: Array, bias: Array, gate: Array, addend: Array, dgate: Array, **_: Any
) -> tuple[Result | None, ...]:
    """The forward call and the pullback have checked the other arguments."""
    if addend is not None:
        checks.array("addend", addend, x.shape, [x.dtype])
    if dgate is not None:
        checks.array("dgate", dgate, gate.shape, [gate.dtype])
    sums = (None if given is None else Result(given.shape, compute_type(x.dtype)) for given in (weight, bias))
    new_dgate = Result(gate.shape, gate.dtype) if gate is not None and dgate is None else None
    return Result(x.shape, x.dtype), *sums, new_dgate


def _reference(dgate: Array, **arguments: Any) -> tuple[Array, ...]:
    gradients = norm_backward(**arguments)
    if dgate is not None:
        dgate[...] = gradients[-1]
    return gradients


RMS_NORM_BACKWARD = Op("rms_norm_vjp", _check, _reference, plan_norm_backward, updates=("dgate",))
LAYER_NORM_BACKWARD = replace(RMS_NORM_BACKWARD, name="layer_norm_vjp")

"""Norms over the last axis."""

from cuspear.dtypes import Array
from cuspear.kernels.norm import plan_layer_norm, plan_rms_norm
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.reference import norm as reference

GATE_ACTIVATIONS = ("sigmoid", "silu")


def rms_norm(
    x: Array, weight: Array = None, *, eps: float = 1e-5, gate: Array = None, gate_activation: str = "sigmoid"
) -> Array:
    """x / sqrt(mean(x^2) + eps) * weight * gate_activation(gate) over the last axis, rounded once.

    x is [..., D] and weight [D]. `gate` has the shape of x, and `gate_activation` is "sigmoid" or "silu".
    """
    return RMS_NORM({"x": x, "weight": weight, "gate": gate}, eps=eps, gate_activation=gate_activation)


def layer_norm(x: Array, weight: Array = None, bias: Array = None, *, eps: float = 1e-5) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias over the last axis, rounded once.

    x is [..., D], and weight and bias [D]. The variance divides by D.
    """
    return LAYER_NORM({"x": x, "weight": weight, "bias": bias}, eps=eps, activation=None)


def layer_norm_gelu(x: Array, weight: Array, bias: Array, *, eps: float) -> Array:
    """The GELU of `layer_norm`, in the same pass."""
    return LAYER_NORM({"x": x, "weight": weight, "bias": bias}, eps=eps, activation="gelu")


def check_eps(eps: float) -> float:
    return checks.non_negative("eps", eps)


def _check_norm(x: Array, eps: float, **per_channel: Array) -> Result:
    checks.array("x", x, None)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., D], got []")
    for name, array in per_channel.items():
        if array is not None:
            checks.array(name, array, x.shape[-1:], checks.beside(x))
    check_eps(eps)
    return Result(x.shape, x.dtype)


def _check_rms_norm(x: Array, weight: Array, gate: Array, eps: float, gate_activation: str) -> Result:
    result = _check_norm(x, eps, weight=weight)
    if gate is not None:
        checks.array("gate", gate, x.shape, checks.beside(x))
    checks.choice("gate_activation", gate_activation, GATE_ACTIVATIONS)
    return result


def _check_layer_norm(x: Array, weight: Array, bias: Array, eps: float, activation: str | None) -> Result:
    return _check_norm(x, eps, weight=weight, bias=bias)


RMS_NORM = Op("rms_norm", _check_rms_norm, reference.rms_norm, plan_rms_norm)
LAYER_NORM = Op("layer_norm", _check_layer_norm, reference.layer_norm, plan_layer_norm)

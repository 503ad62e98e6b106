"""Norms over the last axis."""

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.reference.activations import activate


def rms_norm(
    x: Array, weight: Array = None, gate: Array = None, eps: float = 1e-5, gate_activation: str = "sigmoid"
) -> Array:
    """x / sqrt(mean(x^2) + eps) * weight * activation(gate), before it is rounded."""
    dtype = compute_type(x.dtype)
    x = np.asarray(x, dtype, order="C")  # NumPy's order of summation follows the strides.
    y = x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) / x.shape[-1] + float(eps))
    if weight is not None:
        y *= np.asarray(weight, dtype)
    if gate is not None:
        y *= activate(gate_activation, np.asarray(gate, dtype))
    return y


def layer_norm(x: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, before it is rounded."""
    x = np.asarray(x, compute_type(x.dtype), order="C")
    x = x - x[..., :1]  # An offset shared by the whole row then costs no precision.
    y = rms_norm(x - x.sum(axis=-1, keepdims=True) / x.shape[-1], weight, eps=eps)
    return y if bias is None else y + np.asarray(bias, y.dtype)

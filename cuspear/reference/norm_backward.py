"""The gradients of both norms. The formula is in cuda_src/norm/backward.cuh."""

import math

import numpy as np

from cuspear.dtypes import F64, Array, compute_type
from cuspear.reference.activations import activate, derivative


def norm_backward(
    x: Array,
    weight: Array,
    bias: Array,
    gate: Array,
    dy: Array,
    addend: Array,
    eps: float,
    gate_activation: str | None,
    centered: bool,
) -> tuple[Array, Array, Array, Array]:
    """(dx + addend, dweight, dbias, dgate), None for inputs not given. `centered` makes it a layer norm."""
    dtype = compute_type(x.dtype)
    # The order of a sum follows the strides.
    x, dy = (np.asarray(array, dtype, order="C") for array in (x, dy))
    if centered:
        x = x - x[..., :1]  # An offset shared by the whole row then costs no precision.
        x = x - _row_mean(x)
    factor = 1 / np.sqrt(_row_mean(x * x) + float(eps))
    h, scale = x * factor, 1 if weight is None else np.asarray(weight, dtype)

    dgate = None
    if gate is not None:
        gate = np.asarray(gate, dtype, order="C")
        dgate = dy * h * scale * derivative(gate_activation, gate)
        dy = dy * activate(gate_activation, gate)
    u = dy * scale
    dx = factor * (u - (_row_mean(u) if centered else 0) - h * _row_mean(u * h))
    if addend is not None:
        dx += np.asarray(addend, dtype)
    return (
        dx,
        None if weight is None else _column_sums(dy * h),
        None if bias is None else _column_sums(dy),
        dgate,
    )


def _row_mean(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True) / x.shape[-1]


def _column_sums(x: Array) -> Array:
    # NumPy adds rows one after another, so a float32 sum over many tokens would drift.
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).sum(axis=0, dtype=F64)

"""y = activation(z) + residual with z = x @ weight.T + bias, and its gradients.

Gated, z is [gate, up] along its last axis and y = activation(gate) * up + residual.
"""

import math

import numpy as np

from cuspear.dtypes import Array, DType, compute_type
from cuspear.reference.activations import activate, derivative


def linear(
    x: Array,
    weight: Array,
    bias: Array,
    residual: Array = None,
    activation: str | None = None,
    gated: bool = False,
    out_dtype: DType | None = None,
) -> Array:
    """y in the type that x is computed in, before it is rounded to `out_dtype`."""
    dtype = compute_type(x.dtype)
    z = _project(_rows(x, dtype), np.asarray(weight, dtype), bias)
    if gated:
        gate, up = np.split(z, 2, axis=1)
        y = activate(activation, gate) * up
    else:
        y = activate(activation, z)
    y = y.reshape(*x.shape[:-1], y.shape[1])
    return y if residual is None else y + np.asarray(residual, dtype)


def linear_backward(
    x: Array, weight: Array, bias: Array, dy: Array, activation: str | None = None, gated: bool = False
) -> tuple[Array, Array, Array]:
    """(dx, dweight, dbias), the last None without a bias. The residual's gradient is dy itself."""
    dtype = compute_type(x.dtype)
    rows, weight, dz = _rows(x, dtype), np.asarray(weight, dtype), _rows(dy, dtype)
    if gated:
        gate, up = np.split(_project(rows, weight, bias), 2, axis=1)
        dz = np.hstack([dz * up * derivative(activation, gate), dz * activate(activation, gate)])
    elif activation is not None:
        dz = dz * derivative(activation, _project(rows, weight, bias))
    # NumPy adds rows one after another, so a float32 sum over many tokens would drift.
    dbias = None if bias is None else dz.sum(axis=0, dtype=np.float64).astype(dtype)
    return (dz @ weight).reshape(x.shape), dz.T @ rows, dbias


def _rows(x: Array, dtype: DType) -> Array:
    return np.asarray(x, dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _project(rows: Array, weight: Array, bias: Array) -> Array:
    z = rows @ weight.T
    if bias is not None:
        z += np.asarray(bias, z.dtype)
    return z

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
    y = gate(z, activation) if gated else activate(activation, z)
    y = y.reshape(*x.shape[:-1], y.shape[1])
    return y if residual is None else y + np.asarray(residual, dtype)


def linear_backward(
    x: Array, weight: Array, bias: Array, dy: Array, activation: str | None = None, gated: bool = False
) -> tuple[Array, Array, Array]:
    """(dx, dweight, dbias), the last None without a bias. The residual's gradient is dy itself."""
    dtype = compute_type(x.dtype)
    rows, weight, dz = _rows(x, dtype), np.asarray(weight, dtype), _rows(dy, dtype)
    if gated:
        dz = gate_backward(_project(rows, weight, bias), dz, activation)
    elif activation is not None:
        dz = dz * derivative(activation, _project(rows, weight, bias))
    # NumPy adds rows one after another, so a float32 sum over many tokens would drift.
    dbias = None if bias is None else dz.sum(axis=0, dtype=np.float64).astype(dtype)
    return (dz @ weight).reshape(x.shape), dz.T @ rows, dbias


def gate(sums: Array, activation: str | None) -> Array:
    gates, ups = np.split(np.asarray(sums, compute_type(sums.dtype)), 2, axis=-1)
    return activate(activation, gates) * ups


def gate_backward(sums: Array, dy: Array, activation: str | None) -> Array:
    gates, ups = np.split(np.asarray(sums, compute_type(sums.dtype)), 2, axis=-1)
    dy = np.asarray(dy, gates.dtype)
    return np.concatenate(
        [dy * ups * derivative(activation, gates), dy * activate(activation, gates)], axis=-1
    )


def _rows(x: Array, dtype: DType) -> Array:
    return np.asarray(x, dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _project(rows: Array, weight: Array, bias: Array) -> Array:
    z = rows @ weight.T
    if bias is not None:
        z += np.asarray(bias, z.dtype)
    return z

"""The gradients of the causal depthwise convolution. The formula is in cuda_src/conv/backward.cuh."""

import numpy as np

from cuspear.dtypes import F64, Array, compute_type
from cuspear.reference.activations import derivative
from cuspear.reference.conv import inputs_and_sums
from cuspear.reference.sequences import sequences


def causal_conv1d_backward(
    x: Array,
    weight: Array,
    bias: Array,
    state: Array,
    cu_seqlens: Array,
    dy: Array,
    dfinal: Array,
    activation: str | None,
) -> tuple[Array, Array, Array, Array]:
    """(dweight, dx, dbias, dstate). `state` is that on entry, and `dfinal` the gradient of the final one."""
    dtype = compute_type(x.dtype)
    (channels, width), taps = weight.shape, np.asarray(weight.T, dtype)
    # In float64: NumPy adds rows one after another, so a float32 sum over many tokens would drift.
    dweight, dbias = np.zeros(weight.shape, F64), np.zeros(channels, F64)
    dx, dstate = np.zeros(x.shape, dtype), None if state is None else np.zeros(state.shape, dtype)
    for tokens, rows in sequences(cu_seqlens):
        z, sums = inputs_and_sums(x[tokens], weight, bias, None if state is None else state[rows])
        dz, length = np.zeros_like(z), sums.shape[1]
        ds = np.asarray(dy[tokens], dtype) * derivative(activation, sums)
        for j, tap in enumerate(taps):
            dz[:, j : j + length] += tap * ds
            dweight[:, j] += (ds * z[:, j : j + length]).sum(axis=(0, 1), dtype=F64)
        dbias += ds.sum(axis=(0, 1), dtype=F64)
        if dfinal is not None:
            dz[:, length:] += dfinal[rows].mT
        dx[tokens] = dz[:, width - 1 :]
        if dstate is not None:
            dstate[rows] = dz[:, : width - 1].mT
    return dweight, dx, None if bias is None else dbias, dstate

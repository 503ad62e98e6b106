"""The causal depthwise convolution. With z the state followed by x, and W taps:

    y[t] = activation(bias + sum over j of weight[j] * z[t + j]);    new state = the last W - 1 of z

Each value comes from the same operations wherever it lies in a call, so cutting a sequence changes no bit.
"""

from collections.abc import Sequence

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.reference.activations import activate
from cuspear.reference.sequences import sequences


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array = None,
    state: Array = None,
    cu_seqlens: Array = None,
    activation: str | None = None,
) -> Array:
    """y, before it is rounded. `state` [N,C,W-1] advances in place."""
    y = np.zeros(x.shape, compute_type(x.dtype))
    for tokens, rows in sequences(cu_seqlens):
        z, sums = inputs_and_sums(x[tokens], weight, bias, None if state is None else state[rows])
        if state is not None:
            state[rows] = z[:, sums.shape[1] :].mT
        y[tokens] = activate(activation, sums)
    return y


def inputs_and_sums(x: Array, weight: Array, bias: Array, past: Array) -> tuple[Array, Array]:
    """z, and y before its activation, for whole sequences whose state is `past` or else zeros."""
    dtype, (batch, length, channels), width = compute_type(x.dtype), x.shape, weight.shape[1]
    z = np.zeros((batch, width - 1 + length, channels), dtype)
    z[:, width - 1 :] = x
    if past is not None:
        z[:, : width - 1] = past.mT
    sums = np.zeros(x.shape, dtype)
    if bias is not None:
        sums[...] = bias
    for j, tap in enumerate(np.asarray(weight.T, dtype)):
        sums += tap * z[:, j : j + length]
    return z, sums


def causal_conv1d_planes(
    xs: Sequence[Array],
    weight: Array,
    bias: Array = None,
    state: Array = None,
    cu_seqlens: Array = None,
    activation: str | None = None,
) -> list[Array]:
    """`causal_conv1d` of the planes side by side, cut apart again."""
    y = causal_conv1d(np.concatenate(xs, axis=-1), weight, bias, state, cu_seqlens, activation)
    return np.split(y, np.cumsum([x.shape[-1] for x in xs[:-1]], dtype=int), axis=-1)

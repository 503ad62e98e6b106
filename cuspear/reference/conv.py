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
    dtype = compute_type(x.dtype)
    (channels, width), taps = weight.shape, np.asarray(weight.T, dtype)
    y = np.zeros(x.shape, dtype)
    for tokens, rows in sequences(cu_seqlens):
        batch, length, _ = x[tokens].shape
        z = np.zeros((batch, width - 1 + length, channels), dtype)
        z[:, width - 1 :] = x[tokens]
        if state is not None:
            z[:, : width - 1] = state[rows].mT
            state[rows] = z[:, length:].mT
        sums = np.zeros((batch, length, channels), dtype)
        if bias is not None:
            sums[...] = bias
        for j, tap in enumerate(taps):
            sums += tap * z[:, j : j + length]
        y[tokens] = activate(activation, sums)
    return y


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

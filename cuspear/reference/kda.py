"""Kimi Delta Attention: the delta rule with a decay for each key channel. For each head and token:

S <- diag(exp(g)) S;    u = beta (v - S' k);    S <- S + k u';    o = scale S' q
"""

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.reference.activations import sigmoid
from cuspear.reference.sequences import sequences

NORM_EPS = 1e-6


def kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    A_log: Array = None,
    dt_bias: Array = None,
    state: Array = None,
    cu_seqlens: Array = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    beta_sigmoid: bool = False,
    lower_bound: float | None = None,
) -> Array:
    """o, before it is rounded. `state` [N,H,K,V] advances in place."""
    dtype = compute_type(v.dtype)
    q, k, v, g, beta = (np.asarray(x, dtype) for x in (q, k, v, g, beta))
    (key_heads, key_dim), (heads, value_dim) = q.shape[2:], v.shape[2:]
    if normalize_qk:
        q, k = normalized(q), normalized(k)
    q, k = (np.repeat(x, heads // key_heads, axis=2) for x in (q, k))
    decay = np.exp(log_decay(g, A_log, dt_bias, lower_bound)).reshape(*beta.shape, *g.shape[3:] or [1])
    strength = sigmoid(beta) if beta_sigmoid else beta

    o = np.zeros(v.shape, dtype)
    for tokens, rows in sequences(cu_seqlens):
        shape = len(v), heads, key_dim, value_dim
        memory = np.zeros(shape, dtype) if state is None else np.array(state[rows], dtype, order="C")
        _walk(memory, o[tokens], q[tokens], k[tokens], v[tokens], decay[tokens], strength[tokens])
        if state is not None:
            state[rows] = memory
    return o * float(key_dim**-0.5 if scale is None else scale)


def normalized(x: Array) -> Array:
    return x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + NORM_EPS)


def log_decay(g: Array, A_log: Array, dt_bias: Array, lower_bound: float | None) -> Array:
    """g itself without A_log. With it, and z = g + dt_bias and a = exp(A_log), one of two gates:

    -a softplus(z)    or    lower_bound sigmoid(a z)
    """
    if A_log is None:
        return g
    z = g if dt_bias is None else g + np.asarray(dt_bias, g.dtype)
    a = np.exp(np.asarray(A_log, g.dtype)).reshape(-1, *[1] * (g.ndim - 3))
    return -a * np.logaddexp(z, 0) if lower_bound is None else float(lower_bound) * sigmoid(a * z)


def _walk(memory: Array, o: Array, q: Array, k: Array, v: Array, decay: Array, strength: Array) -> None:
    """Advance `memory` [B,H,K,V] through the tokens, writing the unscaled outputs to `o`."""
    for t in range(o.shape[1]):
        key = k[:, t, :, None]
        memory *= decay[:, t, :, :, None]
        update = strength[:, t, :, None, None] * (v[:, t, :, None] - key @ memory)
        memory += key.mT * update
        o[:, t, :, None] = q[:, t, :, None] @ memory

"""The gradients of the delta rule. With D the decayed state that a token meets, X the gradient of the state
that it leaves and y = scale do, each token in reverse does:

X <- X + q y';    dq = S y;    z = X' k;    dv = beta z;    dbeta = z . (v - D' k);    dk = X u - D dv
X <- X - k dv';   dg = rowsum(X * D);       X <- diag(exp(g)) X
"""

from typing import NamedTuple

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.reference.activations import sigmoid
from cuspear.reference.kda import NORM_EPS, log_decay, normalized
from cuspear.reference.sequences import sequences

SPAN = 64  # Tokens. One state is kept for each span, and the others are recomputed from it.


class _Tokens(NamedTuple):
    """Activated inputs or their gradients, [B,T,H,...] with q, k and g given for every head and channel."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array

    def at(self, index: object) -> "_Tokens":
        return _Tokens(*(x[index] for x in self))


def kda_backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    dy: Array,
    A_log: Array = None,
    dt_bias: Array = None,
    state: Array = None,
    dstate: Array = None,
    cu_seqlens: Array = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    beta_sigmoid: bool = False,
    lower_bound: float | None = None,
) -> tuple[Array, ...]:
    """The gradients of q, k, v, g, beta, A_log, dt_bias and `state`, the state on entry, before rounding."""
    dtype = compute_type(v.dtype)
    end = v.shape[1] if cu_seqlens is None else int(cu_seqlens[-1])
    padding = v.shape[1] - end  # These tokens belong to no sequence, and may hold anything.
    q, k, v, g, beta, dy = (np.asarray(x[:, :end], dtype) for x in (q, k, v, g, beta, dy))
    (key_heads, key_dim), (heads, value_dim) = q.shape[2:], v.shape[2:]
    group = heads // key_heads

    decay = log_decay(g, A_log, dt_bias, lower_bound)
    strength = sigmoid(beta) if beta_sigmoid else beta
    queries, keys = (np.repeat(normalized(x) if normalize_qk else x, group, axis=2) for x in (q, k))
    inputs = _Tokens(
        queries,
        keys,
        v,
        decay if g.ndim == 4 else np.broadcast_to(decay[..., None], (*g.shape, key_dim)),
        strength,
    )
    grads = _Tokens(*(np.zeros(x.shape, dtype) for x in inputs))
    y = dy * float(key_dim**-0.5 if scale is None else scale)

    shape = len(v) if cu_seqlens is None else cu_seqlens.size - 1, heads, key_dim, value_dim
    entry, carried = (np.zeros(shape, dtype) if x is None else np.array(x, dtype) for x in (state, dstate))
    for tokens, rows in sequences(cu_seqlens):
        _walk_back(grads.at(tokens), carried[rows], entry[rows], inputs.at(tokens), y[tokens])

    dq, dk = (x.reshape(*q.shape[:3], group, key_dim).sum(axis=3) for x in (grads.q, grads.k))
    if normalize_qk:
        dq, dk = _normalized_backward(q, dq), _normalized_backward(k, dk)
    ddecay = grads.g if g.ndim == 4 else grads.g.sum(axis=3)
    dg, dA_log, ddt_bias = _log_decay_backward(g, A_log, dt_bias, lower_bound, ddecay)
    dbeta = grads.beta * strength * sigmoid(-beta) if beta_sigmoid else grads.beta
    padded = (
        np.pad(x, [(0, 0), (0, padding), *[(0, 0)] * (x.ndim - 2)]) for x in (dq, dk, grads.v, dg, dbeta)
    )
    return *padded, dA_log, ddt_bias, None if state is None else carried


def _normalized_backward(x: Array, dn: Array) -> Array:
    length = np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + NORM_EPS)
    n = x / length
    return (dn - n * (n * dn).sum(axis=-1, keepdims=True)) / length


def _log_decay_backward(
    g: Array, A_log: Array, dt_bias: Array, lower_bound: float | None, ddecay: Array
) -> tuple[Array, Array, Array]:
    """The gradients of g, A_log and dt_bias."""
    if A_log is None:
        return ddecay, None, None
    z = g if dt_bias is None else g + np.asarray(dt_bias, g.dtype)
    a = np.exp(np.asarray(A_log, g.dtype)).reshape(-1, *[1] * (g.ndim - 3))
    if lower_bound is None:
        dz, da = -a * sigmoid(z) * ddecay, -a * np.logaddexp(z, 0) * ddecay
    else:
        dz = float(lower_bound) * a * sigmoid(a * z) * sigmoid(-a * z) * ddecay
        da = dz * z
    da = np.where(dz == 0, 0, da)  # A saturated gate, whose z may be infinite.
    return dz, da.sum(axis=(0, 1, *range(3, g.ndim))), None if dt_bias is None else dz.sum(axis=(0, 1))


def _walk_back(grads: _Tokens, carried: Array, entry: Array, inputs: _Tokens, y: Array) -> None:
    """Fill `grads`, and turn `carried` [B,H,K,V] from the final state's gradient into that of `entry`."""
    length = y.shape[1]
    spans = [range(start, min(start + SPAN, length)) for start in range(0, length, SPAN)]
    kept = [entry]
    for span in spans[:-1]:
        kept.append(_states(kept[-1], inputs, span)[-1])
    for span in reversed(spans):
        states = _states(kept.pop(), inputs, span)
        for t in reversed(span):
            token = np.s_[:, t]
            _step_back(grads.at(token), carried, states.pop(), states[-1], inputs.at(token), y[token])


def _states(entry: Array, inputs: _Tokens, span: range) -> list[Array]:
    """`entry`, and the state after each token of `span`."""
    states = [entry]
    for t in span:
        _, k, v, g, beta = inputs.at(np.s_[:, t])
        decayed = np.exp(g)[..., None] * states[-1]
        states.append(decayed + _outer(k, beta[..., None] * (v - _apply(decayed.mT, k))))
    return states


def _step_back(grads: _Tokens, carried: Array, after: Array, before: Array, token: _Tokens, y: Array) -> None:
    q, k, v, g, beta = token
    decay, beta = np.exp(g)[..., None], beta[..., None]
    decayed = decay * before
    residual = v - _apply(decayed.mT, k)
    carried += _outer(q, y)
    z = _apply(carried.mT, k)
    grads.q[...] = _apply(after, y)
    grads.k[...] = _apply(carried, beta * residual) - _apply(decayed, beta * z)
    grads.v[...] = beta * z
    grads.beta[...] = (z * residual).sum(axis=-1)
    carried -= _outer(k, beta * z)
    grads.g[...] = (carried * decayed).sum(axis=-1)
    carried *= decay


def _outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


def _apply(matrix: Array, vector: Array) -> Array:
    return (matrix @ vector[..., None])[..., 0]

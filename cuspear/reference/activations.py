"""Activations and their derivatives, on float32 or float64 arrays. No finite input overflows.

Every one but "sigmoid" is x * gate(x) for a gate that rises from 0 to 1, so its derivative is
gate(x) + x * gate'(x).
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cuspear.dtypes import F32, F64, Array

# Past this every gate is exactly 0 or 1, in float64 too, and its cube is still far from overflowing.
_SATURATED = 1000.0
_QUICK_GELU_SLOPE = 1.702
# (1 + tanh(u)) / 2 = sigmoid(2u), which does not cancel for u < 0. Here 2u = x * (LINEAR + CUBIC * x^2).
_TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715 * _TANH_LINEAR


def sigmoid(x: Array) -> Array:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def _sigmoid_slope(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return decay / np.square(1 + decay)


def _normal_cdf(x: Array) -> Array:
    if x.dtype == F64:  # The oracle: the C library's erfc, an element at a time.
        erfc = np.fromiter(map(math.erfc, (x * -math.sqrt(0.5)).ravel().data), F64, x.size)
        return 0.5 * erfc.reshape(x.shape)
    t = 3 / (3 + np.abs(x))
    tail = np.zeros_like(t)
    for coefficient in _tail_polynomial():
        tail += coefficient
        tail *= t
    tail *= np.exp(-0.5 * x * x)
    return np.where(x < 0, tail, 1 - tail)


@functools.cache
def _tail_polynomial() -> Array:
    """P, highest power first, such that cdf(-x) = t * P(t) * exp(-x^2 / 2) with t = 3 / (3 + x).

    That leaves P so smooth that degree 9 reaches float32's precision up to x = 15, where cdf(-x) underflows.
    """

    def exact(t: float) -> float:
        x = 3 / t - 3
        return 0.5 * math.erfc(x * math.sqrt(0.5)) * math.exp(0.5 * x * x) / t

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), 9, domain=[3 / (3 + 15), 1])
    return fit.convert(kind=np.polynomial.Polynomial).coef[::-1].astype(F32)


def _tanh_logit(x: Array) -> Array:
    return x * (_TANH_LINEAR + _TANH_CUBIC * x * x)


class _Gate(NamedTuple):
    value: Callable[[Array], Array]
    slope: Callable[[Array], Array]


_GATES = {
    "gelu": _Gate(_normal_cdf, lambda x: np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)),
    "gelu_tanh": _Gate(
        lambda x: sigmoid(_tanh_logit(x)),
        lambda x: _sigmoid_slope(_tanh_logit(x)) * (_TANH_LINEAR + 3 * _TANH_CUBIC * x * x),
    ),
    "quick_gelu": _Gate(
        lambda x: sigmoid(_QUICK_GELU_SLOPE * x),
        lambda x: _QUICK_GELU_SLOPE * _sigmoid_slope(_QUICK_GELU_SLOPE * x),
    ),
    "silu": _Gate(sigmoid, _sigmoid_slope),
}
ACTIVATIONS = (*_GATES, "sigmoid")


def activate(activation: str | None, x: Array) -> Array:
    """activation(x), where None is the identity."""
    if activation is None:
        return x
    if activation == "sigmoid":
        return sigmoid(x)
    return x * _GATES[activation].value(np.clip(x, -_SATURATED, _SATURATED))


def derivative(activation: str | None, x: Array) -> Array:
    """The derivative of `activate` at x."""
    if activation is None:
        return np.ones_like(x)
    if activation == "sigmoid":
        return _sigmoid_slope(x)
    gate, x = _GATES[activation], np.clip(x, -_SATURATED, _SATURATED)
    return gate.value(x) + x * gate.slope(x)

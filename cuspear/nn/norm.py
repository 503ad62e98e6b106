"""Norm layers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cuspear.arrays import Seed, asarray, float_type
from cuspear.dtypes import BF16, F32, FLOATS, Array
from cuspear.nn.layer import Layer
from cuspear.nn.parameters import Pullback, Tensors
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.gradient import gradient_of
from cuspear.ops.norm import check_eps, layer_norm, rms_norm
from cuspear.ops.norm_backward import layer_norm_vjp, rms_norm_vjp
from cuspear.runtime import memory
from cuspear.runtime.devices import resolve_device


class RMSNorm(Layer):
    """x / sqrt(mean(x^2) + eps) * weight, for x [..., dim]. The weight starts at 1, so `rng` goes unused."""

    def __init__(
        self, dim: int, *, eps: float = 1e-5, dtype: Any = BF16, device: str | None = None, rng: Seed = None
    ) -> None:
        with checks.blaming("RMSNorm"):
            self.dim, self.eps, dtype = checks.count("dim", dim), check_eps(eps), float_type(dtype)
        self.weight = asarray(np.ones(self.dim), dtype=dtype, device=resolve_device(device))

    def __call__(self, x: Array) -> Array:
        return rms_norm(_checked("RMSNorm", x, self.weight), self.weight, eps=self.eps)

    def vjp(self, x: Array) -> tuple[Array, Callable[..., tuple[Array, Tensors]]]:
        """The result, and a pullback from its gradient to `(dx, grads)`.

        `pullback(dy, addend=...)` adds another gradient of x, such as a residual's, in the same pass.
        """
        y, pull = rms_norm_vjp(_checked("RMSNorm", x, self.weight), self.weight, eps=self.eps)
        like_y = Result(y.shape, y.dtype)

        def pullback(dy: Array, *, addend: Array = None) -> tuple[Array, Tensors]:
            d = pull._fused(gradient_of(like_y, "RMSNorm: dy", dy), addend=addend)
            return d.x, {"weight": d.weight}

        return y, pullback


class LayerNorm(Layer):
    """(x - mean) / sqrt(variance + eps) * weight + bias, for x [..., dim].

    The weight starts at 1 and the bias at 0, so `rng` goes unused.
    """

    def __init__(
        self, dim: int, *, eps: float = 1e-5, dtype: Any = BF16, device: str | None = None, rng: Seed = None
    ) -> None:
        with checks.blaming("LayerNorm"):
            self.dim, self.eps, dtype = checks.count("dim", dim), check_eps(eps), float_type(dtype)
        device = resolve_device(device)
        self.weight = asarray(np.ones(self.dim), dtype=dtype, device=device)
        self.bias = asarray(np.zeros(self.dim), dtype=dtype, device=device)

    def __call__(self, x: Array) -> Array:
        return layer_norm(_checked("LayerNorm", x, self.weight), self.weight, self.bias, eps=self.eps)

    def vjp(self, x: Array) -> tuple[Array, Pullback]:
        """The result, and a pullback from its gradient to `(dx, grads)`."""
        y, pull = layer_norm_vjp(_checked("LayerNorm", x, self.weight), self.weight, self.bias, eps=self.eps)
        like_y = Result(y.shape, y.dtype)

        def pullback(dy: Array) -> tuple[Array, Tensors]:
            d = pull(gradient_of(like_y, "LayerNorm: dy", dy))
            return d.x, {"weight": d.weight, "bias": d.bias}

        return y, pullback


def _checked(layer: str, x: Array, weight: Array) -> Array:
    """A float32 weight goes with data of any type."""
    x = memory.adopt(x, f"{layer}: x")
    if x.shape[-1:] != weight.shape or x.dtype != weight.dtype:
        dtype = memory.adopt(weight, f"{layer}: weight").dtype
        checks.array(f"{layer}: x", x, [*x.shape[:-1], *weight.shape], FLOATS if dtype == F32 else [dtype])
    return x

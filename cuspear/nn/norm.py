"""Norm layers."""

from typing import Any

import numpy as np

from cuspear.arrays import Seed, asarray, float_type
from cuspear.dtypes import BF16, Array
from cuspear.nn.layer import Layer
from cuspear.ops import checks
from cuspear.ops.norm import check_eps, layer_norm, rms_norm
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
        return rms_norm(x, self.weight, eps=self.eps)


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
        return layer_norm(x, self.weight, self.bias, eps=self.eps)

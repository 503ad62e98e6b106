"""The convolutions of image encoders: a gather, then one product. Weights are [out, in, ky, kx]."""

from typing import Any

from cuspear.dtypes import Array
from cuspear.nn.layer import Layer
from cuspear.nn.parameters import drawn
from cuspear.ops.grid import neighbourhoods, patches
from cuspear.ops.linear import linear


class PatchEmbedding(Layer):
    """RGB images [B, 3, gh * side, gw * side] to tokens [B, gh, gw, dim], one for each patch."""

    def __init__(self, dim: int, side: int, **placement: Any) -> None:
        self.dim, self.side = dim, side
        self.weight = drawn((dim, 3, side, side), 3 * side * side, **placement)
        self.bias = drawn((dim,), 3 * side * side, **placement)

    def __call__(self, images: Array, residual: Array = None) -> Array:
        weight = self.weight.reshape(self.dim, -1)
        return linear(patches(images, self.side), weight, self.bias, residual=residual)


class Convolution(Layer):
    """On [B, gh, gw, channels], with no bias: 1 x 1, or 3 x 3 with a border of zeros."""

    def __init__(
        self, channels: int, out_channels: int, side: int, stride: int = 1, **placement: Any
    ) -> None:
        self.channels, self.out_channels, self.side, self.stride = channels, out_channels, side, stride
        self.weight = drawn((out_channels, channels, side, side), channels * side * side, **placement)

    def __call__(self, x: Array) -> Array:
        taps = x if self.side == 1 else neighbourhoods(x, stride=self.stride)
        return linear(taps, self.weight.reshape(self.out_channels, -1))

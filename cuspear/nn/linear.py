"""The dense layer."""

from typing import Any

from cuspear.arrays import Seed
from cuspear.dtypes import BF16, Array
from cuspear.nn.inputs import checked_residual, checked_rows
from cuspear.nn.layer import Layer
from cuspear.nn.parameters import Pullback, Tensors, checked_placement, drawn
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.gradient import gradient_of
from cuspear.ops.linear import linear, linear_pullback
from cuspear.runtime import memory


class Linear(Layer):
    """x @ weight.T + bias, for x [..., in_features]. Both start uniform in +-1/sqrt(in_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        dtype: Any = BF16,
        device: str | None = None,
        rng: Seed = None,
    ) -> None:
        with checks.blaming("Linear"):
            self.in_features = fan_in = checks.count("in_features", in_features)
            self.out_features = rows = checks.count("out_features", out_features)
            checks.choice("bias", bias, (True, False))
            placement = checked_placement(dtype, device, rng)
        self.weight = drawn((rows, fan_in), fan_in, **placement)
        self.bias = drawn((rows,), fan_in, **placement) if bias else None

    def __call__(self, x: Array, *, residual: Array = None) -> Array:
        """`residual` is added to the result within the product."""
        x = checked_rows("Linear", x, self.weight)
        residual = checked_residual("Linear", residual, x, self.weight.shape[0])
        return linear(x, self.weight, self.bias, residual=residual)

    def vjp(self, x: Array, *, residual: Array = None) -> tuple[Array, Pullback]:
        """The result, and a pullback from its gradient to `(dx, grads)`. The residual's is dy itself."""
        x = memory.adopt(x, "Linear: x")
        y = self(x, residual=residual)
        pull = linear_pullback({"x": x, "weight": self.weight, "bias": self.bias}, y.shape)
        like_y = Result(y.shape, y.dtype)

        def pullback(dy: Array) -> tuple[Array, Tensors]:
            d = pull(gradient_of(like_y, "Linear: dy", dy))
            return d.x, {"weight": d.weight} if d.bias is None else {"weight": d.weight, "bias": d.bias}

        return y, pullback

"""The gated MLP."""

from typing import Any

from cuspear.arrays import Seed
from cuspear.dtypes import BF16, Array
from cuspear.nn.inputs import checked_residual, checked_rows
from cuspear.nn.layer import Layer
from cuspear.nn.linear import Linear
from cuspear.nn.parameters import (
    Packed,
    Pullback,
    Tensors,
    checked_placement,
    drawn,
    prefixed,
    stacked_rows,
)
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.gate import gate_vjp
from cuspear.ops.gradient import gradient_of
from cuspear.ops.linear import linear, linear_vjp


class GatedMLP(Layer):
    """down_proj(silu(gate_proj(x)) * up_proj(x)), for x [..., dim], with Llama's tensor names."""

    def __init__(
        self, dim: int, hidden: int, *, dtype: Any = BF16, device: str | None = None, rng: Seed = None
    ) -> None:
        with checks.blaming("GatedMLP"):
            self.dim = dim = checks.count("dim", dim)
            self.hidden = hidden = checks.count("hidden", hidden)
            placement = checked_placement(dtype, device, rng)
        rows = stacked_rows({"gate_proj.weight": hidden, "up_proj.weight": hidden})
        self.weight = Packed(drawn((2 * hidden, dim), dim, **placement), rows)
        self.down_proj = Linear(hidden, dim, bias=False, **placement)

    def __call__(self, x: Array, *, residual: Array = None) -> Array:
        """`residual` is added to the result within the last product."""
        x, residual = self._checked(x, residual)
        hidden = linear(x, self.weight.array, activation="silu", gated=True)
        return self.down_proj(hidden, residual=residual)

    def vjp(self, x: Array, *, residual: Array = None) -> tuple[Array, Pullback]:
        """The result, and a pullback from its gradient to `(dx, grads)`. The residual's is dy itself.

        The gate and up projections are kept in the type of x, so no product is computed twice.
        """
        x, residual = self._checked(x, residual)
        sums, pull_projection = linear_vjp(x, self.weight.array)
        hidden, pull_gate = gate_vjp(sums, "silu")
        y, pull_down = self.down_proj.vjp(hidden, residual=residual)
        like_y = Result(y.shape, y.dtype)

        def pullback(dy: Array) -> tuple[Array, Tensors]:
            dhidden, down_grads = pull_down(gradient_of(like_y, "GatedMLP: dy", dy))
            d = pull_projection(pull_gate(dhidden))
            return d.x, self.weight.split(d.weight) | prefixed("down_proj", down_grads)

        return y, pullback

    def _checked(self, x: Array, residual: Array) -> tuple[Array, Array]:
        x = checked_rows("GatedMLP", x, self.weight.array)
        return x, checked_residual("GatedMLP", residual, x, self.dim)

"""The table that turns token ids into vectors."""

from collections.abc import Callable
from typing import Any

from cuspear.arrays import Seed, randn
from cuspear.dtypes import BF16, Array
from cuspear.nn.layer import Layer
from cuspear.nn.parameters import Tensors, checked_placement
from cuspear.ops import checks
from cuspear.ops.embedding import embedding, embedding_vjp


class Embedding(Layer):
    """weight[ids], for integer ids of any shape. The weight [count, dim] starts standard normal.

    Ids may be on the host or on the device. One that names no row is a ValueError if it is on the host; on
    the GPU it gives a vector of NaN, and adds nothing to the gradient.
    """

    def __init__(
        self, count: int, dim: int, *, dtype: Any = BF16, device: str | None = None, rng: Seed = None
    ) -> None:
        with checks.blaming("Embedding"):
            self.count, self.dim = checks.count("count", count), checks.count("dim", dim)
            placement = checked_placement(dtype, device, rng)
        self.weight = randn((self.count, self.dim), **placement)

    def __call__(self, ids: Array) -> Array:
        return embedding(self.weight, ids)

    def vjp(self, ids: Array) -> tuple[Array, Callable[..., tuple[None, Tensors]]]:
        """The result, and a pullback from its gradient to `(None, grads)`: ids have no gradient.

        `pullback(dy, addend=...)` adds the float32 gradient from another use of the weight, such as a tied
        output layer, in the same pass.
        """
        y, pull = embedding_vjp(self.weight, ids)

        def pullback(dy: Array, *, addend: Array = None) -> tuple[None, Tensors]:
            return None, {"weight": pull(dy, addend)}

        return y, pullback

"""Drawing parameters, and naming them and their gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cuspear.dtypes import Array, Shape

Tensors: TypeAlias = dict[str, Array]
Pullback: TypeAlias = Callable[[Array], tuple[Array, Tensors]]  # From dy to dx and the parameters' gradients.


@dataclass(eq=False)
class Packed:
    """Several parameters stacked along the first axis of one array, so that one launch can use them all.

    `rows` maps each one's name in the layer's `state_dict` to its slice. Rows with no name are never loaded,
    saved or trained.
    """

    array: Array
    rows: dict[str, slice]

    def split(self, stacked: Array) -> Tensors:
        """Named views of the array, or of anything stacked like it, such as its gradient."""
        return {name: stacked[rows] for name, rows in self.rows.items()}


def prefixed(sublayer: str, tensors: Mapping[str, Array]) -> Tensors:
    """A sublayer's gradients under the names that its parent's `state_dict` gives them."""
    return {f"{sublayer}.{name}": tensor for name, tensor in tensors.items()}


def uniform(shape: Shape, fan_in: int, generator: "np.random.Generator") -> Array:
    """Host values within +-1/sqrt(fan_in), the usual start of a projection's weight and bias."""
    return (2 * generator.random(shape, np.float32) - 1) * fan_in**-0.5

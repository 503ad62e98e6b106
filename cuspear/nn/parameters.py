"""Drawing parameters, and naming them and their gradients."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cuspear.dtypes import Array, Shape

Tensors: TypeAlias = dict[str, Array]
Pullback: TypeAlias = Callable[[Array], tuple[Array, Tensors]]  # From dy to dx and the parameters' gradients.
Draw: TypeAlias = Callable[[Shape, int, "np.random.Generator"], Array]

_REPEAT_PERIOD = 65521  # A prime, so that the rows of a matrix differ.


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
    return _draw.get()(shape, fan_in, generator)


@contextlib.contextmanager
def drawing(draw: Draw) -> Iterator[None]:
    """Have `uniform` get its values from `draw`."""
    token = _draw.set(draw)
    try:
        yield
    finally:
        _draw.reset(token)


def independent_draws(shape: Shape, fan_in: int, generator: "np.random.Generator") -> Array:
    return (2 * generator.random(shape, np.float32) - 1) * fan_in**-0.5


def repeated_draws(shape: Shape, fan_in: int, generator: "np.random.Generator") -> Array:
    """One run of values over and over, which is all that timing needs."""
    return np.resize(independent_draws((min(math.prod(shape), _REPEAT_PERIOD),), fan_in, generator), shape)


def nothing_drawn(shape: Shape, fan_in: int, generator: "np.random.Generator") -> Array:
    """Zeros, for parameters that are about to be loaded."""
    return np.zeros(shape, np.float32)


_draw: ContextVar[Draw] = ContextVar("draw", default=independent_draws)

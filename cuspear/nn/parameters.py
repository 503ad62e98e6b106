"""Drawing parameters, and naming them and their gradients."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from cuspear.arrays import Seed, asarray, float_type, random_generator
from cuspear.dtypes import Array, DType, Shape
from cuspear.runtime.devices import resolve_device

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


def stacked_rows(counts: Mapping[str, int]) -> dict[str, slice]:
    """The `rows` of a Packed whose parts have these numbers of rows and follow each other."""
    edges = itertools.pairwise(itertools.accumulate(counts.values(), initial=0))
    return {name: slice(*ends) for name, ends in zip(counts, edges, strict=True)}


def prefixed(sublayer: str, tensors: Mapping[str, Array]) -> Tensors:
    """A sublayer's gradients under the names that its parent's `state_dict` gives them."""
    return {f"{sublayer}.{name}": tensor for name, tensor in tensors.items()}


def checked_placement(dtype: Any, device: str | None, rng: Seed) -> dict[str, Any]:
    """A constructor's last three arguments, to pass on by keyword. All who get them share one generator."""
    return {"dtype": float_type(dtype), "rng": random_generator(rng), "device": resolve_device(device)}


def drawn(shape: Shape, fan_in: int, *, dtype: DType, device: str, rng: "np.random.Generator") -> Array:
    """A new parameter with the values of `uniform`."""
    return asarray(uniform(shape, fan_in, rng), dtype=dtype, device=device)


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

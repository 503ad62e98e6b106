"""The layout of a Phalanx layer's packed projection, which its references and its plans share."""

import itertools
from typing import NamedTuple


class Widths(NamedTuple):
    """The sizes of a packed projection. The gates come last, so that the wide slices stay aligned."""

    heads: int
    kv_heads: int
    head_dim: int

    @property
    def columns(self) -> dict[str, slice]:
        """Where v, b, c and a lie in a row."""
        shared = self.kv_heads * self.head_dim
        edges = itertools.accumulate([0, self.heads * self.head_dim, shared, shared, self.heads])
        return {name: slice(*pair) for name, pair in zip("vbca", itertools.pairwise(edges), strict=True)}

    @property
    def total(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim + self.heads

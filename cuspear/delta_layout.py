"""Where each input of the delta rule lies in the packed projection of nn.KDA and nn.GatedDeltaNet."""

from dataclasses import dataclass
from typing import Any, NamedTuple

ROW_ALIGNMENT = 8  # Columns of 16-bit data in 16 bytes.


class Parts(NamedTuple):
    """Views of the projection, as NumPy arrays or Tensors. All are [B, T, key head, ...]."""

    q: Any  # [..., dim]
    k: Any
    v: Any  # [..., head of the group, dim]
    gate: Any  # Like v; or, with low-rank gates, None.
    scalars: Any  # [..., beta and then any gate g, head of the group]
    low_rank: Any  # [B, T, g or gate, dim], or None.


@dataclass(frozen=True)
class Layout:
    """The columns of the packed projection.

    With `low_rank_gates` (KDA):    all q | all k | all v | g's input | gate's input | beta
    Without (Gated DeltaNet):       q, k, v and gate of each key head | beta and g of each key head
    """

    heads: int
    key_heads: int
    dim: int
    low_rank_gates: bool

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def conv_channels(self) -> int:
        return (2 * self.key_heads + self.heads) * self.dim

    @property
    def scalar_columns(self) -> slice:
        start = self.conv_channels + (2 if self.low_rank_gates else self.heads) * self.dim
        return slice(start, start + (1 if self.low_rank_gates else 2) * self.heads)

    @property
    def total(self) -> int:
        """With padding, so that each token's row is aligned."""
        return -(-self.scalar_columns.stop // ROW_ALIGNMENT) * ROW_ALIGNMENT

    @property
    def gate_activation(self) -> str:
        return "sigmoid" if self.low_rank_gates else "silu"

    def split(self, projected: Any) -> Parts:
        rows, dim, group = projected.shape[:2], self.dim, self.group
        scalar_count = 1 if self.low_rank_gates else 2
        scalars = projected[..., self.scalar_columns].reshape(*rows, self.key_heads, scalar_count, group)
        vectors = projected[..., : self.scalar_columns.start]
        if self.low_rank_gates:
            planes = vectors[..., : self.conv_channels].reshape(*rows, 3, self.heads, dim)
            low_rank = vectors[..., self.conv_channels :].reshape(*rows, 2, dim)
            return Parts(planes[:, :, 0], planes[:, :, 1], planes[:, :, 2, :, None], None, scalars, low_rank)
        vectors = vectors.reshape(*rows, self.key_heads, 2 + 2 * group, dim)
        v, gate = vectors[..., 2 : 2 + group, :], vectors[..., 2 + group :, :]
        return Parts(vectors[..., 0, :], vectors[..., 1, :], v, gate, scalars, None)

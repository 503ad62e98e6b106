"""What several models share."""

from collections.abc import Sequence
from typing import Any

from cuspear.dtypes import I32, Array
from cuspear.nn.linear import Linear
from cuspear.nn.parameters import Packed, stacked_rows
from cuspear.ops.attention import MAX_HEAD_DIM
from cuspear.runtime import graphs
from cuspear.runtime.devices import CPU


def stacked_linears(
    names: Sequence[str], in_features: int, out_features: int, **options: Any
) -> tuple[Packed, Packed | None]:
    """The weights and the biases of several `Linear`s of one input, which then run as one product."""
    joint = Linear(in_features, len(names) * out_features, **options)

    def packed(array: Array, kind: str) -> Packed:
        return Packed(array, stacked_rows({f"{name}.{kind}": out_features for name in names}))

    return packed(joint.weight, "weight"), None if joint.bias is None else packed(joint.bias, "bias")


def check_heads(dim: int, heads: int) -> None:
    if dim % heads or dim // heads > MAX_HEAD_DIM:
        raise ValueError(f"a width of {dim} must split into heads of up to {MAX_HEAD_DIM}, got {heads} heads")


def placed_indices(indices: Array, device: str, name: str) -> Array:
    """Host indices on `device`, so that they are uploaded once and not by each layer."""
    return indices if device == CPU else graphs.upload_indices(indices.astype(I32), device, name)

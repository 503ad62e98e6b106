"""The masks and scores that plug into the flash kernels: cuda_src/attention/{masks,scores}.cuh."""

from typing import Any, NamedTuple

from cuspear.dtypes import F32
from cuspear.runtime.arguments import cuda_type
from cuspear.runtime.tensor import Tensor

UNLIMITED = 2**30
FOLDED_SCALE = "attention::PositivelyScaled"


class Score(NamedTuple):
    """A C++ struct, and its fields in order."""

    cuda_type: str
    fields: dict[str, Any]
    folded_scale: float = 1.0  # A factor that the struct leaves to the softmax's exponent.
    registers: float = (
        1.5  # That it needs for each score of a thread. This allows for a load and its address.
    )


class Mask(NamedTuple):
    """The same, with two hints for the choice of a tile."""

    cuda_type: str
    fields: dict[str, Any]
    most_keys: int = UNLIMITED  # That one query sees.
    is_triangular: bool = False


def window_mask(before: int | None = None, after: int | None = None) -> Mask:
    sides = [UNLIMITED if n is None else min(n, UNLIMITED) for n in (before, after)]
    fields = dict(zip(("before", "after"), sides, strict=True))
    return Mask(
        "attention::Window", fields, sum(sides) + 1, is_triangular=(before is None) != (after is None)
    )


def scaled(scale: float) -> Score:
    if 1e-30 < scale < 1e30:
        return Score(FOLDED_SCALE, {"scale": scale}, folded_scale=scale, registers=0)
    return Score("attention::Scaled", {"scale": scale}, registers=0.5)


def masked(mask: Tensor, scale: float) -> Score:
    """`mask` is [batch, head, token of q, token of k]."""
    return Score(f"attention::Masked<{cuda_type(mask.dtype)}>", {"mask": mask, "scale": scale})


def paired_mask(mask: Tensor, scale: float) -> Score:
    """The same, read two entries at a time. Its rows must be contiguous."""
    name = f"attention::PairedMask<{cuda_type(mask.dtype)}>"
    return Score(name, {"mask": mask, "scale": scale}, registers=1.0 if mask.dtype == F32 else 0.5)

"""Plans for the middle of the Phalanx layer, which works on its packed projection."""

import itertools
from typing import NamedTuple

from cuspear.kernels.copy import empty_aligned
from cuspear.kernels.linear import plan_linear
from cuspear.kernels.scan import Patch, Sequences, in_parts, streaming
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

MIX = Patch(channels=4, columns=16, rows=9, resident=2)
MIX_BACKWARD = Patch(channels=2, columns=16, rows=10, resident=1, backward=True)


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


def plan_mix(
    plan: Plan,
    z: Tensor,
    *,
    projected: Tensor,
    sums: Tensor | None,
    position: Tensor | None,
    cu_seqlens: Tensor | None,
    widths: Widths,
    passes: int,
) -> None:
    if z.size == 0:
        return
    heads, groups, dim = widths
    inputs, z = _slices(projected, widths), _by_head(z, dim)
    patch = plan.target.pinned.get("mix", MIX).fitted(z, inputs["v"], inputs["b"], inputs["c"])
    sequences = Sequences.of(plan, z, cu_seqlens, position)
    with streaming(plan, sums, position, sequences) as state:
        plan.launch(
            Kernel("swr/mix.cuh", "swr::mix", T=z.dtype, **patch.options(dim)),
            projected=inputs,
            z=z,
            state=state,
            **patch.cover(sequences, heads, dim),
            heads_per_group=heads // groups,
            passes=passes,
        )


def plan_mix_backward(
    plan: Plan,
    dprojected: Tensor,
    *,
    projected: Tensor,
    dz: Tensor,
    cu_seqlens: Tensor | None,
    widths: Widths,
    passes: int,
) -> None:
    if dz.size == 0:
        return
    heads, groups, dim = widths
    inputs, dz = _slices(projected, widths), _by_head(dz, dim)
    dv, db, dc, da = _slices(dprojected, widths).values()
    patch = plan.target.pinned.get("mix", MIX_BACKWARD).fitted(dz, dv, db, dc, *(inputs[x] for x in "vbc"))
    cover = patch.cover(Sequences.of(plan, dz, cu_seqlens, None), groups, dim)
    with in_parts(plan, da[..., 0], patch.parts(dim)) as parts:
        options = {"T": dz.dtype, "GateGradient": parts.dtype, "kGrouped": heads > groups, **patch.options(dim)}
        plan.launch(
            Kernel("swr/mix_backward.cuh", "swr::mix_backward", **options),
            projected=inputs,
            dz=dz,
            dv=dv,
            db=db,
            dc=dc,
            da=parts,
            **cover,
            heads_per_group=heads // groups,
            passes=passes,
        )


def plan_project_and_mix(
    plan: Plan,
    z: Tensor,
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    sums: Tensor | None,
    position: Tensor | None,
    cu_seqlens: Tensor | None,
    widths: Widths,
    passes: int,
) -> None:
    projected = empty_aligned(plan, (*x.shape[:2], widths.total), x.dtype)
    plan_linear(
        plan, projected, x=x, weight=weight, bias=bias, residual=None, activation=None, gated=False, out_dtype=None
    )
    plan_mix(
        plan, z, projected=projected, sums=sums, position=position, cu_seqlens=cu_seqlens, widths=widths, passes=passes
    )


def _slices(projected: Tensor, widths: Widths) -> dict[str, Tensor]:
    return {
        name: _by_head(projected[..., columns], 1 if name == "a" else widths.head_dim)
        for name, columns in widths.columns.items()
    }


def _by_head(tensor: Tensor, dim: int) -> Tensor:
    return tensor.reshape(*tensor.shape[:2], tensor.shape[2] // dim, dim)

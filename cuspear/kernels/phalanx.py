"""Plans for the middle of the Phalanx layer, which works on its packed projection."""

import math
from dataclasses import replace

from cuspear.dtypes import F32
from cuspear.kernels.copy import empty_aligned
from cuspear.kernels.divisor import divisor
from cuspear.kernels.linear import plan_linear
from cuspear.kernels.scan import STEPS, Patch, Sequences, in_parts, streaming
from cuspear.kernels.scan_bundles import as_one_row, in_bundles, suits_bundles
from cuspear.kernels.scan_step import is_step, plan_step
from cuspear.kernels.tiles import WARPGROUP, panel_map
from cuspear.phalanx_layout import Widths
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.target import HOPPER
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import can_map

MIX = Patch(channels=4, columns=16, rows=8, resident=3)
MIX_BACKWARD = Patch(channels=2, columns=32, rows=9, resident=2, backward=True, joined_halos=True)
ROOMY_MIX_BACKWARD = replace(MIX_BACKWARD, columns=16)  # Half the threads, each with twice the registers.
BUNDLED_MIX_BACKWARD = replace(MIX_BACKWARD, rows=5, resident=3)  # Starting afresh takes registers too.
BLOCK_BYTES = 32  # The struct Block of cuda_src/swr/blocks.cuh.

# The fused kernel's tile: 8 slots of tokens by 64 channels, in clusters of 2.
FUSED_SLOTS, FUSED_CHANNELS, FUSED_CLUSTER = 8, 64, 2
FUSED_COLUMNS = 3 * FUSED_CHANNELS + 8  # Of the projection: v, b, c and the gates.
MIX_IN_COLUMNS = 900  # What fusing saves takes as long as projecting about this many more columns.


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
    if is_step(z, sums, cu_seqlens):
        v, b, c, a = inputs.values()
        plan_step(plan, z, a=a, u=v, b=b, c=c, sums=sums, position=position, passes=passes)
        return
    patch = MIX.fitted(z, inputs["v"], inputs["b"], inputs["c"])
    sequences = Sequences.of(plan, z, cu_seqlens, position)
    if sums is None and suits_bundles(plan, patch, sequences, z, projected):
        patch, sequences = in_bundles(plan, patch, sequences, z)
        inputs, z = _slices(as_one_row(projected), widths), as_one_row(z)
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
    wide = dv, db, dc, dz, *(inputs[x] for x in "vbc")
    patch = MIX_BACKWARD.fitted(*wide)
    # Rows that are narrower than a warp or than its words take more registers, and so do some groups.
    is_narrow = patch.columns < MIX_BACKWARD.columns or patch.channels * dz.dtype.itemsize < 4
    if is_narrow or (heads > groups and (_members(patch, widths) == 1 or patch.lanes(dim) < 8)):
        patch = ROOMY_MIX_BACKWARD.fitted(*wide)
    sequences = Sequences.of(plan, dz, cu_seqlens, None)
    if suits_bundles(plan, patch, sequences, dz, projected, dprojected):
        if patch.columns == MIX_BACKWARD.columns and heads == groups:
            patch = BUNDLED_MIX_BACKWARD.fitted(*wide)
        patch, sequences = in_bundles(plan, patch, sequences, dz)
        inputs = _slices(as_one_row(projected), widths)
        dz, dv, db, dc, da = map(as_one_row, (dz, dv, db, dc, da))
    name, options, members, shared_bytes = "mix_backward", patch.options(dim), 1, 0
    if heads > groups:
        name, members = "grouped_backward", _members(patch, widths)
        shared_bytes = _grouped_shared_bytes(patch, members)
        options |= {"kMembers": members, "kSharedBytes": shared_bytes}
    cover = patch.cover(sequences, groups * members, dim)
    with in_parts(plan, da[..., 0], patch.parts(dim)) as parts:
        plan.launch(
            Kernel(f"swr/{name}.cuh", f"swr::{name}", T=dz.dtype, GateGradient=parts.dtype, **options),
            shared_bytes=shared_bytes,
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
    if z.size == 0:
        return
    sequences = Sequences.of(plan, z, cu_seqlens, position)
    heads, groups, dim = widths
    # If every tile starts with a sequence, none needs to repeat the block before it.
    has_halo = cu_seqlens is not None or FUSED_SLOTS % sequences.slots_each != 0
    across = ceil_div(heads * dim, FUSED_CHANNELS)
    jobs = across * ceil_div(sequences.slot_count, FUSED_CLUSTER * (FUSED_SLOTS - has_halo))
    # The fused kernel projects whole tiles, with their halos, and a group's b and c again for each head.
    fused_columns = jobs * FUSED_CLUSTER * FUSED_SLOTS * STEPS * FUSED_COLUMNS / (x.shape[0] * x.shape[1])
    if fused_columns > widths.total + MIX_IN_COLUMNS or not _can_fuse(plan, x, weight, widths):
        projected = empty_aligned(plan, (*x.shape[:2], widths.total), x.dtype)
        plan_linear(plan, projected, x=x, weight=weight, bias=bias)
        state_and_packing = {"sums": sums, "position": position, "cu_seqlens": cu_seqlens}
        plan_mix(plan, z, projected=projected, **state_and_packing, widths=widths, passes=passes)
        return

    options = {"T": x.dtype, "Bias": bias.dtype, "kHeadDim": dim, "kSharedBytes": plan.target.shared_bytes}
    with streaming(plan, sums, position, sequences) as state:
        plan.launch(
            Kernel("swr/project_and_mix.cuh", "swr::project_and_mix", **options),
            grid=FUSED_CLUSTER * min(jobs, max(plan.target.sm_count // FUSED_CLUSTER, 1)),
            block=4 * WARPGROUP,
            shared_bytes=plan.target.shared_bytes,
            x=panel_map(x[None], STEPS, 64),
            weight=panel_map(weight[None, None], FUSED_CHANNELS // FUSED_CLUSTER, 64),
            gate_weight=panel_map(weight[None, None], 8, 64),
            bias=bias,
            z=_by_head(z, dim),
            state=state,
            sequences=sequences.fields,
            first_row={name: columns.start for name, columns in widths.columns.items()},
            across=divisor(across),
            heads_per_group=divisor(heads // groups),
            heads=heads,
            steps=ceil_div(x.shape[2], 64),
            jobs=jobs,
            has_halo=has_halo,
            passes=passes,
        )


def _can_fuse(plan: Plan, x: Tensor, weight: Tensor, widths: Widths) -> bool:
    has_its_types = x.dtype.itemsize == 2 and widths.head_dim in (8, 16, 32, 64)
    return plan.target.backend == HOPPER and has_its_types and can_map(x) and can_map(weight)


def _members(patch: Patch, widths: Widths) -> int:
    """How many heads of a group lie side by side in a row of the patch."""
    heads, groups, dim = widths
    return math.gcd(heads // groups, patch.columns // patch.lanes(dim), STEPS) if patch.parts(dim) == 1 else 1


def _grouped_shared_bytes(patch: Patch, members: int) -> int:
    """Room for the struct Shared of cuda_src/swr/grouped_backward.cuh, which asserts that it fits."""
    sums, gates = (patch.rows - 2) * patch.columns, patch.threads // members
    floats = patch.channels * (2 * STEPS * (sums + gates) + 4 * patch.rows * patch.columns)
    return floats * F32.itemsize + (patch.rows + 1) * BLOCK_BYTES


def _slices(projected: Tensor, widths: Widths) -> dict[str, Tensor]:
    return {
        name: _by_head(projected[..., columns], 1 if name == "a" else widths.head_dim)
        for name, columns in widths.columns.items()
    }


def _by_head(tensor: Tensor, dim: int) -> Tensor:
    return tensor.reshape(*tensor.shape[:2], tensor.shape[2] // dim, dim)

"""Plans for the middle of the Phalanx layer, which works on its packed projection."""

from dataclasses import replace

from cuspear.kernels.copy import empty_aligned
from cuspear.kernels.divisor import divisor
from cuspear.kernels.linear import plan_linear
from cuspear.kernels.scan import STEPS, Patch, Sequences, in_parts, streaming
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

# The fused kernel's tile: 8 slots of tokens by 64 channels, in clusters of 2.
FUSED_SLOTS, FUSED_CHANNELS, FUSED_CLUSTER = 8, 64, 2
MIX_IN_COLUMNS = 640  # What fusing saves takes as long as projecting about this many more columns.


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
    wide = db, dc, dv, dz, *(inputs[x] for x in "vbc")
    patch = MIX_BACKWARD.fitted(*wide)
    # A group's sums take more registers, and so do rows that are narrower than a warp or than its words.
    if heads > groups or patch.columns < MIX_BACKWARD.columns or patch.channels * dz.dtype.itemsize < 4:
        patch = ROOMY_MIX_BACKWARD.fitted(*wide)
    cover = patch.cover(Sequences.of(plan, dz, cu_seqlens, None), groups, dim)
    with in_parts(plan, da[..., 0], patch.parts(dim)) as parts:
        options = {
            "T": dz.dtype,
            "GateGradient": parts.dtype,
            "kGrouped": heads > groups,
            **patch.options(dim),
        }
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
    if z.size == 0:
        return
    sequences = Sequences.of(plan, z, cu_seqlens, position)
    if not _can_fuse(plan, x, weight, widths, sequences):
        projected = empty_aligned(plan, (*x.shape[:2], widths.total), x.dtype)
        plan_linear(plan, projected, x=x, weight=weight, bias=bias)
        state_and_packing = {"sums": sums, "position": position, "cu_seqlens": cu_seqlens}
        plan_mix(plan, z, projected=projected, **state_and_packing, widths=widths, passes=passes)
        return

    heads, groups, dim = widths
    # If every tile starts with a sequence, none needs to repeat the block before it.
    has_halo = cu_seqlens is not None or FUSED_SLOTS % sequences.slots_each != 0
    across = ceil_div(heads * dim, FUSED_CHANNELS)
    jobs = across * ceil_div(sequences.slot_count, FUSED_CLUSTER * (FUSED_SLOTS - has_halo))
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


def _can_fuse(plan: Plan, x: Tensor, weight: Tensor, widths: Widths, sequences: Sequences) -> bool:
    """The fused kernel projects every slot whole, and a group's b and c again for each of its heads."""
    slots_are_full = 3 * x.shape[0] * x.shape[1] >= 2 * STEPS * sequences.slot_count
    has_its_types = (
        plan.target.backend == HOPPER and x.dtype.itemsize == 2 and widths.head_dim in (8, 16, 32, 64)
    )
    repeated_columns = 2 * (widths.heads - widths.kv_heads) * widths.head_dim
    wastes_little = slots_are_full and repeated_columns <= MIX_IN_COLUMNS
    return has_its_types and wastes_little and can_map(x) and can_map(weight)


def _slices(projected: Tensor, widths: Widths) -> dict[str, Tensor]:
    return {
        name: _by_head(projected[..., columns], 1 if name == "a" else widths.head_dim)
        for name, columns in widths.columns.items()
    }


def _by_head(tensor: Tensor, dim: int) -> Tensor:
    return tensor.reshape(*tensor.shape[:2], tensor.shape[2] // dim, dim)

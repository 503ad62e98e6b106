"""The launch of each flash kernel, and that which joins their splits."""

from dataclasses import dataclass
from typing import Any

from cuspear.kernels.attention import decode_tiling, flash_tiling
from cuspear.kernels.attention.flash_tiling import Tile, Workload
from cuspear.kernels.copy import plan_copy, staged_input
from cuspear.kernels.divisor import divisor
from cuspear.kernels.tiles import WARPGROUP, panel_map
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.target import HOPPER, PORTABLE
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import TensorMap, can_map

COMBINE_WARPS = 8  # In a block, at least.
SPLITS_PER_WARP = flash_tiling.MAX_SPLITS // 32


@dataclass(frozen=True)
class Jobs:
    """A call cut into tiles: what every flash kernel takes. See cuda_src/attention/problem.cuh."""

    operands: dict[str, Tensor]  # q, k and v.
    work: Workload
    tile: Tile
    tiles: int  # Of each head.
    repeats: int  # Of each tile: splits x heads x batch.
    problem: dict[str, Any]
    options: dict[str, Any]
    headers: tuple[str, ...]

    def kernel(self, name: str, **options: Any) -> Kernel:
        header = f"attention/{self.tile.kernel}.cuh"
        return Kernel(header, f"attention::{name}", *self.headers, **self.options, **options)


def launch_jobs(plan: Plan, jobs: Jobs) -> None:
    launches = {HOPPER: _launch_hopper, PORTABLE: _launch_portable, decode_tiling.DECODE: _launch_decode}
    launches[jobs.tile.kernel](plan, jobs)


def launch_combine(
    plan: Plan, out: Tensor, lse: Tensor, parts: Tensor, statistics: Tensor, rate: float
) -> None:
    batch, heads, tokens, dim = out.shape
    splits = statistics.shape[3] // 2
    rows, warps = batch * heads * tokens, ceil_div(splits, SPLITS_PER_WARP)
    rows_per_block = ceil_div(COMBINE_WARPS, warps)
    plan.launch(
        Kernel(
            "attention/combine.cuh",
            "attention::combine",
            T=out.dtype,
            kDim=parts.shape[3] // splits,
            kSplitsPerWarp=SPLITS_PER_WARP,
        ),
        grid=ceil_div(rows, rows_per_block),
        block=(32 * warps, rows_per_block),
        out=out,
        lse=lse,
        parts=parts,
        statistics=statistics,
        tokens=divisor(tokens),
        heads=divisor(heads),
        rows=rows,
        splits=splits,
        dim=dim,
        rate=rate,
    )


def _launch_hopper(plan: Plan, jobs: Jobs) -> None:
    tile, work = jobs.tile, jobs.work
    # A second buffer, if it fits, lets the next tile's queries arrive early.
    query_stages = 2 if flash_tiling.shared_bytes(tile, work, 2) <= plan.target.shared_bytes else 1
    shared_bytes = flash_tiling.shared_bytes(tile, work, query_stages)
    mirrored = flash_tiling.is_mirrored(tile, work, plan.target)
    shares_per_head = ceil_div(jobs.tiles, 2) if mirrored else jobs.tiles
    q, k, v = (_mappable(plan, x) for x in jobs.operands.values())
    plan.launch(
        jobs.kernel("hopper", kQueryStages=query_stages, kSharedBytes=shared_bytes),
        grid=min(shares_per_head * jobs.repeats, plan.target.sm_count),
        block=(1 + tile.rows // 64) * WARPGROUP,
        shared_bytes=shared_bytes,
        q=TensorMap(q.swapaxes(1, 2), (1, tile.rows // tile.packed_heads, tile.packed_heads, 64)),
        k=panel_map(k, tile.keys, 64),
        v=panel_map(v, tile.keys, 64),
        problem=jobs.problem,
        shares_per_head=divisor(shares_per_head),
        shares=shares_per_head * jobs.repeats,
        tiles=jobs.tiles,
        mirrored=mirrored,
    )


def _launch_portable(plan: Plan, jobs: Jobs) -> None:
    tile = jobs.tile
    shared_bytes = flash_tiling.shared_bytes(tile, jobs.work)
    repeats = jobs.repeats // tile.run
    bands = ceil_div(repeats, flash_tiling.band_heads(jobs.work, jobs.tiles, plan.target))
    band = ceil_div(repeats, bands)
    plan.launch(
        jobs.kernel(
            "portable",
            kCopyBytes=jobs.work.copy_bytes,
            kWarps=tile.warps,
            kHoldsQueries=tile.holds_queries,
            kSharedBytes=shared_bytes,
        ),
        grid=bands * jobs.tiles * band,
        block=32 * tile.warps,
        shared_bytes=shared_bytes,
        **_aligned(plan, jobs),
        problem=jobs.problem,
        band=divisor(band),
        tiles=divisor(jobs.tiles),
        repeats=repeats,
        run=tile.run,
    )


def _launch_decode(plan: Plan, jobs: Jobs) -> None:
    tile = jobs.tile
    shared_bytes = decode_tiling.shared_bytes(tile, jobs.work)
    plan.launch(
        jobs.kernel(
            "decode_in_clusters" if tile.cluster > 1 else "decode",
            kWarps=tile.warps,
            kCopyBytes=jobs.work.copy_bytes,
            kCluster=tile.cluster,
            kHoldsQueries=tile.holds_queries,
            kSharedBytes=shared_bytes,
        ),
        grid=jobs.tiles * jobs.repeats * tile.cluster,
        block=32 * tile.warps,
        shared_bytes=shared_bytes,
        **_aligned(plan, jobs),
        problem=jobs.problem,
        repeats=divisor(jobs.repeats),
    )


def _mappable(plan: Plan, x: Tensor) -> Tensor:
    """`x` if TMA can read it, else a copy whose rows start on cache lines, which TMA reads fastest."""
    if can_map(x):
        return x
    staged = plan.empty((*x.shape[:3], round_up(x.shape[3], 64)), x.dtype)[..., : x.shape[3]]
    plan_copy(plan, staged, x)
    return staged


def _aligned(plan: Plan, jobs: Jobs) -> dict[str, Any]:
    width = jobs.work.copy_bytes // jobs.work.dtype.itemsize
    return {name: staged_input(plan, x, lambda x: x.has_runs(width)) for name, x in jobs.operands.items()}

"""The plan of the forward pass on tensor cores; see cuda_src/kda/chunk_scan.cuh and segments.cuh."""

from cuspear.dtypes import F32
from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda.inputs import STRIP, WARP, Fields, Inputs
from cuspear.kernels.kda.scans import Layout, padded_keys
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.tensor import Tensor

CORRECTING_WARPS, CORRECTING_WARPS_OF_SM = 8, 16


def plan_chunked(plan: Plan, out: Tensor, inputs: Inputs, packing: Fields, skipped: int) -> None:
    """Takes sequences of more than `skipped` tokens. Rows must be aligned."""
    layout = Layout.of(plan, inputs, packing, directions=1, skipped=skipped, may_cut=True)
    targets = {"out": out, "state": inputs.state or Tensor.absent(4, F32)}
    results = _segment_results(plan, inputs, layout.segments)
    layout.launch(
        plan, Kernel("kda/chunk_scan.cuh", "kda::chunk_scan"), v=inputs.v, **targets, results=results
    )
    if layout.segments:
        _plan_joins(plan, inputs, {"schedule": layout.scans["schedule"], "results": results, **targets})


def _segment_results(plan: Plan, inputs: Inputs, segments: int) -> Fields:
    """The struct SegmentResults."""
    (*rows, heads, value_dim), key_dim, dtype = inputs.v.shape, inputs.k.shape[-1], inputs.v.dtype
    if not segments:
        return {
            "responses": Tensor.absent(4, dtype),
            "transitions": Tensor.absent(4, F32),
            "exits": Tensor.absent(3, F32),
        }
    columns = round_up(key_dim, STRIP)
    return {
        "responses": plan.empty((*rows, heads, columns), dtype),
        "transitions": plan.empty((segments, heads, key_dim, columns), F32),
        "exits": plan.empty((segments, heads, ceil_div(value_dim, STRIP), STRIP * padded_keys(inputs)), F32)[
            ..., 0
        ],
    }


def _plan_joins(plan: Plan, inputs: Inputs, members: Fields) -> None:
    key_dim, (heads, value_dim) = inputs.k.shape[-1], inputs.v.shape[2:]
    options = {"T": inputs.v.dtype, "kKeyDim": key_dim, "kPaddedKeys": padded_keys(inputs)}
    strips = ceil_div(value_dim, STRIP)

    def launch(kernel: Kernel, warps: int, parts: int, blocks: int) -> None:
        shares = max(blocks // (heads * parts), 1)
        plan.launch(
            kernel,
            grid=shares * heads * parts,
            block=WARP * warps,
            **members,
            heads=divisor(heads),
            parts=divisor(parts),
            shares=shares,
            value_dim=value_dim,
        )

    join = Kernel("kda/segments.cuh", "kda::join_segments", **options)
    launch(join, ceil_div(key_dim, STRIP), strips, plan.target.sm_count)
    warps = min(strips, CORRECTING_WARPS)
    correct = Kernel("kda/segments.cuh", "kda::correct_outputs", **options, kWarps=warps)
    launch(correct, warps, ceil_div(strips, warps), plan.target.sm_count * (CORRECTING_WARPS_OF_SM // warps))

"""The plan that walks the delta rule a token at a time."""

from dataclasses import dataclass
from typing import Any

from cuspear.dtypes import F32
from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda.inputs import Inputs
from cuspear.kernels.packing import check_counts, packing_fields
from cuspear.runtime.arguments import MAX_INT
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

MAX_KEY_DIM = 256  # A thread block holds every key of its columns in registers.
LANE_COLUMNS = 4
STAGED_TOKENS = 4


@dataclass(frozen=True)
class Tile:
    """How a thread block holds its columns of a state; see cuda_src/kda/state_tile.cuh."""

    key_warps: int
    column_warps: int
    column_lanes: int = 8

    @property
    def columns(self) -> int:
        return LANE_COLUMNS * self.column_lanes * self.column_warps

    @property
    def threads(self) -> int:
        return 32 * self.key_warps * self.column_warps

    def options(self, key_dim: int, state: Tensor | None) -> dict[str, Any]:
        return {
            "kKeyDim": key_dim,
            "kColumnLanes": self.column_lanes,
            "kKeyWarps": self.key_warps,
            "kWarps": self.key_warps * self.column_warps,
            "kStatePitch": _pitch(state),
        }


TILE = Tile(key_warps=2, column_warps=2)
# For a step of so many heads that memory is the limit. Whole rows keep each block's traffic in one run.
BUSY_TILE = Tile(key_warps=4, column_warps=1, column_lanes=32)


def plan_recurrent(plan: Plan, out: Tensor, inputs: Inputs) -> None:
    batch, tokens, heads, value_dim = out.shape
    key_heads, key_dim = inputs.q.shape[2:]
    if key_dim > MAX_KEY_DIM:
        raise ValueError(
            f"kda: on a GPU, q and k can have up to {MAX_KEY_DIM} channels a head, got {key_dim}"
        )
    packing = packing_fields(plan, inputs.cu_seqlens, batch, tokens)
    check_counts("kda", batch * tokens, packing["count"])
    jobs = heads * (packing["count"] + (inputs.cu_seqlens is not None))
    is_busy = tokens == 1 and jobs >= 8 * plan.target.sm_count
    tile = plan.target.pinned.get("kda_tile", BUSY_TILE if is_busy else TILE)
    slices = ceil_div(value_dim, tile.columns)

    kernel = Kernel(
        "kda/recurrent.cuh",
        "kda::recurrent",
        T=out.dtype,
        **inputs.gate_options(),
        **tile.options(key_dim, inputs.state),
        kTokens=1 if tokens == 1 and inputs.cu_seqlens is None else STAGED_TOKENS,
    )
    plan.launch(
        kernel,
        grid=jobs * slices,
        block=tile.threads,
        q=inputs.q,
        k=inputs.k,
        v=inputs.v,
        g=inputs.g if inputs.has_channel_gates else inputs.g[..., None],
        beta=inputs.beta,
        o=out,
        state=inputs.state or Tensor.absent(4, F32),
        activations=inputs.activations(),
        packing=packing,
        slices=divisor(slices),
        heads=divisor(heads),
        group=divisor(heads // key_heads),
        value_dim=value_dim,
    )


def _pitch(state: Tensor | None) -> int:
    """The distance between a state's rows if a lane can move its columns in one access, and else 0."""
    if state is None or not state.is_vectorized() or state.shape[-1] % LANE_COLUMNS:
        return 0
    return state.strides[-2] if abs(state.strides[-2]) <= MAX_INT else 0

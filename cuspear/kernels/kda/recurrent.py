"""The plan that walks the delta rule a token at a time."""

from dataclasses import dataclass

from cuspear.dtypes import F32
from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda.inputs import Inputs
from cuspear.kernels.packing import check_counts, packing_fields
from cuspear.runtime.arguments import MAX_INT
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

MAX_KEY_DIM = 256  # A warp holds every key of its columns in registers.
LANE_COLUMNS = 4
STAGED_TOKENS = 4


@dataclass(frozen=True)
class Slice:
    """The value columns of one thread block; see cuda_src/kda/state_tile.cuh."""

    column_lanes: int
    warps: int

    @property
    def columns(self) -> int:
        return LANE_COLUMNS * self.column_lanes * self.warps


WIDE, NARROW = Slice(column_lanes=4, warps=4), Slice(column_lanes=2, warps=4)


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
    fills_card = jobs * ceil_div(value_dim, WIDE.columns) >= 2 * plan.target.sm_count
    part = plan.target.pinned.get("kda_slice", WIDE if fills_card and key_dim <= 128 else NARROW)
    slices = ceil_div(value_dim, part.columns)

    kernel = Kernel(
        "kda/recurrent.cuh",
        "kda::recurrent",
        T=out.dtype,
        **inputs.gate_options(),
        kKeyDim=key_dim,
        kColumnLanes=part.column_lanes,
        kStatePitch=state_pitch(inputs.state),
        kWarps=part.warps,
        kTokens=1 if tokens == 1 else STAGED_TOKENS,
    )
    plan.launch(
        kernel,
        grid=jobs * slices,
        block=32 * part.warps,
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


def state_pitch(state: Tensor | None) -> int:
    """The distance between a state's rows if a lane can move its columns in one access, and else 0."""
    if state is None or not state.is_vectorized() or state.shape[-1] % LANE_COLUMNS:
        return 0
    return state.strides[-2] if abs(state.strides[-2]) <= MAX_INT else 0

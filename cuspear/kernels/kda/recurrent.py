"""The plan that walks the delta rule a token at a time."""

from dataclasses import dataclass

from cuspear.dtypes import F32, Shape
from cuspear.kernels.divisor import divisor
from cuspear.kernels.kda.inputs import WARP, Fields, Inputs
from cuspear.runtime.arguments import MAX_INT
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

RUN = 4  # The floats of a state that a lane moves at once.
STAGED_TOKENS = 4
LEAD_FLOATS = 4096  # For each SM: how far ahead states are prefetched.


@dataclass(frozen=True)
class Tile:
    """How a thread block holds its columns of a state; see cuda_src/kda/state_tile.cuh."""

    key_warps: int
    column_warps: int
    column_lanes: int = 8

    @property
    def columns(self) -> int:
        return RUN * self.column_lanes * self.column_warps

    @property
    def threads(self) -> int:
        return WARP * self.key_warps * self.column_warps

    def options(self) -> Fields:
        return {
            "kColumnLanes": self.column_lanes,
            "kKeyWarps": self.key_warps,
            "kWarps": self.key_warps * self.column_warps,
        }


def walking_tile(key_dim: int) -> Tile:
    """Narrow, so that few heads still spread over the card."""
    return Tile(key_warps=2 * ceil_div(key_dim, 128), column_warps=2)


def streaming_tile(key_dim: int, value_dim: int) -> Tile:
    """For a step of so many heads that memory is the limit. Whole rows keep a block's traffic in one run."""
    return Tile(
        key_warps=4 * ceil_div(key_dim, 128), column_warps=1, column_lanes=32 if value_dim > 64 else 16
    )


def plan_recurrent(plan: Plan, out: Tensor, inputs: Inputs, packing: Fields, longest: int) -> None:
    """Takes sequences of up to `longest` tokens, and the tokens past the last."""
    tokens, heads, value_dim = out.shape[1:]
    is_packed = inputs.cu_seqlens is not None
    jobs = heads * (packing["count"] + is_packed)
    key_dim, state = inputs.k.shape[-1], inputs.state
    is_busy = state is not None and tokens == 1 and not is_packed and jobs >= 8 * plan.target.sm_count
    has_rows = state is not None and state.strides[-1] == 1
    tile = streaming_tile(key_dim, value_dim) if is_busy and has_rows else walking_tile(key_dim)
    parts = ceil_div(value_dim, tile.columns)
    share = key_dim * value_dim // parts // RUN * RUN if is_busy and state and _is_dense(state) else 0

    kernel = Kernel(
        "kda/recurrent.cuh",
        "kda::recurrent",
        **inputs.options(),
        **tile.options(),
        StateStrides=known_strides(state),
        kPrefetches=share > 0,
        kTokens=1 if tokens == 1 and not is_packed else STAGED_TOKENS,
    )
    plan.launch(
        kernel,
        grid=jobs * parts,
        block=tile.threads,
        inputs=inputs.fields(),
        v=inputs.v,
        o=out,
        state=state or Tensor.absent(4, F32),
        packing=packing,
        parts=divisor(parts),
        heads=divisor(heads),
        value_dim=value_dim,
        longest=longest,
        share=share,
        lead=LEAD_FLOATS * plan.target.sm_count // share if share else 0,
    )


def known_strides(state: Tensor | None) -> str:
    """The type KnownStrides. It has the strides if a lane can move a run of columns, or of keys, at once."""
    strides: Shape = (0, 0)
    if state is None:
        strides = (RUN, 1)  # Any constants spare the arithmetic for addresses that are never used.
    elif any(state.is_vectorized(axis) and state.shape[axis] % RUN == 0 for axis in (2, 3)):
        strides = state.strides[2:] if max(map(abs, state.strides[2:])) <= MAX_INT else strides
    return "kda::KnownStrides<{}, {}>".format(*strides)


def _is_dense(state: Tensor) -> bool:
    """Whether it is one aligned run of memory, with either keys or columns first."""
    return any(x.can_reshape(-1) and x.reshape(-1).is_vectorized() for x in (state, state.swapaxes()))

"""Plans for the two rungs below flash attention."""

import math
from typing import Any

from cuspear.dtypes import F32
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.tensor import Tensor

THREADS = 256
TILE = 32  # Queries of a block, and keys of a step: one for each lane.


def plan_naive(
    plan: Plan, out: Tensor, *, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float
) -> None:
    scores = plan.empty((*q.shape[:3], k.shape[2]), F32)
    problem = _problem(out, q, k, v, is_causal, scale)
    for step, blocks in [
        ("naive_scores", ceil_div(scores.size, THREADS)),
        ("naive_softmax", math.prod(q.shape[:3])),
        ("naive_output", ceil_div(out.size, THREADS)),
    ]:
        kernel = Kernel("attention/naive.cuh", f"attention::{step}", T=q.dtype)
        plan.launch(kernel, grid=blocks, block=THREADS, problem=problem, scores=scores)


def plan_tiled(
    plan: Plan, out: Tensor, *, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float
) -> None:
    batch, heads, queries, dim = q.shape
    padded = round_up(dim, TILE)
    plan.launch(
        Kernel("attention/tiled.cuh", "attention::tiled", T=q.dtype, kDim=padded, kThreads=THREADS),
        grid=batch * heads * ceil_div(queries, TILE),
        block=THREADS,
        shared_bytes=3 * TILE * (padded + 1) * F32.itemsize,
        **_problem(out, q, k, v, is_causal, scale),
    )


def _problem(out: Tensor, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> dict[str, Any]:
    """The struct of cuda_src/attention/plain_problem.cuh."""
    sizes = dict(zip(("batch", "heads", "queries", "dim"), q.shape, strict=True))
    others = {"keys": k.shape[2], "group": q.shape[1] // k.shape[1], "is_causal": int(is_causal)}
    return {"q": q, "k": k, "v": v, "out": out, **sizes, **others, "scale": scale}

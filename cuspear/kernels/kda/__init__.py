"""Plans for the delta rule: chunks on tensor cores for prefill, and a token at a time for the rest."""

from typing import Any

from cuspear.kernels.kda import chunked, recurrent
from cuspear.kernels.kda.inputs import Inputs
from cuspear.runtime.plan import Plan
from cuspear.runtime.target import Target
from cuspear.runtime.tensor import Tensor

# What `pinned(kda=...)` takes. Inputs that the chunked kernels cannot run are recurrent in any case.
CHUNKED, RECURRENT = "chunked", "recurrent"
MAX_RECURRENT_TOKENS = 12  # In an average sequence. Up to here a walk ends before the chunked launches would.


def plan_kda(plan: Plan, out: Tensor, *, q: Tensor, scale: float | None, **others: Any) -> None:
    if out.size == 0:
        return
    inputs = Inputs(q=q, scale=q.shape[-1] ** -0.5 if scale is None else float(scale), **others)
    if _method(inputs, plan.target) == CHUNKED:
        chunked.plan_chunked(plan, out, inputs)
    else:
        recurrent.plan_recurrent(plan, out, inputs)


def _method(inputs: Inputs, target: Target) -> str:
    if not chunked.can_run(inputs, target):
        return RECURRENT
    sequences = 1 if inputs.cu_seqlens is None else inputs.cu_seqlens.size - 1
    is_short = inputs.v.shape[1] <= MAX_RECURRENT_TOKENS * sequences
    return target.pinned.get("kda", RECURRENT if is_short else CHUNKED)

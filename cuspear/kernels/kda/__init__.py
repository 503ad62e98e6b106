"""Plans for the delta rule: chunks on tensor cores, but for sequences of a few tokens."""

from typing import Any

from cuspear.kernels.kda.chunked import plan_chunked
from cuspear.kernels.kda.inputs import Inputs
from cuspear.kernels.kda.recurrent import plan_recurrent
from cuspear.kernels.kda.short import plan_short
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

# What `pinned(kda=...)` takes, to send sequences of any length to one kernel.
CHUNKED, RECURRENT = "chunked", "recurrent"
FEW_TOKENS = 8  # A longer sequence ends sooner as a chunk.


def plan_kda(plan: Plan, out: Tensor, **arguments: Any) -> None:
    """Each sequence goes by its own length, so a packed batch launches the kernels for both kinds."""
    if out.size == 0:
        return
    inputs = Inputs.of(**arguments)
    packing, tokens = inputs.packing(plan, "kda"), out.shape[1]
    method = plan.target.pinned.get("kda")
    few = min(tokens, {CHUNKED: 0, RECURRENT: tokens, None: FEW_TOKENS}[method])
    is_short = inputs.state is None and method != RECURRENT
    if few == tokens and not is_short:
        plan_recurrent(plan, out, inputs, packing, longest=few)
        return
    inputs, plan_few = inputs.aligned(plan), plan_short if is_short else plan_recurrent
    with inputs.output(plan, out) as written:
        if few < tokens:
            plan_chunked(plan, written, inputs, packing, skipped=few)
        if few == tokens or inputs.cu_seqlens is not None:
            plan_few(plan, written, inputs, packing, longest=few)

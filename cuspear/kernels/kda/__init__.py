"""Plans for the delta rule: chunks on tensor cores for prefill, and a token at a time for the rest."""

from typing import Any

from cuspear.dtypes import F32
from cuspear.kernels.copy import staged_output
from cuspear.kernels.kda.inputs import Fields, Inputs
from cuspear.kernels.kda.recurrent import plan_recurrent
from cuspear.kernels.kda.scans import plan_scans, takes_chunks
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

# What `pinned(kda=...)` takes. Inputs that the chunked kernels cannot run are recurrent in any case.
CHUNKED, RECURRENT = "chunked", "recurrent"
# The longest average sequence that a walk ends sooner. Packed ones may well hide a long one among them.
MAX_RECURRENT_TOKENS, MAX_PACKED_RECURRENT_TOKENS = 8, 4


def plan_kda(plan: Plan, out: Tensor, **arguments: Any) -> None:
    if out.size == 0:
        return
    inputs = Inputs.of(**arguments)
    packing = inputs.packing(plan, "kda")
    most = MAX_RECURRENT_TOKENS if inputs.cu_seqlens is None else MAX_PACKED_RECURRENT_TOKENS
    quickest = RECURRENT if inputs.average_tokens <= most else CHUNKED
    if takes_chunks(inputs) and plan.target.pinned.get("kda", quickest) == CHUNKED:
        _plan_chunked(plan, out, inputs.aligned(plan), packing)
    else:
        plan_recurrent(plan, out, inputs, packing)


def _plan_chunked(plan: Plan, out: Tensor, inputs: Inputs, packing: Fields) -> None:
    kernel, state = Kernel("kda/chunk_scan.cuh", "kda::chunk_scan"), inputs.state or Tensor.absent(4, F32)
    with staged_output(plan, out, Tensor.is_vectorized) as written:
        plan_scans(plan, kernel, inputs, packing, directions=1, v=inputs.v, out=written, state=state)

"""The plan for drawing the next token of each sequence."""

import numpy as np

from cuspear.kernels.copy import staged_input
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

MAX_VOCAB_SIZE = 1 << 24  # Top-k counts in float32.
THREADS, PER_THREAD = 256, 4  # Small parts, so that one row of 128k logits spreads over a whole GPU.
CUTOFF_THREADS = 1024
WARP = 32
U32, U64 = np.dtype(np.uint32), np.dtype(np.uint64)


def plan_draw_tokens(
    plan: Plan,
    tokens: Tensor,
    *,
    logits: Tensor,
    seeds: Tensor,
    counts: Tensor,
    history: Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
) -> None:
    rows, vocab_size = logits.shape
    cutoffs = Tensor.absent(1, U32)
    if temperature and (top_k < vocab_size or top_p < 1):
        cutoffs = plan.empty((rows,), U32)
        plan.launch(
            Kernel("sampling/cutoff.cuh", "sampling::cutoff", T=logits.dtype, kThreads=CUTOFF_THREADS),
            grid=rows,
            block=CUTOFF_THREADS,
            logits=staged_input(plan, logits, Tensor.is_vectorized),
            cutoffs=cutoffs,
            vocab_size=vocab_size,
            top_k=top_k,
            top_p=float(top_p),
            temperature=float(temperature),
        )

    parts = ceil_div(vocab_size, THREADS * PER_THREAD)
    best = plan.empty((rows, parts), U64)
    options = {"T": logits.dtype, "kThreads": THREADS, "kPerThread": PER_THREAD, "kNoisy": temperature > 0}
    plan.launch(
        Kernel("sampling/candidates.cuh", "sampling::candidates", **options),
        grid=(rows, parts),
        block=THREADS,
        logits=logits,
        cutoffs=cutoffs,
        seeds=seeds,
        counts=counts,
        best=best,
        vocab_size=vocab_size,
        logit_scale=1 / max(temperature, 1.0),
        noise_scale=float(min(temperature, 1)),
    )
    plan.launch(
        Kernel("sampling/record.cuh", "sampling::record"),
        grid=rows,
        block=WARP,
        best=best,
        tokens=tokens,
        counts=counts,
        history=history,
        parts=parts,
        capacity=history.shape[1],
    )

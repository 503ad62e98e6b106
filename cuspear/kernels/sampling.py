"""The plan for drawing the next token of each sequence."""

from typing import Any

import numpy as np

from cuspear.dtypes import BF16, F16, F32
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

MAX_VOCAB_SIZE = 1 << 24  # Top-p sums weights of 40 bits in 64.
THREADS, PER_THREAD = 256, 4  # Small parts, so that one row of 128k logits spreads over a whole GPU.
WARP = 32
U8, U32, U64 = np.dtype(np.uint8), np.dtype(np.uint32), np.dtype(np.uint64)

# The search for a cutoff; see cuda_src/sampling/tally.cuh.
SEARCH_PER_THREAD = 8  # Each block pays for a whole tally, so its part is larger.
DIGIT_BITS = 8
DIGITS = {BF16: 2, F16: 3, F32: 4}  # Of a rank, to tell all values of a type apart.
TALLY_BYTES = 8 * ((1 << DIGIT_BITS) + 2)
NO_ROUND = {"tallies": Tensor.absent(2, U8), "shift": 0, "top_p": 1.0}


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
    last_round = _plan_search(plan, logits, temperature, top_k, top_p) if temperature else NO_ROUND
    parts = ceil_div(vocab_size, THREADS * PER_THREAD)
    best = plan.empty((rows, parts), U64)
    plan.launch(
        Kernel(
            "sampling/candidates.cuh",
            "sampling::candidates",
            **_part_options(logits, PER_THREAD),
            kNoisy=temperature > 0,
        ),
        grid=(rows, parts),
        block=THREADS,
        logits=logits,
        last_round=last_round,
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


def _plan_search(plan: Plan, logits: Tensor, temperature: float, top_k: int, top_p: float) -> dict[str, Any]:
    """Search for top-k's cutoff and then top-p's, a digit in each launch. Returns the last struct Round."""
    rows, vocab_size = logits.shape
    shifts = range(32 - DIGIT_BITS, -1, -DIGIT_BITS)[: DIGITS[logits.dtype]]
    searches = [False] * (top_k < vocab_size) + [True] * (top_p < 1)
    rounds = [(is_top_p, shift) for is_top_p in searches for shift in shifts]
    if not rounds:
        return NO_ROUND

    grid = rows, ceil_div(vocab_size, THREADS * SEARCH_PER_THREAD)
    options = _part_options(logits, SEARCH_PER_THREAD)
    tallies, peaks = plan.empty((len(rounds), rows, TALLY_BYTES), U8), plan.empty(grid, U32)
    plan.launch(
        Kernel("sampling/cutoff.cuh", "sampling::start_search", **options, kTopP=top_p < 1),
        grid=grid,
        block=THREADS,
        logits=logits,
        tallies=tallies,
        peaks=peaks,
        vocab_size=vocab_size,
        rounds=len(rounds),
    )
    previous = NO_ROUND
    for index, (is_top_p, shift) in enumerate(rounds):
        current = {"tallies": tallies[index], "shift": shift, "top_p": float(top_p)}
        plan.launch(
            Kernel("sampling/cutoff.cuh", "sampling::search_round", **options, kTopP=is_top_p),
            grid=grid,
            block=THREADS,
            logits=logits,
            peaks=peaks,
            previous=previous,
            round=current,
            vocab_size=vocab_size,
            top_k=top_k,
            temperature=float(temperature),
        )
        previous = current
    return previous


def _part_options(logits: Tensor, per_thread: int) -> dict[str, Any]:
    return {"T": logits.dtype, "kThreads": THREADS, "kPerThread": per_thread, "kTallyBytes": TALLY_BYTES}

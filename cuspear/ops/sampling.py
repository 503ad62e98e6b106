"""The private op that ends each step of generation."""

from typing import NamedTuple

import numpy as np

from cuspear.dtypes import F32, I32, Array
from cuspear.kernels.sampling import MAX_VOCAB_SIZE, plan_draw_tokens
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.reference import sampling as reference

NO_TOKEN = reference.NO_TOKEN
SEED_TYPE = np.dtype(np.int64)


class Sampler(NamedTuple):
    """How tokens are drawn. A temperature of 0 is greedy; a top_k of the whole vocabulary cuts nothing."""

    temperature: float
    top_k: int
    top_p: float

    @classmethod
    def checked(
        cls, vocab_size: int, temperature: float = 0.0, top_k: int | None = None, top_p: float | None = None
    ) -> "Sampler":
        if vocab_size > MAX_VOCAB_SIZE:
            raise ValueError(f"the vocabulary can have up to {MAX_VOCAB_SIZE} tokens, got {vocab_size}")
        if (temperature := checks.scalar("temperature", temperature)) < 0:
            raise ValueError(f"temperature must be 0 or more, got {temperature}")
        top_k = vocab_size if top_k is None else min(checks.count("top_k", top_k), vocab_size)
        if not 0 < (top_p := 1.0 if top_p is None else checks.scalar("top_p", top_p)) <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        is_greedy = top_k == 1 or temperature < float(np.finfo(F32).tiny)
        return cls(0.0, vocab_size, 1.0) if is_greedy else cls(temperature, top_k, top_p)


def draw_tokens(
    logits: Array, sampler: Sampler, *, seeds: Array, counts: Array, history: Array, out: Array = None
) -> Array:
    """A token for each row of logits [B,V]. It also goes to history[row, counts[row]], and counts advances.

    The noise is a function of the row's seed and count. NaN is never drawn: a row that has nothing above
    -inf records NO_TOKEN and returns 0. A row whose history is full records nothing.
    """
    arrays = {"logits": logits, "seeds": seeds, "counts": counts, "history": history}
    return DRAW_TOKENS(arrays, out, **sampler._asdict())


def _check(
    logits: Array, seeds: Array, counts: Array, history: Array, temperature: float, top_k: int, top_p: float
) -> Result:
    checks.array("logits", logits, ["B", "V"])
    rows, vocab_size = logits.shape
    checks.array("seeds", seeds, [rows], [SEED_TYPE])
    checks.array("counts", counts, [rows], [I32])
    checks.array("history", history, [rows, "capacity"], [I32])
    Sampler.checked(vocab_size, temperature, top_k, top_p)
    if top_k > vocab_size:
        raise ValueError(f"top_k must be at most the {vocab_size} logits of a row, got {top_k}")
    return Result((rows,), I32)


DRAW_TOKENS = Op("generate", _check, reference.draw_tokens, plan_draw_tokens, updates=("counts", "history"))

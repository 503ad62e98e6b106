"""Cases for drawing tokens. The noise is the same on every device, so the tokens must be equal."""

from dataclasses import replace
from typing import Any

import numpy as np

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType
from cuspear.ops.sampling import SEED_TYPE, Sampler, draw_tokens
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs

CAPACITY = 3
NAN, INF = np.nan, np.inf
# Each row has one possible outcome at any temperature.
ODD_ROWS = [
    [NAN, -INF, -3.0, NAN, -INF],
    [1.0, NAN, 2.0, INF, INF],
    [NAN, NAN, NAN, NAN, NAN],
    [-INF, -INF, NAN, -INF, -INF],
    [-3e38, 3e38, 0.0, -0.0, 1e30],
]
ODD_IDS = [2, 3, -1, -1, 1]


def _case(name: str, logits: Any, rows: int, options: dict[str, Any], **checks: Any) -> Case:
    def inputs(draw: Draw) -> Inputs:
        return {
            "logits": logits(draw),
            "seeds": draw.exactly([(2 * row - 1) * 0x1234567890ABCD for row in range(rows)], SEED_TYPE),
            "counts": draw.exactly([row % CAPACITY for row in range(rows)], I32),
            "history": draw.exactly(np.full((rows, CAPACITY), -7), I32),
        }

    def run(logits: Array, **arrays: Array) -> Outputs:
        sampler = Sampler.checked(logits.shape[1], **options)
        first, second = (draw_tokens(logits, sampler, **arrays) for _ in range(2))  # Some histories fill up.
        return {"first": first, "second": second, "counts": arrays["counts"], "history": arrays["history"]}

    settings = ", ".join(f"{key} {value}" for key, value in options.items()) or "greedy"
    return Case(f"draw_tokens {name}, {settings}", inputs, run, tolerance=0.0, **checks)


def _random(dtype: DType, rows: int, vocab_size: int, *, mean: float = 0.0, **options: Any) -> Case:
    def logits(draw: Draw) -> Array:
        if mean:
            return draw.uniform((rows, vocab_size), dtype, mean - 2, mean + 2)
        return draw.normal((rows, vocab_size), dtype, 2.0)

    return _case(f"{dtype} {rows}x{vocab_size}" + f" around {mean}" * bool(mean), logits, rows, options)


def _odd(**options: Any) -> Case:
    def faults(outputs: Outputs) -> list[str]:
        ids = [int(history[row % CAPACITY]) for row, history in enumerate(outputs["history"])]
        return [] if ids == ODD_IDS else [f"the tokens are {ids}, and should be {ODD_IDS}"]

    rows = len(ODD_ROWS)
    return _case("of NaN and inf", lambda draw: draw.exactly(ODD_ROWS, F32), rows, options, faults=faults)


def _benchmark(rows: int, **options: Any) -> Benchmark:
    """One draw from Llama 3's vocabulary."""
    vocab_size = 128256
    sampler = Sampler.checked(vocab_size, **options)
    case = replace(
        _random(BF16, rows, vocab_size, **options),
        run=lambda logits, **arrays: {"ids": draw_tokens(logits, sampler, **arrays)},
    )
    return Benchmark(case, lambda *whole: whole)


WARM = {"temperature": 1.0}

FAMILY = Family(
    "sampling",
    [
        _random(BF16, 2, 128256),
        _random(BF16, 9, 1500, mean=-40.0),  # Many tie for the lead.
        _random(F32, 3, 1),
        _random(BF16, 2, 151936, temperature=0.7),
        _random(F32, 40, 37, temperature=3.0),
        _random(BF16, 1, 128256, temperature=1.0, top_k=50, top_p=0.9),
        _random(BF16, 2, 50257, temperature=0.8, top_p=0.5),
        _random(BF16, 12, 43, mean=-5.0, temperature=2.0, top_k=3),
        _random(F16, 12, 100, temperature=5.0, top_k=6, top_p=0.6),
        _random(F32, 8, 261, mean=-9.0, temperature=1.5, top_p=0.02),
        _random(F32, 6, 20011, temperature=4.0, top_k=9000, top_p=0.95),
        _random(F16, 6, 9001, mean=-90.0, temperature=1.0, top_k=2),  # All share their first digit.
        _odd(),
        _odd(temperature=1.0),
        _odd(temperature=1.0, top_k=4, top_p=0.9),
        _odd(temperature=1e-30, top_k=3, top_p=1e-50),
    ],
    [
        _benchmark(rows, **options)
        for options in ({}, WARM, WARM | {"top_k": 50}, WARM | {"top_p": 0.9})
        for rows in (1, 32)
    ],
)

"""Cases for the gradients of the delta rule."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from cuspear.dtypes import BF16, F16, F32, Array
from cuspear.kernels.kda.inputs import CHUNK
from cuspear.ops.kda_backward import kda_vjp
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs
from cuspear.testing.families.kda import (
    GIVEN,
    NO_DECAY,
    PACKING,
    SHORT_PACKING,
    SOFTPLUS,
    STEEP,
    Problem,
    outer_heads,
)

CHUNKED_TOLERANCE, RMS_TOLERANCE = 0.02, 0.008
# Two sequences far outlast the others, of which some fit a chunk.
UNEVEN_PACKING = tuple(itertools.accumulate([0, 2, 40, 0, 250, 16, 17, 5, 1, 170, 9, 33, 8]))


def pullback_call(
    problem: Problem, dy: Array, dstate: Array = None, **arrays: Array
) -> Callable[[], Outputs]:
    _, pullback = kda_vjp(**arrays, **problem.options)
    return lambda: {f"d{name}": x for name, x in pullback(dy, dstate)._asdict().items() if x is not None}


def case(problem: Problem) -> Case:
    def inputs(draw: Draw) -> Inputs:
        drawn = problem.inputs(draw)
        drawn["dy"] = draw.normal(drawn["v"].shape, problem.dtype)
        if problem.stateful:
            drawn["dstate"] = draw.normal(drawn["state"].shape, F32, 0.02)
        return drawn

    def run(**arrays: Array) -> Outputs:
        return pullback_call(problem, **arrays)()

    rounds_once = problem.dtype == F32 or (problem.tokens <= CHUNK and not problem.stateful)
    name = problem.name.replace("kda", "kda_vjp")
    return Case(name, inputs, run, None if rounds_once else CHUNKED_TOLERANCE, RMS_TOLERANCE)


def _cases() -> Iterator[Case]:
    narrow = Problem(2, 77, 2, key_dim=64, value_dim=64, stateful=True)
    gated_deltanet = Problem(1, 240, 4, SOFTPLUS, key_heads=2, head_gates=True, packing=PACKING)
    in_both_types = [
        Problem(2, 150, 2),
        Problem(1, 240, 2, packing=PACKING, stateful=True),
        Problem(1, 200, 2, STEEP, stateful=True),
        Problem(1, 256, 2, NO_DECAY, repeated_keys=True, stateful=True),
        gated_deltanet,
    ]
    for problem, dtype in itertools.product(in_both_types, (BF16, F32)):
        yield case(replace(problem, dtype=dtype))
    yield case(Problem(3, 1, 2, stateful=True))
    yield case(Problem(1, 600, 2, stateful=True))
    for length in 17, 63, 65, 129:
        yield case(Problem(2, length, 2, stateful=True))
    yield case(Problem(2, 130, 2, GIVEN, stateful=True))
    yield case(Problem(1, 65, 6, SOFTPLUS, key_heads=2, value_dim=64, stateful=True))
    yield case(narrow)
    yield case(replace(narrow, key_dim=96, value_dim=176))
    yield case(replace(narrow, key_dim=24, value_dim=16))
    yield case(Problem(1, 70, 2, key_dim=256, value_dim=80, stateful=True))
    yield case(replace(gated_deltanet, key_dim=168, value_dim=48))
    yield case(Problem(1, 240, 2, value_dim=32, packing=SHORT_PACKING, stateful=True))
    yield case(replace(narrow, gate=SOFTPLUS, value_dim=128, dtype=F16))
    yield case(Problem(2, 70, 2, SOFTPLUS, key_heads=1, key_dim=21, value_dim=37, dtype=F32, stateful=True))
    yield case(Problem(1, 19, 2, key_dim=256, value_dim=200, stateful=True))
    yield case(Problem(2, 40, 2, key_dim=21, value_dim=37, stateful=True))
    yield case(Problem(1, 560, 2, packing=UNEVEN_PACKING))
    yield case(Problem(1, 580, 2, packing=UNEVEN_PACKING, stateful=True))
    yield case(Problem(1, 240, 2, GIVEN, key_dim=21, value_dim=37, dtype=F32, packing=SHORT_PACKING))
    yield case(Problem(1, 900, 1, key_dim=64, value_dim=16, packing=(0, *range(40, 600, 2), 890)))
    yield case(Problem(5, 2, 2))
    yield case(Problem(3, 7, 4, SOFTPLUS, key_heads=2, head_gates=True, key_dim=64, value_dim=176))
    yield case(Problem(2, 16, 2, STEEP, key_dim=256, value_dim=80))
    yield case(
        Problem(3, 7, 4, SOFTPLUS, key_heads=2, head_gates=True, key_dim=64, value_dim=176, stateful=True)
    )
    yield case(Problem(2, 8, 2, STEEP, dtype=F32, stateful=True))
    yield case(Problem(2, 3, 2, GIVEN, key_dim=21, value_dim=37, dtype=F32, stateful=True))
    yield case(Problem(2, 5, 2, key_dim=256, value_dim=80, stateful=True))
    yield case(Problem(1, 60, 2, key_dim=100, value_dim=37, packing=(0, 20, 22, 22, 58), stateful=True))
    yield case(Problem(3, 30, 2, GIVEN, key_dim=21, value_dim=37, dtype=F32, stateful=True))
    yield case(Problem(3, 40, 2))
    yield case(Problem(2, 13, 2, stateful=True))


def benchmark(problem: Problem) -> Benchmark:
    """The pullback alone."""
    tokens = problem.batch * problem.tokens * problem.heads
    return Benchmark(
        case(problem),
        outer_heads,
        nbytes=tokens * (6 * problem.key_dim + 3 * problem.value_dim + 2) * problem.dtype.itemsize,
        flops=12 * tokens * problem.key_dim * problem.value_dim,
        timed=lambda **inputs: pullback_call(problem, **inputs),
    )


TRAINING = [
    Problem(1, 8192, 64),
    Problem(1, 8192, 64, SOFTPLUS),
    Problem(1, 8192, 16),
    Problem(1, 8192, 64, packing=range(0, 8193, 1024)),
]

FAMILY = Family("kda_backward", list(_cases()), [benchmark(problem) for problem in TRAINING])

"""Cases for the sliding window recurrence. Gates lie near 1, where a wrong window shows."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType
from cuspear.ops.dispatch import copy
from cuspear.ops.swr import swr, swr_vjp
from cuspear.state import State
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs

LAYOUTS = ("bthd", "bhdt")
PACKING = (0, 0, 5, 45, 45, 61, 300, 301)  # Of 310 tokens, so some are left over.
MANY_PACKED = tuple(n * n // 14 for n in range(100))  # Of 710 tokens: more sequences than a warp has lanes.
# Of 610 tokens: sequences of 0 to 5, and two that cross boxes.
MOSTLY_SHORT = tuple(itertools.accumulate({20: 150, 70: 41}.get(n, n % 6) for n in range(164)))
# Of 9000 tokens: enough sequences of 0 to 4 for bundles, and longer ones that cross stretches.
CROWDED = tuple(
    itertools.accumulate({0: 0, 430: 1100}.get(n, n % 5 if n % 97 else n // 45) for n in range(3300))
)


def draw_state(draw: Draw, rows: int, heads: int, dim: int) -> Inputs:
    """A state whose rows are at the start, the end and the middle of a block."""
    positions = [(0, 15, 5, 8)[row % 4] for row in range(rows)]
    return {"sums": draw.normal((rows, 2, heads, dim), F32), "position": draw.exactly(positions, I32)}


def _case(
    layout: str,
    dtype: DType,
    size: tuple[int, int, int],
    *,
    dim: int = 16,
    gate_dtype: DType | None = None,
    passes: int = 2,
    packing: Sequence[int] = (),
    stateful: bool = False,
    backward: bool = False,
) -> Case:
    batch, heads, tokens = size
    gate_shape = (batch, tokens, heads) if layout == "bthd" else (batch, heads, tokens)
    shape = (batch, tokens, heads, dim) if layout == "bthd" else (batch, heads, dim, tokens)

    def inputs(draw: Draw) -> Inputs:
        drawn = {"a": draw.uniform(gate_shape, gate_dtype or dtype, 0.8, 1.0), "u": draw.normal(shape, dtype)}
        if packing:
            drawn["cu_seqlens"] = draw.exactly(packing, I32)
        if stateful:
            drawn |= draw_state(draw, len(packing) - 1 if packing else batch, heads, dim)
        if backward:
            drawn["dy"] = draw.normal(shape, dtype)
        return drawn

    def run(a: Array, u: Array, cu_seqlens: Array = None, dy: Array = None, **arrays: Array) -> Outputs:
        if backward:
            da, du = swr_vjp(a, u, layout=layout, passes=passes, cu_seqlens=cu_seqlens)[1](dy)
            return {"da": da, "du": du}
        state = State(**arrays) if stateful else None
        return {"y": swr(a, u, layout=layout, passes=passes, state=state, cu_seqlens=cu_seqlens), **arrays}

    traits = {
        f"dim {dim}": dim != 16,
        f"{gate_dtype} gates": gate_dtype is not None,
        "one pass": passes == 1,
        "packed": bool(packing),
        "with state": stateful,
    }
    title = f"swr {'backward' if backward else 'forward'} {layout} {dtype} {batch}x{heads}x{tokens}"
    return Case(", ".join([title, *itertools.compress(traits, traits.values())]), inputs, run)


def _crossed_case(tokens: int) -> Case:
    """u is a view of a time-major array, and nothing else is."""
    plain = _case("bthd", BF16, (2, 3, tokens), backward=True)

    def run(a: Array, u: Array, dy: Array) -> Outputs:
        y, pullback = swr_vjp(a, copy(u.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2))
        return {"y": y, **dict(zip(("da", "du"), pullback(dy), strict=True))}

    return Case(f"{plain.name}, time-major u", plain.inputs, run)


def _cases(layout: str) -> Iterator[Case]:
    for backward in (False, True):
        yield _case(layout, BF16, (3, 5, 128), backward=backward)
        yield _case(layout, BF16, (1, 2, 2211), backward=backward)
        yield _case(layout, BF16, (70, 1, 1), backward=backward)
        yield _case(layout, BF16, (2, 3, 77), passes=1, backward=backward)
        yield _case(layout, BF16, (1, 3, 310), packing=PACKING, backward=backward)
        yield _case(layout, BF16, (1, 3, 710), packing=MANY_PACKED, backward=backward)
        yield _case(layout, F16, (2, 3, 200), dim=40, gate_dtype=F32, backward=backward)
        yield _case(layout, F32, (2, 9, 184), backward=backward)
        yield _case(layout, F32, (2, 1, 1136), backward=backward)
        yield _case(layout, F32, (2, 2, 49), dim=37, backward=backward)
        # These go through shared memory.
        yield _case(layout, BF16, (9, 37, 5), backward=backward)
        yield _case(layout, BF16, (40, 3, 17), passes=1, backward=backward)
        yield _case(layout, BF16, (1, 9, 610), packing=MOSTLY_SHORT, backward=backward)
        yield _case(layout, BF16, (2, 7, 300), dim=37, backward=backward)
        yield _case(layout, BF16, (1, 3, 610), dim=37, packing=MOSTLY_SHORT, backward=backward)
        yield _case(layout, F16, (7, 2, 6), dim=72, gate_dtype=F32, backward=backward)
        if layout == "bthd":  # These go in bundles, at least on few SMs.
            yield _case(layout, BF16, (1, 32, 9000), packing=CROWDED, backward=backward)
            yield _case(layout, F32, (1, 1, 9000), dim=5, passes=1, packing=CROWDED, backward=backward)
            yield _case(layout, F16, (1, 7, 610), dim=40, packing=MOSTLY_SHORT, backward=backward)
    yield _case(layout, BF16, (5, 3, 1), stateful=True)
    yield _case(layout, BF16, (5, 140, 3), stateful=True)
    yield _case(layout, F32, (5, 3, 4), dim=5, passes=1, stateful=True)
    yield _case(layout, BF16, (3, 3, 1100), stateful=True)
    yield _case(layout, BF16, (5, 3, 160), stateful=True)
    yield _case(layout, BF16, (4, 3, 27), passes=1, stateful=True)
    yield _case(layout, BF16, (1, 3, 310), packing=PACKING, stateful=True)
    yield _case(layout, BF16, (1, 9, 610), packing=MOSTLY_SHORT, stateful=True)
    yield _case(layout, BF16, (9, 7, 6), dim=37, stateful=True)


def _benchmark(layout: str, size: tuple[int, int, int], backward: bool = False) -> Benchmark:
    batch, heads, tokens = size

    def corners(arrays: dict[str, Array]) -> dict[str, Array]:
        rows, outer_heads = slice(None, None, max(batch - 1, 1)), slice(None, None, heads - 1)
        index = (rows, slice(None), outer_heads) if layout == "bthd" else (rows, outer_heads)
        return {name: array[index] for name, array in arrays.items()}

    def pullback_alone(a: Array, u: Array, dy: Array) -> Callable[[], Outputs]:
        pullback = swr_vjp(a, u, layout=layout)[1]
        return lambda: dict(zip(("da", "du"), pullback(dy), strict=True))

    elements = 2 * 1 + 3 * 16 if backward else 1 + 2 * 16  # Read or written for each head and token.
    return Benchmark(
        _case(layout, BF16, size, backward=backward),
        lambda inputs, outputs: (corners(inputs), corners(outputs)),
        nbytes=batch * heads * tokens * elements * BF16.itemsize,
        timed=pullback_alone if backward else None,
    )


FAMILY = Family(
    "swr",
    [*(case for layout in LAYOUTS for case in _cases(layout)), _crossed_case(48), _crossed_case(77)],
    [
        *(
            _benchmark(layout, size, backward)
            for backward in (False, True)
            for size in ((1024, 32, 128), (8, 128, 8192))
            for layout in LAYOUTS
        ),
        *(_benchmark(layout, (1, 32, 65536)) for layout in LAYOUTS),
    ],
)

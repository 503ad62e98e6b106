"""Cases for the embedding: ids that are rare, ids that are frequent, and sorts of several passes."""

from collections.abc import Callable

import numpy as np

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType, Shape
from cuspear.ops.embedding import embedding_vjp
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs


def _case(
    dtype: DType, tokens: Shape, table: Shape, used: int, index_type: DType = I32, *, tied: bool = False
) -> Case:
    """Only the first `used` ids occur. With `tied`, the weight has another gradient, which is added."""

    def inputs(draw: Draw) -> Inputs:
        return {
            "weight": draw.normal(table, dtype),
            "ids": draw.uniform(tokens, index_type, 0, used),
            "dy": draw.normal((*tokens, table[1]), dtype),
        } | ({"addend": draw.normal(table, F32)} if tied else {})

    def run(weight: Array, ids: Array, dy: Array, addend: Array = None) -> Outputs:
        y, pullback = embedding_vjp(weight, ids)
        return {"y": y, "dweight": pullback(dy, addend)}

    ids, rows = ("x".join(map(str, shape)) for shape in (tokens, table))
    name = f"embedding {dtype} {ids} {index_type} ids below {used} in {rows}"
    return Case(name + ", tied" * tied, inputs, run)


def _benchmark(tokens: int, count: int, dim: int, used: int) -> Benchmark:
    def pullback_alone(weight: Array, ids: Array, dy: Array) -> Callable[[], Outputs]:
        pullback = embedding_vjp(weight, ids)[1]
        return lambda: {"dweight": pullback(dy)}

    def some_columns(arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: x if name == "ids" else x[:, :: (dim - 1) // 7] for name, x in arrays.items()}

    name = f"embedding backward {BF16} {tokens} ids below {used} in {count}x{dim}"
    inputs = _case(BF16, (tokens,), (count, dim), used).inputs
    return Benchmark(
        Case(name, inputs, lambda **arrays: pullback_alone(**arrays)()),
        lambda inputs, outputs: (some_columns(inputs), some_columns(outputs)),
        nbytes=tokens * dim * BF16.itemsize + count * dim * F32.itemsize,
        timed=pullback_alone,
    )


FAMILY = Family(
    "embedding",
    [
        _case(BF16, (3, 50), (300, 64), 300),
        _case(BF16, (2, 1100), (40, 72), 5, tied=True),
        _case(BF16, (256,), (2, 8), 1),
        _case(BF16, (70001,), (100000, 4), 100000),
        _case(BF16, (70001,), (256, 4), 2),
        _case(BF16, (15000,), (300000, 4), 300000),
        _case(F16, (2049,), (5000, 6), 5000, np.dtype(np.int64)),
        _case(F32, (2, 3, 70), (9, 37), 3, np.dtype(np.uint8), tied=True),
    ],
    [_benchmark(16384, 32768, 2048, used) for used in (32768, 256, 1)],
)

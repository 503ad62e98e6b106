"""Cases for the residual stream of a language model."""

import math

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType, Shape
from cuspear.ops.residual import add_and_norm, last_tokens
from cuspear.testing.case import ROUNDED_ONCE, Benchmark, Case, Draw, Family, Inputs, Outputs


def _add_and_norm(dtype: DType, shape: Shape, *, sliced: bool = False) -> Case:
    def inputs(draw: Draw) -> Inputs:
        return {
            "x": draw.normal(shape, dtype),
            "update": draw.normal((*shape[:2], shape[2] + sliced), dtype),
            "weight": draw.uniform(shape[2:], dtype, 0.5, 1.5),
        }

    def run(x: Array, update: Array, weight: Array) -> Outputs:
        total, y = add_and_norm(x, update[..., int(sliced) :], weight, eps=1e-5)
        return {"total": total, "y": y}

    name = f"add_and_norm {dtype} {'x'.join(map(str, shape))}" + ", misaligned" * sliced
    return Case(name, inputs, run, tolerance=2 * ROUNDED_ONCE[dtype])  # y comes from the rounded total.


def _last_tokens(dtype: DType, dim: int) -> Case:
    def inputs(draw: Draw) -> Inputs:
        return {"x": draw.normal((1, 40, dim), dtype), "cu_seqlens": draw.exactly([0, 0, 1, 17, 17, 39], I32)}

    return Case(f"last_tokens {dtype} {dim}", inputs, lambda **arrays: {"y": last_tokens(**arrays)}, 0.0)


def _benchmark(shape: Shape) -> Benchmark:
    def some_rows(arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: x if x.ndim == 1 else x[:, :: (shape[1] - 1) // 7] for name, x in arrays.items()}

    return Benchmark(
        _add_and_norm(BF16, shape),
        lambda inputs, outputs: (some_rows(inputs), some_rows(outputs)),
        nbytes=4 * math.prod(shape) * BF16.itemsize,
    )


FAMILY = Family(
    "residual",
    [
        _add_and_norm(BF16, (2, 5, 2048)),
        _add_and_norm(BF16, (3, 37, 64), sliced=True),
        _add_and_norm(F16, (1, 2, 40008)),
        _add_and_norm(F32, (2, 9, 37)),
        _last_tokens(BF16, 300),
        _last_tokens(F32, 7),
    ],
    [_benchmark((2, 8192, 2048))],
)

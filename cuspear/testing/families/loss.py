"""Cases for the cross-entropy, with short rows, sliced rows, and rows that start off a 16-byte boundary."""

from collections.abc import Callable

import numpy as np

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType, Shape
from cuspear.ops.loss import cross_entropy_vjp
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs

I64 = np.dtype(np.int64)


def _case(dtype: DType, shape: Shape, index_type: DType = I32, *, shifted: bool = False) -> Case:
    """Class 1 is ignored. With `shifted`, the last token of each sequence and class 0 are cut off."""

    def inputs(draw: Draw) -> Inputs:
        return {
            "logits": draw.normal(shape, dtype, 3.0),
            "targets": draw.uniform(shape[:-1], index_type, 0, shape[-1] - shifted),
            "dloss": draw.exactly([64], F32),
        }

    def run(logits: Array, targets: Array, dloss: Array) -> Outputs:
        if shifted:
            logits, targets = logits[:, :-1, 1:], targets[:, 1:]
        loss, pullback = cross_entropy_vjp(logits, targets, ignore_index=1)
        return {"loss": loss[None], "dlogits": pullback(dloss.reshape(())).logits}

    name = f"cross_entropy {dtype} {'x'.join(map(str, shape))}, {index_type} targets"
    return Case(name + ", shifted" * shifted, inputs, run)


def _benchmark(rows: int, classes: int) -> Benchmark:
    def inputs(draw: Draw) -> Inputs:
        return {
            "logits": draw.normal((rows, classes), BF16, 3.0),
            "targets": draw.uniform((rows,), I32, 0, classes),
        }

    def pullback_alone(logits: Array, targets: Array) -> Callable[[], Outputs]:
        pullback = cross_entropy_vjp(logits, targets)[1]
        # The gradient of the sum, since its rows can be checked on their own.
        return lambda: {"dlogits": pullback(len(targets)).logits}

    def some_rows(arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: x[:: (rows - 1) // 7] for name, x in arrays.items()}

    name = f"cross_entropy backward {BF16} {rows}x{classes}"
    return Benchmark(
        Case(name, inputs, lambda **arrays: pullback_alone(**arrays)()),
        lambda inputs, outputs: (some_rows(inputs), some_rows(outputs)),
        nbytes=2 * rows * classes * BF16.itemsize,
        timed=pullback_alone,
    )


FAMILY = Family(
    "loss",
    [
        _case(BF16, (3, 5, 32768)),
        _case(BF16, (9, 8257)),
        _case(BF16, (2, 40, 256), I64),
        _case(BF16, (2, 7, 257), I64, shifted=True),
        _case(BF16, (259, 9001)),
        _case(BF16, (600, 9001)),
        _case(BF16, (1, 300007)),
        _case(BF16, (700, 10)),
        _case(BF16, (70, 64)),
        _case(BF16, (5, 16, 38), shifted=True),
        _case(F32, (45, 127)),
        _case(F16, (1101, 3)),
        _case(F32, (2, 3, 5, 1001)),
    ],
    [_benchmark(16384, 32768), _benchmark(8192, 50257)],
)

"""Cases for the strided copy."""

from collections.abc import Callable

import numpy as np

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType, Shape
from cuspear.ops.dispatch import copy
from cuspear.testing.case import Case, Family

I8 = np.dtype(np.int8)


def _copy(name: str, shape: Shape, source: DType, target: DType, view: Callable[[Array], Array]) -> Case:
    return Case(
        f"copy {source} to {target}, {name}",
        lambda draw: {"x": draw.uniform(shape, source, -100, 100)},
        lambda x: {"y": copy(view(x), dtype=target)},
    )


FAMILY = Family(
    "array",
    [
        _copy("contiguous", (33, 64), BF16, F32, lambda x: x),
        _copy("transposed", (5, 33, 17), F32, BF16, lambda x: x.transpose(2, 0, 1)),
        _copy("matrices transposed", (2, 130, 70), F16, F16, lambda x: x.transpose(0, 2, 1)),
        _copy("reversed and misaligned", (9, 130), F16, F16, lambda x: x[::-1, 1::2]),
        _copy("rows of an odd length", (3, 7, 203), BF16, BF16, lambda x: x[:, 1:, 3:-1]),
        _copy("rows of an odd length", (21, 99), I8, I8, lambda x: x[::-1, 2:]),
        _copy("one long odd row", (9001,), F32, BF16, lambda x: x),
        _copy("channels last", (2, 3, 50), BF16, BF16, lambda x: x.transpose(0, 2, 1)),
        _copy("seven axes", (2, 3, 2, 3, 2, 3, 2), I32, F32, lambda x: x.transpose()),
    ],
)

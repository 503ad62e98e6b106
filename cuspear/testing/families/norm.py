"""Cases for the norms, with rows for each way that threads can share one."""

import itertools
import math

from cuspear.dtypes import BF16, F16, F32, Array, DType, Shape
from cuspear.ops.norm import layer_norm, layer_norm_gelu, rms_norm
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs


def _case(
    dtype: DType,
    shape: Shape,
    *,
    gate: str | None = None,
    weighted: bool = True,
    side_dtype: DType | None = None,
    per_head: bool = False,
    launches: int = 1,
) -> Case:
    """With `per_head`, x and the gate are the two halves of each head of one array."""

    def inputs(draw: Draw) -> Inputs:
        drawn = {"x": draw.normal((*shape[:-1], (1 + per_head) * shape[-1]), dtype, 3.0)}
        if weighted:
            drawn["weight"] = draw.uniform(shape[-1:], side_dtype or dtype, 0.5, 1.5)
        if gate and not per_head:
            drawn["gates"] = draw.normal(shape, side_dtype or dtype, 2.0)
        return drawn

    def run(x: Array, weight: Array = None, gates: Array = None) -> Outputs:
        if per_head:
            x, gates = x[:, 1:, 1:, : shape[-1]], x[:, 1:, 1:, shape[-1] :]
        return {"y": rms_norm(x, weight, gate=gates, gate_activation=gate or "sigmoid")}

    traits = {
        f"{gate} gate": gate is not None,
        "no weight": not weighted,
        f"{side_dtype} beside it": side_dtype is not None,
        "heads of a projection": per_head,
    }
    title = f"rms_norm {dtype} {'x'.join(map(str, shape))}"
    return Case(
        ", ".join([title, *itertools.compress(traits, traits.values())]), inputs, run, launches=launches
    )


def _layer_case(
    dtype: DType,
    shape: Shape,
    side_dtype: DType | None,
    *,
    mean: float = 1.0,
    gelu: bool = False,
    launches: int = 1,
) -> Case:
    """Without `side_dtype` there is no weight and no bias."""

    def inputs(draw: Draw) -> Inputs:
        drawn = {"x": draw.uniform(shape, dtype, mean - 4, mean + 4)}
        if side_dtype is not None:
            drawn["weight"] = draw.uniform(shape[-1:], side_dtype, 0.5, 1.5)
            drawn["bias"] = draw.normal(shape[-1:], side_dtype)
        return drawn

    norm = layer_norm_gelu if gelu else layer_norm
    affine = "no weight" if side_dtype is None else f"{side_dtype} weight"
    title = f"{norm.__name__} {dtype} {'x'.join(map(str, shape))}, {affine}, mean {mean:g}"
    return Case(title, inputs, lambda **arrays: {"y": norm(**arrays, eps=1e-5)}, launches=launches)


def _benchmark(case: Case, shape: Shape, passes: int = 2) -> Benchmark:
    def some_rows(arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: x if x.ndim == 1 else x[:: (shape[0] - 1) // 7] for name, x in arrays.items()}

    return Benchmark(
        case,
        lambda inputs, outputs: (some_rows(inputs), some_rows(outputs)),
        nbytes=passes * math.prod(shape) * BF16.itemsize,
    )


def _rows_of(*dims: int) -> list[Shape]:
    return [(2**26 // dim, dim) for dim in dims]


_HEADS = (8192, 64, 128)

FAMILY = Family(
    "norm",
    [
        _case(BF16, (3, 37, 64)),
        _case(BF16, (2, 9, 5, 128), gate="sigmoid"),
        _case(BF16, (2, 9, 5, 128), gate="silu", per_head=True),
        _case(BF16, (7, 768), weighted=False),
        _case(BF16, (5, 2304)),
        _case(BF16, (3, 16384)),
        _case(BF16, (2, 40008), gate="silu"),
        _case(BF16, (3, 70008), gate="silu", launches=3),
        _case(F16, (11, 200), gate="sigmoid", side_dtype=F32),
        _case(BF16, (1003, 3)),
        _case(BF16, (7, 11, 17), gate="silu"),
        _case(BF16, (131, 16)),
        _case(F16, (45, 201)),
        _case(F32, (4096,)),
        _case(F32, (70, 37), gate="silu"),
        _case(F32, (200, 1)),
        _layer_case(BF16, (3, 37, 768), BF16),
        _layer_case(BF16, (2, 40008), None),
        _layer_case(F32, (3, 33001), F32, mean=30000.0, launches=3),
        _layer_case(F16, (9, 1536), F16, gelu=True),
        _layer_case(BF16, (301, 10), BF16),
        _layer_case(BF16, (7, 513), BF16),
        _layer_case(BF16, (2, 40001), F32, launches=3),
        _layer_case(F16, (11, 200), F32),
        _layer_case(F32, (5, 4096), F32, mean=30000.0),
        _layer_case(F32, (70, 37), F32),
    ],
    [
        _benchmark(_case(BF16, _HEADS, gate="sigmoid"), _HEADS, passes=3),
        *(_benchmark(_case(BF16, shape), shape) for shape in _rows_of(64, 1024, 2304, 4096, 16384)),
        *(_benchmark(_layer_case(BF16, shape, BF16), shape) for shape in _rows_of(384, 768, 4096)),
    ],
)

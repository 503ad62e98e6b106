"""Cases for the gradients of the norms, with rows for each way that threads can share one."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from cuspear.dtypes import BF16, F16, F32, Array, DType, Shape
from cuspear.ops.norm_backward import layer_norm_vjp, rms_norm_vjp
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs


def _pullback(
    activation: str | None, dy: Array, addend: Array = None, **arrays: Array
) -> Callable[[], Outputs]:
    """That of layer_norm if there is a bias, and else that of rms_norm."""
    pull: Callable[[Array], Any]
    if "bias" in arrays:
        pull = layer_norm_vjp(**arrays)[1]
    else:
        fused = rms_norm_vjp(**arrays, gate_activation=activation or "sigmoid")[1]._fused
        pull = functools.partial(fused, addend=addend)
    return lambda: {f"d{name}": d for name, d in pull(dy)._asdict().items() if d is not None}


def _case(
    dtype: DType,
    shape: Shape,
    *,
    gate: str | None = None,
    weighted: bool = True,
    side_dtype: DType | None = None,
    residual: bool = False,
    centered: bool = False,
) -> Case:
    def inputs(draw: Draw) -> Inputs:
        drawn = {"x": draw.uniform(shape, dtype, -3, 5), "dy": draw.normal(shape, dtype)}
        if weighted:
            drawn["weight"] = draw.uniform(shape[-1:], side_dtype or dtype, 0.5, 1.5)
        if gate:
            drawn["gate"] = draw.normal(shape, side_dtype or dtype, 2.0)
        if centered:
            drawn["bias"] = draw.normal(shape[-1:], side_dtype or dtype)
        if residual:
            drawn["addend"] = draw.normal(shape, dtype)
        return drawn

    traits = {
        f"{gate} gate": gate is not None,
        "no weight": not weighted,
        f"{side_dtype} beside it": side_dtype is not None,
        "with a residual": residual,
    }
    title = f"{'layer' if centered else 'rms'}_norm backward {dtype} {'x'.join(map(str, shape))}"
    name = ", ".join([title, *itertools.compress(traits, traits.values())])
    return Case(name, inputs, lambda **arrays: _pullback(gate, **arrays)())


def _benchmark(
    shape: Shape, *, gate: str | None = None, residual: bool = False, centered: bool = False
) -> Benchmark:
    """Every gradient is timed. Those that sum over all rows have no part that the oracle could afford."""
    case = _case(BF16, shape, gate=gate, residual=residual, centered=centered)

    def timed(**arrays: Array) -> Callable[[], Outputs]:
        pullback = _pullback(gate, **arrays)
        return lambda: {name: d for name, d in pullback().items() if d.ndim > 1}

    def some_rows(arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: x if x.ndim == 1 else x[:: (shape[0] - 1) // 7] for name, x in arrays.items()}

    return Benchmark(
        Case(case.name, case.inputs, lambda **arrays: timed(**arrays)()),
        lambda inputs, outputs: (some_rows(inputs), some_rows(outputs)),
        nbytes=(3 + 2 * bool(gate) + residual) * math.prod(shape) * BF16.itemsize,
        timed=timed,
    )


FAMILY = Family(
    "norm_backward",
    [
        _case(BF16, (3, 37, 64)),
        _case(BF16, (2, 9, 5, 128), gate="sigmoid"),
        _case(BF16, (7, 768), weighted=False),
        _case(BF16, (1100, 2048), residual=True),
        _case(BF16, (5, 2304)),
        _case(BF16, (70, 1001)),
        _case(BF16, (3, 16384)),
        _case(BF16, (3, 16384), residual=True),
        _case(BF16, (1030, 384), gate="silu", residual=True),
        _case(BF16, (131, 20008), gate="silu"),
        _case(F16, (11, 200), gate="silu", side_dtype=F32),
        _case(BF16, (1003, 3), residual=True),
        _case(BF16, (77, 17), centered=True),
        _case(BF16, (131, 24)),
        _case(F32, (4096,)),
        _case(F32, (70, 37), gate="silu"),
        _case(BF16, (3, 37, 768), centered=True),
        _case(F16, (11, 200), weighted=False, side_dtype=F32, centered=True),
        _case(F32, (130, 4099), centered=True),
        _case(F32, (3, 40004), centered=True),
        _case(BF16, (1, 40001), residual=True),
    ],
    [
        _benchmark((16384, 2048)),
        _benchmark((16384, 2048), residual=True),
        _benchmark((4096, 16384), residual=True),
        _benchmark((8192, 64, 128), gate="sigmoid"),
        *(_benchmark((2**26 // dim, dim)) for dim in (64, 1024, 2304, 4096, 16384)),
        *(_benchmark((2**26 // dim, dim), centered=True) for dim in (768, 4096)),
    ],
)

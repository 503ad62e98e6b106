"""Cases for the gradients of the convolution, with sequences on either side of a thread's run."""

import itertools
import math
from collections.abc import Callable, Sequence

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType, Shape
from cuspear.ops.conv_backward import causal_conv1d_vjp
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs

PACKING = (0, 0, 2, 63, 63, 125, 126, 400)  # Of 410 tokens, so some are left over.


def _pullback(
    activation: str | None, dy: Array, dfinal: Array = None, **arrays: Array
) -> Callable[[], Outputs]:
    pull = causal_conv1d_vjp(**arrays, activation=activation)[1]
    return lambda: {f"d{name}": d for name, d in pull(dy, dfinal)._asdict().items() if d is not None}


def _case(
    dtype: DType,
    shape: Shape,
    *,
    width: int = 4,
    activation: str | None = "silu",
    bias: bool = False,
    state_dtype: DType | None = None,
    packing: Sequence[int] = (),
    channels_first: Sequence[str] = (),
) -> Case:
    """Those of x and dy that `channels_first` names are views of [B,C,T]."""
    batch, tokens, channels = shape

    def run(**arrays: Array) -> Outputs:
        views = {
            name: arrays[name].reshape(batch, channels, tokens).swapaxes(1, 2) for name in channels_first
        }
        return _pullback(activation, **arrays | views)()

    def inputs(draw: Draw) -> Inputs:
        drawn = {name: draw.normal(shape, dtype) for name in ("x", "dy")}
        drawn["weight"] = draw.normal((channels, width), dtype if bias else F32, 0.5)
        if bias:
            drawn["bias"] = draw.normal((channels,), dtype)
        if state_dtype:
            kept = len(packing) - 1 if packing else batch, channels, width - 1
            drawn |= {"state": draw.normal(kept, state_dtype), "dfinal": draw.normal(kept, F32)}
        if packing:
            drawn["cu_seqlens"] = draw.exactly(packing, I32)
        return drawn

    traits = {
        f"width {width}": width != 4,
        "linear": activation is None,
        "bias": bias,
        f"{state_dtype} state": state_dtype is not None,
        "packed": bool(packing),
        f"{' and '.join(channels_first)} channels first": bool(channels_first),
    }
    title = f"conv backward {dtype} {'x'.join(map(str, shape))}"
    name = ", ".join([title, *itertools.compress(traits, traits.values())])
    return Case(name, inputs, run)


def _benchmark(shape: Shape, *, bias: bool = False, packing: Sequence[int] = ()) -> Benchmark:
    def some_channels(arrays: dict[str, Array]) -> dict[str, Array]:
        step = (shape[-1] - 1) // 7
        return {
            name: x if name == "cu_seqlens" else x[..., ::step] if x.ndim == 3 else x[::step]
            for name, x in arrays.items()
        }

    return Benchmark(
        _case(BF16, shape, bias=bias, packing=packing),
        lambda inputs, outputs: (some_channels(inputs), some_channels(outputs)),
        nbytes=3 * math.prod(shape) * BF16.itemsize,
        timed=lambda **arrays: _pullback("silu", **arrays),
    )


FAMILY = Family(
    "conv_backward",
    [
        _case(BF16, (3, 300, 136)),
        _case(BF16, (9, 1, 8)),
        _case(BF16, (2, 700, 1528)),
        _case(BF16, (1, 1400, 1528), packing=(*PACKING, 1300)),
        _case(BF16, (70, 3, 120), bias=True),
        _case(BF16, (2, 200, 72), channels_first=("x", "dy")),
        _case(BF16, (1, 411, 72), packing=PACKING, channels_first=("x", "dy")),
        _case(F16, (1, 411, 37), width=9, packing=PACKING, state_dtype=F32, channels_first=("x",)),
        _case(F32, (2, 99, 40), width=3, bias=True, channels_first=("dy",)),
        _case(BF16, (1, 410, 56), width=9, packing=sorted([*range(0, 300, 5), *[90] * 70, 301, 302])),
        _case(BF16, (1, 410, 8), packing=range(0, 400, 7)),
        _case(BF16, (1, 410, 24), packing=PACKING),
        _case(BF16, (1, 410, 24), packing=PACKING, state_dtype=F32),
        _case(BF16, (5, 2, 24), state_dtype=F32),
        _case(BF16, (2, 0, 24), state_dtype=F32),
        _case(BF16, (2, 130, 16), width=1, state_dtype=F32),
        _case(BF16, (1, 410, 48), width=9, bias=True, packing=PACKING, state_dtype=BF16),
        _case(F16, (2, 125, 40), width=3, bias=True),
        _case(F32, (3, 64, 37), width=2, activation=None, bias=True, state_dtype=F32),
    ],
    [
        _benchmark((1, 8192, 8192)),
        _benchmark((1, 8192, 8192), bias=True),
        _benchmark((1, 16384, 2048), packing=(0, 700, 701, 5000, 9001, 16384)),
    ],
)

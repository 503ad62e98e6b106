"""Cases for AdamW: more tensors than a launch takes, every kind of view, and a tied parameter."""

import math
from collections.abc import Callable, Sequence

from cuspear.adamw_layout import Settings, state_starts
from cuspear.dtypes import BF16, F16, F32, I32, Array, DType, Shape
from cuspear.kernels.adamw import CHUNK, SLOTS
from cuspear.ops.adamw import adamw
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs


def _case(
    title: str,
    dtype: DType,
    shapes: Sequence[Shape],
    *,
    grad_type: DType = F32,
    max_grad_norm: float | None = 1.0,
    view: Callable[[Array], Array] = lambda array: array,
    names_each: int = 1,
    launches: int | None = None,
) -> Case:
    """The state has room for the whole arrays, though the step is on their views."""
    names = tuple(tuple(f"grad_{i}_{j}" for j in range(names_each)) for i in range(len(shapes)))
    settings = Settings(names, (0.9, 0.999), 1e-8, 0.1, max_grad_norm)

    def inputs(draw: Draw) -> Inputs:
        drawn = {
            "state": draw.uniform((3, state_starts(map(math.prod, shapes))[-1]), F32, 0.01, 0.02),
            "step": draw.exactly([6], I32),
            "rate": draw.exactly([0.5], F32),
        }
        for i, shape in enumerate(shapes):
            drawn[f"parameter_{i}"] = draw.uniform(
                shape, dtype, -2, -1
            )  # Unlike the masters, which it resets.
            drawn |= {name: draw.normal(shape, grad_type, 0.3) for name in names[i]}
        return drawn

    def run(state: Array, step: Array, rate: Array, **tensors: Array) -> Outputs:
        whole = {name: x for name, x in tensors.items() if name.startswith("parameter")}
        views = {name: view(x) for name, x in tensors.items()}
        norm = adamw([views[name] for name in whole], views, state, step.reshape(()), rate, settings)
        outputs = {"masters": state[0], "first": state[1], "second": state[2], "step": step, **whole}
        return outputs if norm is None else {**outputs, "norm": norm[None]}

    return Case(f"adamw {dtype}, {title}", inputs, run, launches=launches)


def _benchmark(shape: Shape) -> Benchmark:
    def first_rows(arrays: dict[str, Array]) -> dict[str, Array]:
        return {
            name: x[:4] if x.shape == shape else x if x.size == 1 else x[..., : 4 * shape[1]]
            for name, x in arrays.items()
        }

    return Benchmark(
        _case("x".join(map(str, shape)), BF16, [shape], max_grad_norm=None),
        lambda inputs, outputs: (first_rows(inputs), first_rows(outputs)),
        nbytes=math.prod(shape) * (2 * BF16.itemsize + 7 * F32.itemsize),
    )


_SHAPES = [(3, CHUNK + 8), (1,), (33, 7), (0, 4), (CHUNK,), (5, 1, 4)]
FAMILY = Family(
    "optim",
    [
        _case("clipped", BF16, _SHAPES, launches=3),
        _case("below the limit", BF16, _SHAPES, max_grad_norm=1e4),
        _case("many tensors", BF16, [(1 + i % 5, 9) for i in range(2 * SLOTS + 1)], launches=7),
        _case("misaligned", BF16, [(40, 111), (9,)], view=lambda x: x[1:]),
        _case("transposed", F32, [(40, 24), (9,)], view=lambda x: x[::-1].T),
        _case("tied", F32, [(40, 111), (9,)], names_each=3),
        _case("no clipping", F16, _SHAPES, grad_type=F16, max_grad_norm=None, launches=2),
    ],
    [_benchmark((32768, 2048))],
)

"""Cases for the ops of image encoders: windowed attention, 3 x 3 gathers and resized positions."""

from cuspear.dtypes import BF16, F16, F32, Array, DType, Shape
from cuspear.ops.grid import add_positions, grid_attention, neighbourhoods
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs
from cuspear.testing.families.attention import flash_tolerance


def _attention(
    grid: tuple[int, int],
    window: int | None,
    dtype: DType = BF16,
    *,
    batch: int = 1,
    heads: int = 2,
    dim: int = 64,
) -> Case:
    def inputs(draw: Draw) -> Inputs:
        rows, columns = (window, window) if window else grid
        return {
            "qkv": draw.normal((batch, *grid, 3, heads, dim), dtype),
            "padding": draw.normal((3, heads, dim), dtype),
            "rel_pos_h": draw.normal((2 * rows - 1, dim), dtype, dim**-0.5),
            "rel_pos_w": draw.normal((2 * columns - 1, dim), dtype, dim**-0.5),
        }

    def run(**arrays: Array) -> Outputs:
        return {"out": grid_attention(**arrays, window=window)}

    name = f"attention {dtype} {batch}x({grid[0]}x{grid[1]})x{heads}x{dim}, window {window}"
    return Case(name, inputs, run, flash_tolerance(dtype))


def _neighbourhoods(shape: Shape, dtype: DType, stride: int) -> Case:
    return Case(
        f"neighbourhoods {dtype} {'x'.join(map(str, shape))}, stride {stride}",
        lambda draw: {"x": draw.normal(shape, dtype)},
        lambda x: {"out": neighbourhoods(x, stride=stride)},
        tolerance=0.0,
    )


def _positions(shape: Shape, dtype: DType, table: tuple[int, int]) -> Case:
    return Case(
        f"positions {dtype} {'x'.join(map(str, shape))} from {table[0]}x{table[1]}",
        lambda draw: {"x": draw.normal(shape, dtype), "table": draw.normal((*table, shape[3]), dtype)},
        lambda x, table: {"out": add_positions(x, table)},
    )


def _window_benchmark(heads: int, dim: int) -> Benchmark:
    def last_head(inputs: Inputs, outputs: Outputs) -> tuple[Inputs, Outputs]:
        cut = {name: inputs[name][..., -1:, :] for name in ("qkv", "padding")}
        return inputs | cut, {"out": outputs["out"][..., -dim:]}

    side, window = 64, 14
    values = side * side * heads * dim
    case = _attention((side, side), window, heads=heads, dim=dim)
    return Benchmark(case, last_head, nbytes=4 * values * BF16.itemsize, flops=4 * values * window**2)


FAMILY = Family(
    "grid",
    [
        _attention((18, 31), 14, batch=2),
        _attention((1, 1), 14),
        _attention((14, 28), 14, F16),
        _attention((15, 9), 14, dim=80),
        _attention((17, 16), 16, dim=32),
        _attention((3, 3), 2, heads=3, dim=16),
        _attention((9, 16), 7, F32, batch=2),
        _attention((19, 5), 17, dim=40),
        _attention((5, 11), None, batch=2),
        _neighbourhoods((2, 5, 7, 24), BF16, 1),
        _neighbourhoods((2, 5, 8, 24), BF16, 2),
        _neighbourhoods((1, 1, 1, 3), F16, 2),
        _neighbourhoods((3, 4, 3, 12), F32, 1),
        _positions((2, 10, 23, 16), BF16, (16, 16)),
        _positions((3, 1, 1, 16), BF16, (1, 1)),
        _positions((1, 3, 9, 5), F32, (64, 4)),
        _positions((1, 6, 7, 8), F16, (6, 7)),
    ],
    [_window_benchmark(12, 64), _window_benchmark(16, 80)],
)

"""Cases for SAM's attention. The bias is about as large as the scores, so a wrong table row shows."""

import numpy as np

from cuspear.dtypes import BF16, F16, F32, Array, DType
from cuspear.ops.sam import METHODS, sam_attention
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs
from cuspear.testing.families.attention import Size, flash_tolerance


def _case(
    method: str,
    grid: tuple[int, int],
    dtype: DType = BF16,
    *,
    batch: int = 1,
    heads: int = 2,
    dim: int = 64,
    scale: float | None = None,
    lengths: tuple[int, int] | None = None,
    table_dtype: DType | None = None,
) -> Case:
    """`lengths` gives the tables other lengths than the grid's."""
    table_rows = [2 * side - 1 for side in grid]

    def inputs(draw: Draw) -> Inputs:
        drawn = {name: draw.normal((batch, heads, grid[0] * grid[1], dim), dtype) for name in "qkv"}
        for axis, name in enumerate(("rel_pos_h", "rel_pos_w")):
            if lengths:
                drawn[name] = draw.exactly(_coarse_table(lengths[axis], dim), table_dtype or dtype)
            else:
                drawn[name] = draw.normal((table_rows[axis], dim), dtype, dim**-0.5)
        return drawn

    def run(**arrays: Array) -> Outputs:
        return {"out": sam_attention(**arrays, grid=grid, scale=scale, method=method)}

    name = f"sam {method} {dtype} {batch}x{heads}x({grid[0]}x{grid[1]})x{dim}"
    name += f", scale {scale}" if scale is not None else ""
    name += f", {table_dtype or dtype} tables of {lengths[0]} and {lengths[1]}" if lengths else ""
    return Case(name, inputs, run, flash_tolerance(dtype))


def _coarse_table(rows: int, dim: int) -> Array:
    """A table of few bits. Sampled at quarters of a row, it needs no rounding, which the oracle lacks."""
    return np.random.default_rng(rows).integers(-4, 5, (rows, dim)) / 16


def benchmark(method: str, grid: tuple[int, int], batch: int, heads: int, dim: int = 64) -> Benchmark:
    def last_head(arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: x[-1:, -1:] if x.ndim == 4 else x for name, x in arrays.items()}

    size = Size(batch, heads, heads, grid[0] * grid[1], grid[0] * grid[1], dim)
    return Benchmark(
        _case(method, grid, batch=batch, heads=heads, dim=dim),
        lambda inputs, outputs: (last_head(inputs), last_head(outputs)),
        nbytes=size.nbytes(),
        flops=size.flops(),
    )


FAMILY = Family(
    "sam",
    [
        *(
            case
            for method in METHODS
            for case in (
                _case(method, (5, 64)),
                _case(method, (14, 14), batch=3),
                _case(method, (5, 11), scale=-0.1),
                _case(method, (7, 9), F32),
                _case(method, (5, 11), lengths=(18, 42), table_dtype=F32),
            )
        ),
        *(
            _case("flash", grid)
            for grid in ((1, 1), (1, 64), (12, 64), (64, 3), (1, 150), (131, 1), (19, 23))
        ),
        *(_case("flash", grid) for grid in ((40, 8), (7, 40), (5, 63), (4, 70), (3, 128), (2, 130))),
        *(_case("flash", grid) for grid in ((7, 7), (30, 5), (9, 145))),
        *(_case("flash", grid, scale=-0.1) for grid in ((70, 4), (40, 8), (23, 47))),
        _case("flash", (4, 64), F16),
        _case("flash", (7, 31), dim=40),
        _case("flash", (6, 48), dim=128),
        _case("flash", (3, 64), scale=0.0),
        _case("flash", (3, 64), dim=80),
        _case("flash", (14, 14), dim=80),
        _case("flash", (6, 7), dim=37),
        _case("flash", (9, 20), dim=256, heads=1),
        _case("flash", (14, 14), lengths=(27, 1)),
        _case("flash", (10, 13), F32, lengths=(7, 127)),
    ],
    [
        *(benchmark(method, (64, 64), 1, 12) for method in METHODS),
        benchmark("flash", (64, 64), 1, 16, dim=80),
        benchmark("flash", (14, 14), 25, 12),
    ],
)

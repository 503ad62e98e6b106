"""Cases for matrix products and dense layers."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from cuspear.dtypes import BF16, F16, F32, F64, I8, Array, DType, Shape
from cuspear.kernels.gemm.few_rows import FEW_ROWS
from cuspear.kernels.gemm.gather_cost import GATHER_TILES
from cuspear.kernels.gemm.hopper_tiles import HOPPER_TILES
from cuspear.kernels.gemm.portable import FP32_TILES, PORTABLE_TILES
from cuspear.kernels.gemm.tile import Tile
from cuspear.kernels.gemm.tiling import SMALL
from cuspear.ops.gate import gate_vjp
from cuspear.ops.gemm import gemm
from cuspear.ops.linear import linear, linear_vjp
from cuspear.runtime.target import pinned
from cuspear.testing.case import ROUNDED_ONCE, Benchmark, Case, Draw, Family, Inputs, Outputs

Size = tuple[int, int, int]  # M, N, K
LAYOUTS = ("nt", "nn", "tn", "tt")  # As in BLAS, for row-major a and b: "nt" is a @ b.T.
TF32_TOLERANCE = 2.0**-10  # Each operand is rounded to 11 bits.
LONG_SUM_TOLERANCE = 2e-4  # Tensor cores truncate each time they add to a sum.


def _operand(draw: Draw, shape: Shape, dtype: DType, scale: float = 1.0) -> Array:
    return draw.uniform(shape, I8, -128, 128) if dtype == I8 else draw.normal(shape, dtype, scale)


def product_case(
    size: Size,
    dtype: DType = BF16,
    layout: str = "nt",
    *,
    batches: tuple[Shape, Shape] = ((), ()),
    wide: bool = False,
    tf32: bool = False,
    scaled: bool = False,
) -> Case:
    m, n, k = size
    trans_a, trans_b = (letter == "t" for letter in layout)

    def inputs(draw: Draw) -> Inputs:
        a = _operand(draw, (*batches[0], *((k, m) if trans_a else (m, k))), dtype)
        b = _operand(draw, (*batches[1], *((n, k) if trans_b else (k, n))), dtype, max(k, 1) ** -0.5)
        return {"a": a, "b": b, **({"c": draw.normal((m, n), dtype)} if scaled else {})}

    def run(a: Array, b: Array, c: Array = None) -> Outputs:
        is_oracle = a.dtype == F64
        alpha, beta = (0.75, -2.0) if scaled else (1.0, 0.0)
        out_dtype = F32 if wide and not is_oracle else None
        layouts = {"trans_a": trans_a, "trans_b": trans_b, "tf32": tf32 and not is_oracle}
        return {"out": gemm(a, b, alpha=alpha, beta=beta, c=c, out_dtype=out_dtype, **layouts)}

    traits = {f"batches {batches}": any(batches), "float32 out": wide, "alpha and beta": scaled}
    title = f"gemm {'tf32' if tf32 else dtype} {layout} {m}x{n}x{k}"
    tolerance = TF32_TOLERANCE if tf32 else LONG_SUM_TOLERANCE if wide and k > 8192 else None
    return Case(", ".join([title, *itertools.compress(traits, traits.values())]), inputs, run, tolerance)


def _linear_case(
    size: Size,
    dtype: DType = BF16,
    activation: str | None = None,
    *,
    gated: bool = False,
    residual: bool = False,
    backward: bool = False,
) -> Case:
    m, n, k = size
    rows = 2 * n if gated else n

    def inputs(draw: Draw) -> Inputs:
        drawn = {
            "x": draw.normal((m, k), dtype),
            "weight": draw.normal((rows, k), dtype, k**-0.5),
            "bias": draw.normal((rows,), dtype),
        }
        return drawn | {
            name: draw.normal((m, n), dtype) for name in ["residual"] * residual + ["dy"] * backward
        }

    def run(dy: Array = None, **arrays: Array) -> Outputs:
        if not backward:
            return {"out": linear(**arrays, activation=activation, gated=gated)}
        gradients = linear_vjp(**arrays, activation=activation, gated=gated)[1](dy)
        return {f"d{name}": getattr(gradients, name) for name in arrays}

    traits = {str(activation): activation is not None, "gated": gated, "residual": residual}
    title = f"linear {'backward ' * backward}{dtype} {m}x{n}x{k}"
    # The gradient of the sums is rounded before it is multiplied.
    tolerance = 2 * ROUNDED_ONCE[dtype] if backward and activation else None
    return Case(", ".join([title, *itertools.compress(traits, traits.values())]), inputs, run, tolerance)


def with_tile(case: Case, tile: Tile) -> Case:
    """`case` with its products on one tile, where the kernel in use has one of that shape."""

    def run(**inputs: Array) -> Outputs:
        with pinned(gemm=tile):
            return case.run(**inputs)

    return replace(case, name=f"{case.name}, tile {tile}", run=run)


def _gate_case(shape: Shape, dtype: DType) -> Case:
    def inputs(draw: Draw) -> Inputs:
        return {
            "sums": draw.normal((*shape[:-1], 2 * shape[-1]), dtype, 3.0),
            "dy": draw.normal(shape, dtype),
        }

    def run(sums: Array, dy: Array) -> Outputs:
        y, pullback = gate_vjp(sums, "silu")
        return {"y": y, "dsums": pullback(dy)}

    return Case(f"gate and its gradient {dtype} {'x'.join(map(str, shape))}", inputs, run, launches=2)


def _few_row_cases() -> Iterator[Case]:
    """Each kind of sum and each layout of b, with aligned rows and odd ones."""
    for case in (
        *(product_case(size, scaled=True) for size in ((1, 520, 4096), (8, 37, 1304), (3, 16, 8))),
        _linear_case((5, 77, 1096), F16, "silu", gated=True, residual=True),
        product_case((1, 77, 1099)),
        _linear_case((13, 6401, 131), BF16, "gelu", gated=True),
        product_case((16, 203, 1099), BF16, "nn", scaled=True),
        product_case((3, 72, 333), F16, "tn", batches=((2, 1), (3,))),
        product_case((23, 77, 1099), I8),
        product_case((31, 77, 333), F16, "nn"),
        product_case((11, 76, 1099), F32, "nn", tf32=True),
        product_case((2, 77, 1099), F32, "nn"),
        _linear_case((3, 77, 333), F32, "silu", gated=True),
    ):
        yield with_tile(case, FEW_ROWS)
    yield with_tile(
        product_case((5, 77, 1099), BF16, "nn", batches=((3,), (3,))), replace(FEW_ROWS, splits=3)
    )
    yield product_case((203, 3, 1099), scaled=True)  # Few columns are few rows of the transposed product.


def _gathered_cases() -> Iterator[Case]:
    for tile in dict.fromkeys((*GATHER_TILES, *PORTABLE_TILES)):
        yield with_tile(product_case((300, 264, 333), F32, "nn", tf32=True, scaled=True), tile)
    yield with_tile(product_case((70, 272, 1000), I8, "nn"), Tile(64, 128, splits=3))
    yield product_case((300, 144, 1008), I8, "nn", batches=((2, 1), (3,)))


def _cases() -> Iterator[Case]:
    ragged = (650, 520, 328)
    for tile in dict.fromkeys((*HOPPER_TILES, *PORTABLE_TILES)):
        yield with_tile(product_case(ragged), tile)
    # Residuals come through the ring: in two stages or one, in narrow panels, and between turns.
    for tile in (
        Tile(128, 256, cluster=2),
        Tile(128, 160, True, cluster=2),
        Tile(128, 192),
        Tile(64, 64),
    ):
        yield with_tile(_linear_case(ragged, residual=True), tile)
    swapped = Tile(128, 160, swapped=True)
    yield with_tile(_linear_case((300, 520, 1000), BF16, "gelu", residual=True), swapped)
    yield with_tile(product_case((296, 520, 1000), F16, "nn", batches=((2, 1), (3,))), swapped)
    yield with_tile(_linear_case((300, 520, 1000), BF16, "silu", gated=True), Tile(128, 224))
    yield with_tile(_linear_case((650, 521, 328)), Tile(128, 160, True, cluster=2))
    yield with_tile(product_case((648, 520, 1000), BF16, "tn"), Tile(128, 256, cluster=2, splits=3))
    yield with_tile(product_case((648, 520, 1000), BF16, "tn", wide=True), Tile(256, 128, splits=8))
    # Transposed operands in half panels, float32 results written transposed, and a last panel that overlaps.
    for tile in (
        Tile(192, 96),
        Tile(192, 96, swapped=True, splits=2),
        Tile(256, 160, across=2),
    ):
        yield with_tile(product_case((648, 520, 1000), BF16, "tn", wide=True), tile)
    yield with_tile(product_case((650, 520, 1000), I8), Tile(128, 176, swapped=True))
    yield with_tile(_linear_case((650, 520, 1000), BF16, "gelu", residual=True), Tile(192, 176, across=2))
    yield with_tile(_linear_case((650, 520, 1000), BF16, "silu", gated=True), Tile(256, 160, across=2))
    for tile in PORTABLE_TILES:  # Several rounds of the ring, with every edge inside a 16-byte copy.
        yield with_tile(product_case((203, 141, 1003), F16, "tn"), tile)
        yield with_tile(_linear_case((203, 141, 1003), BF16, "gelu", gated=True, residual=True), tile)
    yield with_tile(product_case((650, 1000, 1000)), Tile(64, 64))  # Enough blocks to share the SMs.
    for tile in FP32_TILES:  # Each way of copying an operand: along K, in runs of 4 and singly.
        yield with_tile(product_case((300, 264, 70), F32), tile)
        yield with_tile(product_case((132, 77, 53), F32, "tn"), tile)
        yield with_tile(product_case((77, 132, 53), F32, "tn"), replace(tile, splits=2))
    yield with_tile(_linear_case((140, 132, 70), F32, "silu", gated=True), FP32_TILES[0])
    for layout in LAYOUTS[1:]:
        yield product_case((648, 520, 328), BF16, layout)
        yield product_case((131, 77, 53), F32, layout, scaled=True)
    yield product_case(ragged, F16, scaled=True)
    yield product_case((131, 77, 53), BF16, "tn", scaled=True)
    yield product_case(ragged, BF16, wide=True)
    yield product_case(ragged, F32, "nn", tf32=True)
    yield product_case((650, 520, 1000), I8, "nn")
    yield product_case((72, 88, 112), batches=((3, 1), (2,)))
    for dtype in (BF16, I8):
        yield with_tile(product_case((19, 7, 45), dtype, "nn", batches=((3, 1), (5,))), SMALL)
    yield with_tile(product_case((7, 19, 13), F32, "tt", tf32=True, scaled=True), SMALL)
    yield with_tile(_linear_case((19, 21, 37), F16, "gelu", residual=True), SMALL)
    yield product_case((9, 520, 8192))
    yield from _few_row_cases()
    yield from _gathered_cases()
    yield product_case((72, 136, 5000), BF16, "tn", wide=True)
    yield product_case((5, 8, 0), scaled=True)
    yield _linear_case(ragged, BF16, "gelu", residual=True)
    yield _linear_case(ragged, BF16, "silu", gated=True)
    yield _linear_case(ragged, F16, "silu", gated=True, residual=True)
    yield _linear_case((3, 72, 4096), BF16, "silu", gated=True, residual=True)
    yield _linear_case((70, 67, 45), F32, "gelu", gated=True, residual=True)
    for activation in ("gelu_tanh", "quick_gelu", "sigmoid"):
        yield _linear_case((72, 88, 112), F16, activation)
    yield _linear_case((648, 520, 328), residual=True, backward=True)
    yield _linear_case((72, 88, 112), BF16, "gelu", gated=True, backward=True)
    yield _gate_case((3, 50, 88), BF16)
    yield _gate_case((7, 37), F32)


def _benchmark(case: Case, size: Size, dtype: DType, out_dtype: DType, layout: str = "nt") -> Benchmark:
    m, n, k = size
    # The steps are odd, so the sample meets every place in a tile.
    rows, columns = slice(None, None, m // 64 | 1), slice(None, None, n // 64 | 1)

    def sample(inputs: Inputs, outputs: Outputs) -> tuple[Inputs, Outputs]:
        indices = {
            "a": (..., rows) if layout[0] == "t" else rows,
            "b": columns if layout[1] == "t" else (..., columns),
            "x": rows,
            "weight": columns,
            "bias": columns,
        }
        return {name: x[indices[name]] for name, x in inputs.items()}, {"out": outputs["out"][rows, columns]}

    nbytes = (m + n) * k * dtype.itemsize + m * n * out_dtype.itemsize
    return Benchmark(case, sample, nbytes=nbytes, flops=2 * m * n * k)


def product_benchmark(
    size: Size, dtype: DType = BF16, layout: str = "nt", *, wide: bool = False, tf32: bool = False
) -> Benchmark:
    case = product_case(size, dtype, layout, wide=wide, tf32=tf32)
    return _benchmark(case, size, dtype, F32 if wide or dtype == I8 else dtype, layout)


def linear_benchmark(size: Size, dtype: DType = BF16, activation: str | None = None) -> Benchmark:
    return _benchmark(_linear_case(size, dtype, activation), size, dtype, dtype)


CUBE = (4096, 4096, 4096)
MLP = (4096, 3072, 768)
MAIN_SIZES = (
    *((side, side, side) for side in (1024, 2048, 4096, 8192)),
    (131072, 1568, 512),
    (131072, 512, 512),
    MLP,
    (1, 8192, 8192),
    (16, 8192, 8192),
)

FAMILY = Family(
    "gemm",
    list(_cases()),
    [
        *(product_benchmark(size) for size in MAIN_SIZES),
        *(product_benchmark(CUBE, BF16, layout) for layout in LAYOUTS[1:]),
        *(product_benchmark(CUBE, dtype) for dtype in (F16, I8, F32)),
        product_benchmark(CUBE, F32, tf32=True),
        product_benchmark((1568, 512, 131072), BF16, "tn", wide=True),
        linear_benchmark(MLP, BF16, "gelu"),
    ],
)

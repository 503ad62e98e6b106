"""Cases for the fusions of the GLM vision tower."""

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType
from cuspear.ops.dispatch import copy
from cuspear.ops.tower import limited_swiglu, norm_and_turn
from cuspear.testing.case import Case, Draw, Family, Inputs, Outputs


def _norm_and_turn(dtype: DType, patches: int, heads: int, dim: int) -> Case:
    def inputs(draw: Draw) -> Inputs:
        return {
            "qkv": draw.normal((patches, 3, heads, dim), dtype, 3.0),
            "q_weight": draw.uniform((dim,), dtype, 0.5, 1.5),
            "k_weight": draw.uniform((dim,), dtype, 0.5, 1.5),
            "positions": draw.uniform((patches, 2), I32, 0, 3000),
        }

    def run(qkv: Array, **others: Array) -> Outputs:
        qkv = copy(qkv)  # Whatever view it came as.
        norm_and_turn(qkv, **others, eps=1e-5, theta=10000.0)
        return {"q and k": qkv[:, :2], "v": qkv[:, 2]}

    return Case(f"norm_and_turn {dtype} {patches}x{heads}x{dim}", inputs, run, launches=2)


def _limited_swiglu(dtype: DType, rows: int, columns: int) -> Case:
    return Case(
        f"limited_swiglu {dtype} {rows}x{columns}",
        lambda draw: {"x": draw.normal((rows, 2 * columns), dtype, 3.0)},
        lambda x: {"y": limited_swiglu(x, limit=2.5)},
        launches=1,
    )


FAMILY = Family(
    "tower",
    [
        _norm_and_turn(F16, 37, 16, 64),
        _norm_and_turn(BF16, 45, 3, 80),
        _norm_and_turn(BF16, 131, 1, 8),
        _norm_and_turn(F32, 5, 5, 256),
        _limited_swiglu(BF16, 37, 192),
        _limited_swiglu(F32, 9, 13),
    ],
)

"""Matrix products."""

from typing import Any

import numpy as np

from cuspear.dtypes import BF16, F16, F32, FLOATS, I8, I32, Array, DType, Shape
from cuspear.kernels.gemm import plan_gemm
from cuspear.ops import checks
from cuspear.ops.checks import Result, flag
from cuspear.ops.dispatch import Op
from cuspear.reference import gemm as reference
from cuspear.runtime import memory

MAX_INTEGER_SCALE = 2**24  # Kernels take alpha and beta as floats, which hold every integer up to this.


def gemm(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Array = None,
    trans_a: bool = False,
    trans_b: bool = False,
    out_dtype: Any = None,
    tf32: bool = False,
    out: Array = None,
) -> Array:
    """alpha * a @ b + beta * c, summed in float32 and rounded once.

    a [..., M, K] and b [..., K, N] share a type. Leading axes broadcast, and vectors behave, as in
    numpy.matmul. `trans_a` and `trans_b` swap an operand's last two axes. c broadcasts to the result's shape
    and is not read if beta is 0.

    `out_dtype` is the operands' type or float32; the default is the type of `out`, or else the operands'.
    int8 operands give int32 exactly, with whole-number alpha and beta and an int32 c.
    `tf32=True` lets tensor cores multiply float32 operands, keeping 10 bits of their mantissas.
    """
    a = memory.adopt(a, "gemm: a")
    dtype = result_type("gemm", a, out_dtype, out)
    return _multiply(GEMM, a, b, c, alpha, beta, dtype, trans_a, trans_b, tf32, out)


def tensor_core_gemm(a: Array, b: Array, *, alpha: float = 1.0, beta: float = 0.0, c: Array = None) -> Array:
    """`gemm` of bfloat16 or float16 operands, with a float32 result."""
    return _multiply(TENSOR_CORE_GEMM, a, b, c, alpha, beta, F32)


def tensor_core_gemm_int8(a: Array, b: Array) -> Array:
    """a @ b of int8 operands, exactly, in int32."""
    return _multiply(TENSOR_CORE_GEMM_INT8, a, b, None, 1.0, 0.0, I32)


def _multiply(
    op: Op,
    a: Array,
    b: Array,
    c: Array,
    alpha: float,
    beta: float,
    out_dtype: DType,
    trans_a: bool = False,
    trans_b: bool = False,
    tf32: bool = False,
    out: Array = None,
) -> Array:
    # Equal options share a memo entry, and 1 == 1.0 == True, so each gets its one proper type first.
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = checks.scalar(f"{op.name}: alpha", alpha), checks.scalar(f"{op.name}: beta", beta)
    if not type(trans_a) is type(trans_b) is type(tf32) is bool:
        caller, flags = op.name, {"trans_a": trans_a, "trans_b": trans_b, "tf32": tf32}
        trans_a, trans_b, tf32 = [flag(caller, *item) for item in flags.items()]
    arrays = {"a": a, "b": b, "c": c if beta else None}
    return op(
        arrays, out, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b, out_dtype=out_dtype, tf32=tf32
    )


def result_type(caller: str, operand: Array, out_dtype: Any, out: Array) -> DType:
    """The type that `out_dtype` names, or else the default for a product of `operand`."""
    if out_dtype is not None:
        try:
            return np.dtype(out_dtype)
        except TypeError:
            raise TypeError(f"{caller}: out_dtype must be a NumPy type, got {out_dtype!r}") from None
    if operand.dtype == I8:
        return I32
    if out is not None and memory.adopt(out, f"{caller}: out").dtype == F32:
        return F32
    return operand.dtype


def check_result_type(operand: Array, out_dtype: DType) -> list[DType]:
    """Check `out_dtype`, and return the types that may be added to the product."""
    accepted = [I32] if operand.dtype == I8 else checks.beside(operand)
    if out_dtype not in accepted:
        names = " or ".join(dtype.name for dtype in accepted)
        raise TypeError(f"out_dtype must be {names} for {operand.dtype} operands, got {out_dtype}")
    return accepted


def _check(
    operand_types: tuple[DType, ...],
    *,
    a: Array,
    b: Array,
    c: Array,
    alpha: float,
    beta: float,
    trans_a: bool,
    trans_b: bool,
    out_dtype: DType,
    tf32: bool,
) -> Result:
    checks.array("a", a, None, operand_types)
    checks.array("b", b, None, [a.dtype])
    addend_types = check_result_type(a, out_dtype)
    if tf32 and a.dtype != F32:
        raise TypeError(f"tf32=True needs float32 operands, got {a.dtype}")
    for name, value in (("alpha", alpha), ("beta", beta)):
        checks.scalar(name, value)
        if a.dtype == I8 and not (value.is_integer() and abs(value) <= MAX_INTEGER_SCALE):
            raise ValueError(f"{name} must be a whole number within 2^24 of 0 for int8 operands, got {value}")

    shape = _product_shape(_operand_shape("a", a, trans_a), _operand_shape("b", b, trans_b))
    if beta:
        if c is None:
            raise ValueError(f"beta is {beta}, so c must be given")
        checks.array("c", c, None, addend_types)
        if not checks.broadcasts(c, shape):
            raise ValueError(f"c must broadcast to the result's shape {list(shape)}, got {list(c.shape)}")
    return Result(shape, out_dtype)


def _operand_shape(name: str, operand: Array, transposed: bool) -> Shape:
    shape = operand.shape
    if not shape:
        raise ValueError(f"{name} must have at least one axis, got a scalar")
    if transposed and len(shape) == 1:
        raise ValueError(f"trans_{name} swaps the last two axes of {name}, got shape {list(shape)}")
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else shape


def _product_shape(a: Shape, b: Shape) -> Shape:
    got = f"got {list(a)} and {list(b)} after any transposes"
    inner, columns = (b[0], ()) if len(b) == 1 else (b[-2], b[-1:])
    if a[-1] != inner:
        raise ValueError(f"a [..., M, K] and b [..., K, N] must agree in K, {got}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the leading axes of a and b must broadcast, {got}") from None
    return (*batch, *a[-2:-1], *columns)


def _product_of(name: str, *operand_types: DType) -> Op:
    return Op(name, lambda **arguments: _check(operand_types, **arguments), reference.gemm, plan_gemm)


GEMM = _product_of("gemm", *FLOATS, I8)
TENSOR_CORE_GEMM = _product_of("tensor_core_gemm", BF16, F16)
TENSOR_CORE_GEMM_INT8 = _product_of("tensor_core_gemm_int8", I8)

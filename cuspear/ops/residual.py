"""The private ops of a language model's residual stream."""

from cuspear.dtypes import Array
from cuspear.kernels.residual import plan_add_and_norm, plan_last_tokens
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.norm import check_eps
from cuspear.ops.norm_backward import RmsNormPullback
from cuspear.reference import residual as reference


def add_and_norm(x: Array, update: Array, weight: Array, *, eps: float) -> tuple[Array, Array]:
    """`total = x + update` and `rms_norm(total, weight)`, in one pass."""
    return ADD_AND_NORM({"x": x, "update": update, "weight": weight}, eps=eps)


def add_and_norm_vjp(
    x: Array, update: Array, weight: Array, *, eps: float
) -> tuple[Array, Array, RmsNormPullback]:
    """`add_and_norm`, and the pullback of the norm of the total."""
    total, y = add_and_norm(x, update, weight, eps=eps)
    held = {"x": total, "weight": weight, "bias": None, "gate": None}
    return total, y, RmsNormPullback(held, Result(y.shape, y.dtype), eps, "sigmoid")


def last_tokens(x: Array, cu_seqlens: Array) -> Array:
    """The last token of each sequence of x [B,T,D], as [sequences, 1, D]. An empty packed one has zeros."""
    return x[:, -1:] if cu_seqlens is None else LAST_TOKENS({"x": x, "cu_seqlens": cu_seqlens})


def _check_add_and_norm(x: Array, update: Array, weight: Array, eps: float) -> tuple[Result, Result]:
    checks.array("x", x, ["B", "T", "D"])
    checks.array("a mixer's result", update, x.shape, [x.dtype])
    checks.array("weight", weight, x.shape[-1:], [x.dtype])
    check_eps(eps)
    return Result(x.shape, x.dtype), Result(x.shape, x.dtype)


def _check_last_tokens(x: Array, cu_seqlens: Array) -> Result:
    checks.array("x", x, ["B", "T", "D"])
    batch, tokens, dim = x.shape
    return Result((checks.sequence_count(cu_seqlens, batch, tokens), 1, dim), x.dtype)


ADD_AND_NORM = Op("LanguageModel", _check_add_and_norm, reference.add_and_norm, plan_add_and_norm)
LAST_TOKENS = Op(
    "LanguageModel", _check_last_tokens, reference.last_tokens, plan_last_tokens, indices=("cu_seqlens",)
)

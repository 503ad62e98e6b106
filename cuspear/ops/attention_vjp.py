"""The gradients of flash attention."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cuspear.dtypes import Array
from cuspear.kernels.attention.backward import plan_backward
from cuspear.ops import checks
from cuspear.ops.attention import FLASH, flash_attention, normalized_window
from cuspear.ops.checks import Result, flag
from cuspear.ops.dispatch import Op
from cuspear.ops.gradient import gradient_of, hold, taking_blame
from cuspear.reference.attention import Window, resolved_scale
from cuspear.reference.attention_backward import flash_attention_backward
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

NAME = "flash_attention_vjp"


class AttentionGradients(NamedTuple):
    """Each has the shape and the type of its input."""

    q: Array
    k: Array
    v: Array


@taking_blame
def flash_attention_vjp(
    q: Array,
    k: Array,
    v: Array,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    mask: Array = None,
    layout: str = "bhtd",
    cu_seqlens: Array = None,
    kv_lengths: None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    out: Array = None,
) -> tuple[Any, Callable[[Array], AttentionGradients]]:
    """`flash_attention` without a cache, and a pullback from the output's gradient to those of q, k and v.

    The gradients of k and v have the same bits on every run. That of q is summed in any order, so its last
    bit may differ, unless `deterministic` is set. No gradient passes through the log-sum-exp or to `mask`.

    The pullback may be called again. It holds the inputs and the results by reference, so they must not
    change until then, and `out` must lie apart from the inputs.
    """
    if kv_lengths is not None:
        raise ValueError(f"{NAME}: kv_lengths must be None, since gradients do not pass through a cache")
    return_lse = flag(NAME, "return_lse", return_lse)
    window = normalized_window(NAME, window, is_causal)
    results, backward = _attend(
        BACKWARD, q, k, v, mask, cu_seqlens, out, deterministic, scale=scale, window=window, layout=layout
    )
    return results if return_lse else results[0], lambda dout: AttentionGradients(*backward(dout))


def joined_attention_vjp(
    q: Array, k: Array, v: Array, *, window: Window, cu_seqlens: Array = None, deterministic: bool = False
) -> tuple[Array, Callable[[Array], Array]]:
    """For layers whose q, k and v [B,T,H,D] come from one projection. `window` is (before, after).

    The pullback gives one array [B,T,Hq + 2 Hkv,D]: the gradients of q, k and v, joined along the heads.
    """
    results, backward = _attend(
        JOINED, q, k, v, None, cu_seqlens, None, deterministic, scale=None, window=window, layout="bthd"
    )
    return results[0], backward


def _attend(
    op: Op,
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    cu_seqlens: Array,
    out: Array,
    deterministic: bool,
    **options: Any,
) -> tuple[tuple[Array, Array], Callable[[Array], Any]]:
    deterministic = flag(NAME, "deterministic", deterministic)
    held = hold(NAME, out, q=q, k=k, v=v, mask=mask) | {"cu_seqlens": cu_seqlens}
    y, lse = flash_attention(**held, **options, return_lse=True, out=out)

    def backward(dout: Array) -> Any:
        dout = gradient_of(Result(held["q"].shape, held["q"].dtype), f"{NAME}: dout", dout)
        return op({**held, "y": y, "lse": lse, "dout": dout}, **options, deterministic=deterministic)

    return (y, lse), backward


def _check(y: Array, lse: Array, dout: Array, deterministic: bool, **forward: Any) -> tuple[Result, ...]:
    FLASH.check(**forward, kv_lengths=None, return_lse=True)
    checks.array("dout", dout, y.shape, [y.dtype])
    return tuple(Result(forward[name].shape, y.dtype) for name in "qkv")


def _reference(y: Array, lse: Array, deterministic: bool, **others: Any) -> tuple[Array, ...]:
    return flash_attention_backward(**others)


def _plan(plan: Plan, dq: Tensor, dk: Tensor, dv: Tensor, *, scale: float | None, **others: Any) -> None:
    plan_backward(plan, dq, dk, dv, scale=resolved_scale(scale, dq.shape[3]), **others)


def _check_joined(**arguments: Any) -> Result:
    dq, dk, _ = _check(**arguments)
    batch, tokens, heads, dim = dq.shape
    checks.array("k", arguments["k"], [batch, tokens, "Hkv", dim])
    return Result((batch, tokens, heads + 2 * dk.shape[2], dim), dq.dtype)


def _plan_joined(plan: Plan, joined: Tensor, **arguments: Any) -> None:
    k_start = arguments["q"].shape[2]
    v_start = k_start + arguments["k"].shape[2]
    _plan(plan, joined[:, :, :k_start], joined[:, :, k_start:v_start], joined[:, :, v_start:], **arguments)


BACKWARD = Op(NAME, _check, _reference, _plan, indices=("cu_seqlens",))
JOINED = Op(
    NAME,
    _check_joined,
    lambda **arguments: np.concatenate(_reference(**arguments), axis=2),
    _plan_joined,
    indices=("cu_seqlens",),
)

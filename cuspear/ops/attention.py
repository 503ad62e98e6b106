"""Softmax attention: the flash kernels, and two slower rungs that show how they come about."""

from dataclasses import replace
from typing import Any

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.kernels.attention.flash import plan_flash
from cuspear.kernels.attention.ladder import plan_naive, plan_tiled
from cuspear.ops import checks
from cuspear.ops.checks import Result, flag
from cuspear.ops.dispatch import Op
from cuspear.reference import attention as reference
from cuspear.reference.attention import Window, resolved_scale
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

LAYOUTS = ("bhtd", "bthd")
MAX_HEAD_DIM = 256
MAX_REACH = 2**30  # Of a window. No sequence is longer, so a wider one hides nothing.


def flash_attention(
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
    kv_lengths: Array = None,
    return_lse: bool = False,
    out: Array = None,
) -> Any:
    """softmax(scale * q @ k.T + mask) @ v, in memory that is linear in length.

    q is [B,Hq,Tq,D], and k and v are [B,Hkv,Tk,D], where Hkv divides Hq and D is at most 256. With layout
    "bthd", tokens come before heads. `scale` defaults to D^-0.5.

    Query i sits at key position i + Tk - Tq. `is_causal` hides the keys after it, and `window=(before,
    after)` those further away than that, with None for no limit. `mask` broadcasts to [B,Hq,Tq,Tk], and is of
    bools (True attends) or is added to the scores. A query that sees no key gives 0.

    `cu_seqlens` [N+1] splits a batch of 1 into N independent sequences; tokens after the last give 0.
    `kv_lengths` [N] makes k and v N caches, filled that far, the queries' own tokens included; a length that
    is on the device and exceeds the capacity gives NaN. With both, only q is packed.

    With `return_lse`, the result is (output, log-sum-exp of the scores [B,Hq,Tq] in float32).
    """
    results = FLASH(
        {"q": q, "k": k, "v": v, "mask": mask, "cu_seqlens": cu_seqlens, "kv_lengths": kv_lengths},
        out,
        scale=scale,
        window=normalized_window("flash_attention", window, is_causal),
        layout=layout,
        return_lse=flag("flash_attention", "return_lse", return_lse),
    )
    return results if return_lse else results[0]


def naive_attention(
    q: Array, k: Array, v: Array, *, is_causal: bool = False, scale: float | None = None
) -> Array:
    """`flash_attention` as the formula reads, for teaching: all [B,Hq,Tq,Tk] scores are stored in float32."""
    is_causal = flag("naive_attention", "is_causal", is_causal)
    return NAIVE({"q": q, "k": k, "v": v}, is_causal=is_causal, scale=scale)


def tiled_attention(
    q: Array, k: Array, v: Array, *, is_causal: bool = False, scale: float | None = None
) -> Array:
    """`flash_attention` without tensor cores, for teaching: an online softmax over tiles in shared memory."""
    is_causal = flag("tiled_attention", "is_causal", is_causal)
    return TILED({"q": q, "k": k, "v": v}, is_causal=is_causal, scale=scale)


def normalized_window(caller: str, window: Any, is_causal: Any) -> Window:
    """(before, after) as ints or Nones, with `is_causal` folded in."""
    before = after = None
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise TypeError(f"{caller}: window must be a pair (keys before, keys after), got {window!r}")
        before, after = (_reach(caller, reach) for reach in window)
    return before, 0 if flag(caller, "is_causal", is_causal) else after


def _reach(caller: str, reach: Any) -> int | None:
    if reach is not None and (type(reach) is not int or reach < 0):
        reach = checks.count(f"{caller}: each side of window that is not None", reach, minimum=0)
    return None if reach is None or reach >= MAX_REACH else reach


def check_qkv(q: Array, k: Array, v: Array, layout: str, scale: float | None, kv_batch: int | None) -> None:
    """Check what every attention takes. k and v have `kv_batch` rows, or as many as q."""
    checks.array("q", q, list(layout.upper()))
    size: dict[str, Any] = dict(zip(layout, q.shape, strict=True))
    if not 1 <= size["d"] <= MAX_HEAD_DIM:
        raise ValueError(f"the head dim of q must be from 1 to {MAX_HEAD_DIM}, got {size['d']}")
    kv_size = size | {"b": size["b"] if kv_batch is None else kv_batch, "h": "Hkv", "t": "Tk"}
    checks.array("k", k, [kv_size[axis] for axis in layout], [q.dtype])
    checks.array("v", v, k.shape, [q.dtype])
    kv_heads = k.shape[layout.index("h")]
    if kv_heads == 0 or size["h"] % kv_heads:
        raise ValueError(f"the heads of k and v must divide the {size['h']} heads of q, got {kv_heads}")
    if scale is not None:
        checks.scalar("scale", scale)


def _check_shapes(
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    cu_seqlens: Array,
    kv_lengths: Array,
    scale: float | None,
    window: Window,
    layout: str,
    return_lse: bool,
) -> tuple[Result, Result | None]:
    checks.choice("layout", layout, LAYOUTS)
    checks.array("q", q, list(layout.upper()))
    batch, heads, queries = (q.shape[layout.index(axis)] for axis in "bht")
    sequences = checks.sequence_count(cu_seqlens, batch, queries)
    check_qkv(q, k, v, layout, scale, None if kv_lengths is None else sequences)
    keys = k.shape[layout.index("t")]
    if kv_lengths is not None:
        checks.indices("kv_lengths", kv_lengths, [sequences])
    elif cu_seqlens is not None and keys != queries:
        raise ValueError(f"cu_seqlens without kv_lengths needs the {queries} tokens of q in k, got {keys}")
    if mask is not None:
        checks.array("mask", mask, None, [np.dtype(bool), *checks.beside(q)])
        scores = [batch, heads, queries, keys]
        if not checks.broadcasts(mask, scores):
            raise ValueError(f"mask must broadcast to {scores}, got {list(mask.shape)}")
    lse = Result((batch, heads, queries), compute_type(q.dtype))
    return Result(q.shape, q.dtype), lse if return_lse else None


def _check_flash(*, k: Array, kv_lengths: Array, layout: str, **others: Any) -> tuple[Result, Result | None]:
    results = _check_shapes(k=k, kv_lengths=kv_lengths, layout=layout, **others)
    capacity = k.shape[layout.index("t")]
    if isinstance(kv_lengths, np.ndarray) and ((kv_lengths < 0) | (kv_lengths > capacity)).any():
        got = np.array2string(kv_lengths, threshold=16, separator=", ")
        raise ValueError(f"kv_lengths must be from 0 to the {capacity} tokens of k, got {got}")
    return results


def _plan_flash(plan: Plan, out: Tensor, lse: Tensor | None, *, scale: float | None, **others: Any) -> None:
    if out.size:
        plan_flash(plan, out, lse, scale=resolved_scale(scale, out.shape[3]), **others)


def _rung(name: str, plan_rung: Any) -> Op:
    def check(q: Array, k: Array, v: Array, is_causal: bool, scale: float | None) -> Result:
        check_qkv(q, k, v, "bhtd", scale, None)
        return Result(q.shape, q.dtype)

    def plan(plan: Plan, out: Tensor, *, scale: float | None, **others: Any) -> None:
        plan_rung(plan, out, scale=resolved_scale(scale, out.shape[3]), **others)

    return Op(name, check, reference.plain_attention, plan)


FLASH = Op(
    "flash_attention",
    _check_flash,
    reference.flash_attention,
    _plan_flash,
    indices=("cu_seqlens", "kv_lengths"),
)
# For lengths that an op computed. One past the capacity then gives NaN on the CPU too, not an error.
FLASH_ANY_LENGTHS = replace(FLASH, check=_check_shapes)
NAIVE, TILED = _rung("naive_attention", plan_naive), _rung("tiled_attention", plan_tiled)

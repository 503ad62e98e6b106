"""Attention over a grid of tokens, with SAM's decomposed relative position bias."""

from typing import Any

from cuspear.dtypes import Array
from cuspear.kernels.attention.sam import plan_sam
from cuspear.ops import checks
from cuspear.ops.attention import check_qkv
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.reference import sam as reference
from cuspear.reference.attention import resolved_scale
from cuspear.runtime.plan import Plan
from cuspear.runtime.tensor import Tensor

METHODS = ("flash", "dense")


def sam_attention(
    q: Array,
    k: Array,
    v: Array,
    rel_pos_h: Array,
    rel_pos_w: Array,
    *,
    grid: tuple[int, int],
    scale: float | None = None,
    method: str = "flash",
    out: Array = None,
) -> Array:
    """Attention among the tokens of a `grid` of (gh, gw), listed row by row; q, k and v are [B,H,gh*gw,D].

    The score of a query at (y, x) and a key at (y', x') is

        scale * q . k + q . rel_pos_h[y - y' + gh - 1] + q . rel_pos_w[x - x' + gw - 1]

    The tables are [2gh-1, D] and [2gw-1, D]; one of another length is interpolated linearly. They have the
    type of q, or are float32 and get rounded to it. `scale` defaults to D^-0.5.

    The "flash" method stores no scores. "dense", its baseline, stores all [B,H,n,n] in float32.
    """
    if not isinstance(grid, tuple | list) or len(grid) != 2:
        raise TypeError(f"sam_attention: grid must be a pair (rows, columns), got {grid!r}")
    sides = tuple(n if type(n) is int else checks.count("sam_attention: each side of grid", n) for n in grid)
    arrays = {"q": q, "k": k, "v": v, "rel_pos_h": rel_pos_h, "rel_pos_w": rel_pos_w}
    return SAM(arrays, out, grid=sides, scale=scale, method=method)


def check_tables(rel_pos_h: Array, rel_pos_w: Array, data: Array) -> None:
    for name, table in {"rel_pos_h": rel_pos_h, "rel_pos_w": rel_pos_w}.items():
        checks.array(name, table, ["rows", data.shape[-1]], checks.beside(data))
        checks.count(f"the number of rows of {name}", table.shape[0])


def _check(
    q: Array,
    k: Array,
    v: Array,
    rel_pos_h: Array,
    rel_pos_w: Array,
    grid: tuple[int, int],
    scale: float | None,
    method: str,
) -> Result:
    checks.choice("method", method, METHODS)
    height, width = (checks.count("each side of grid", side) for side in grid)
    check_qkv(q, k, v, "bhtd", scale, None)
    checks.array("k", k, q.shape)
    if q.shape[2] != height * width:
        raise ValueError(f"a grid of {height} x {width} needs {height * width} tokens in q, got {q.shape[2]}")
    check_tables(rel_pos_h, rel_pos_w, q)
    return Result(q.shape, q.dtype)


def _plan(plan: Plan, out: Tensor, *, scale: float | None, **others: Any) -> None:
    if out.size:
        plan_sam(plan, out, scale=resolved_scale(scale, out.shape[3]), **others)


SAM = Op("sam_attention", _check, reference.sam_attention, _plan)

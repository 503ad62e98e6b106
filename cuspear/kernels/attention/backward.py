"""Plans for the gradients of flash attention. Tensors are [batch, head, token, channel]."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuspear.dtypes import F32
from cuspear.kernels.attention import flash_parts
from cuspear.kernels.attention.flash import Attention
from cuspear.kernels.attention.flash_tiling import padded_dim
from cuspear.kernels.copy import staged_input, staged_output
from cuspear.kernels.divisor import divisor
from cuspear.kernels.packing import packing_fields
from cuspear.kernels.tiles import WARPGROUP, panel_map
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.target import HOPPER
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import can_map

STRIP_ROWS = 16
STATISTICS = 4  # Floats for each query.
LARGEST_HOPPER_DIM = 128  # dk and dv of 64 keys must fit a warpgroup's registers beside a step's scores.
LARGEST_JOINT_DIM = 128  # Above it, the portable kernel finds dk and dv in a launch each.
HOPPER_KEYS = 128
HOPPER_STAGES = 3  # The consumers run out of step, so between them they hold two.
HOPPER_STEP = 2 * 64 * 64  # Queries times channels.


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4


# By the largest padded dim that each serves. Two strips for each warp halve the reads of shared memory.
QUERY_TILES = {64: Tile(128, 32), 128: Tile(64, 64), 256: Tile(64, 16)}
KEY_TILES = {64: Tile(128, 32), 128: Tile(64, 32), 256: Tile(64, 16)}
FLOAT_TILES = {64: Tile(64, 32), 128: Tile(64, 16), 256: Tile(32, 8, warps=2)}
PREPARE_TILE = Tile(64, 16)


def plan_backward(
    plan: Plan,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    lse: Tensor,
    dout: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    window: tuple[int | None, int | None],
    layout: str,
    deterministic: bool,
) -> None:
    if layout == "bthd":
        dq, dk, dv, q, k, v, y, dout = (x.swapaxes(1, 2) for x in (dq, dk, dv, q, k, v, y, dout))
    if mask:
        score = flash_parts.masked(mask.broadcast_to((*q.shape[:3], k.shape[2])), scale)
    else:
        score = flash_parts.scaled(scale)
    is_plain = (
        q.dtype != F32 and q.shape[3] <= LARGEST_HOPPER_DIM and score.cuda_type == flash_parts.FOLDED_SCALE
    )
    on_hopper = plan.target.backend == HOPPER and is_plain and q.size > 0 and k.size > 0
    q, k, v, dout = (
        staged_input(plan, x, can_map if on_hopper else Tensor.is_vectorized) for x in (q, k, v, dout)
    )
    call = Attention(q, k, v, flash_parts.window_mask(*window), score, cu_seqlens)
    packing = packing_fields(plan, cu_seqlens, q.shape[0], q.shape[2])
    backward = _Backward(plan, call, dout, plan.empty((*q.shape[:3], STATISTICS), F32), packing, scale)

    sums = backward.query_sums() if on_hopper and not deterministic else None
    backward.prepare(staged_input(plan, y, Tensor.is_vectorized), lse, sums)
    with contextlib.ExitStack() as stack:
        dq, dk, dv = (stack.enter_context(staged_output(plan, x, _takes_strips)) for x in (dq, dk, dv))
        if on_hopper:
            backward.hopper(dk, dv, sums)
        elif backward.dim <= LARGEST_JOINT_DIM:
            backward.portable(dk, dv, is_key_side=True)
        else:
            backward.portable(dk, None, is_key_side=True)
            backward.portable(None, dv, is_key_side=True)
        if sums:
            backward.finish(dq, sums)
        else:
            backward.portable(dq, None, is_key_side=False)


def _takes_strips(out: Tensor) -> bool:
    return out.vector_width() % 4 == out.shape[-1] % 4 == 0


def _sums_fields(sums: Tensor | None) -> dict[str, Any]:
    """The struct QuerySums."""
    sums = sums or Tensor.absent(4, F32)
    return {"strips": sums.reshape(sums.size), "heads": sums.shape[1], "strips_per_head": sums.shape[2]}


class _Side(NamedTuple):
    fields: dict[str, Any]  # The struct Side.
    tiles: int  # Of one head.
    repeats: int  # Of each tile.


@dataclass(frozen=True)
class _Backward:
    """What the launches of one call share."""

    plan: Plan
    call: Attention
    dout: Tensor
    statistics: Tensor
    packing: dict[str, Any]  # Of the queries.
    scale: float

    @property
    def dim(self) -> int:
        return padded_dim(self.dout.shape[3])

    @property
    def row_bytes(self) -> int:
        """In shared memory."""
        return round_up(self.dim * self.dout.dtype.itemsize, 128)

    @property
    def group(self) -> int:
        return self.call.q.shape[1] // self.call.k.shape[1]

    def query_sums(self) -> Tensor:
        strips = self._side(STRIP_ROWS, is_key_side=False).tiles
        return self.plan.empty((*self.dout.shape[:2], strips, STRIP_ROWS * round_up(self.dim, 64)), F32)

    def prepare(self, y: Tensor, lse: Tensor, sums: Tensor | None) -> None:
        members = {"out": y, "lse": lse, "sums": _sums_fields(sums)}
        self._sweep("prepare", PREPARE_TILE, members, operands=1, is_key_side=False)

    def portable(self, d_scored: Tensor | None, d_valued: Tensor | None, *, is_key_side: bool) -> None:
        tiles = FLOAT_TILES if self.dout.dtype == F32 else KEY_TILES if is_key_side else QUERY_TILES
        tile = next(tile for dim, tile in tiles.items() if dim >= self.dim)
        absent = Tensor.absent(4, self.dout.dtype)
        members = {"d_scored": d_scored or absent, "d_valued": d_valued or absent, "scale": self.scale}
        finds = {"kFindsScored": d_scored is not None, "kFindsValued": d_valued is not None}
        self._sweep("portable", tile, members, operands=2, is_key_side=is_key_side, **finds)

    def hopper(self, dk: Tensor, dv: Tensor, sums: Tensor | None) -> None:
        call, target = self.call, self.plan.target
        side = self._side(HOPPER_KEYS, is_key_side=True)
        queries = HOPPER_STEP // round_up(self.dim, 64)
        # Packed sequences make jobs of any length, which the card shares out better than a fixed order does.
        is_persistent = call.cu_seqlens is None
        mirrored = is_persistent and call.mask.is_triangular and side.tiles * side.repeats > target.sm_count
        shares_per_head = ceil_div(side.tiles, 2) if mirrored else side.tiles
        shares = shares_per_head * side.repeats
        self.plan.launch(
            _kernel(
                "hopper",
                T=dk.dtype,
                kDim=self.dim,
                kFindsQueries=sums is not None,
                kStages=HOPPER_STAGES,
                kSharedBytes=target.shared_bytes,
            ),
            grid=min(shares, target.sm_count) if is_persistent else shares,
            block=3 * WARPGROUP,
            shared_bytes=target.shared_bytes,
            q=panel_map(call.q, queries, 64),
            k=panel_map(call.k, HOPPER_KEYS, 64),
            v=panel_map(call.v, HOPPER_KEYS, 64),
            dout=panel_map(self.dout, queries, 64),
            dk=dk,
            dv=dv,
            dq=_sums_fields(sums),
            statistics=self.statistics,
            side=side.fields,
            shares_per_head=divisor(shares_per_head),
            shares=shares,
            tiles=side.tiles,
            mirrored=mirrored,
            group=self.group,
            dim=dk.shape[3],
            rate=call.rate,
            scale=self.scale,
        )

    def finish(self, dq: Tensor, sums: Tensor) -> None:
        rows = PREPARE_TILE.rows
        side = self._side(rows, is_key_side=False)
        self.plan.launch(
            Kernel(
                "attention/backward/query_sums.cuh",
                "attention::backward::finish",
                T=dq.dtype,
                kDim=self.dim,
                kRows=rows,
            ),
            grid=side.tiles * side.repeats,
            block=32 * rows // STRIP_ROWS,
            dq=dq,
            sums=_sums_fields(sums),
            side=side.fields,
            tiles=divisor(side.tiles),
            dim=dq.shape[3],
            scale=self.scale,
        )

    def _side(self, tile_rows: int, *, is_key_side: bool) -> _Side:
        call = self.call
        rows, columns = (call.k, call.q) if is_key_side else (call.q, call.k)
        batch, heads, tokens, _ = rows.shape
        before, after = call.mask.fields["before"], call.mask.fields["after"]
        fields = {
            "packing": self.packing | {"tokens": tokens},
            "window": {"before": after, "after": before} if is_key_side else call.mask.fields,
            "heads": divisor(max(heads, 1)),
            "columns": columns.shape[2] if columns.size else 0,
        }
        packed_tiles = tokens // tile_rows + self.packing["count"] + 1
        return _Side(fields, packed_tiles if call.cu_seqlens else ceil_div(tokens, tile_rows), batch * heads)

    def _sweep(
        self,
        name: str,
        tile: Tile,
        members: dict[str, Any],
        *,
        operands: int,
        is_key_side: bool,
        **options: bool,
    ) -> None:
        call, side = self.call, self._side(tile.rows, is_key_side=is_key_side)
        if side.tiles == 0:
            return
        queries, keys = {"scored": call.q, "valued": self.dout}, {"scored": call.k, "valued": call.v}
        tile_bytes = operands * (tile.rows + 2 * tile.columns) * self.row_bytes
        shared_bytes = round_up(tile_bytes + 2 * tile.columns * STATISTICS * F32.itemsize, 1024)
        self.plan.launch(
            _kernel(
                name,
                T=self.dout.dtype,
                Score=call.score.cuda_type,
                kDim=self.dim,
                kIsKeySide=is_key_side,
                kRows=tile.rows,
                kColumns=tile.columns,
                kWarps=tile.warps,
                kSharedBytes=shared_bytes,
                **options,
            ),
            grid=side.tiles * side.repeats,
            block=32 * tile.warps,
            shared_bytes=shared_bytes,
            sweep={
                "rows": keys if is_key_side else queries,
                "columns": queries if is_key_side else keys,
                "statistics": self.statistics,
                "side": side.fields,
                "score": call.score.fields,
                "tiles": divisor(side.tiles),
                "group": divisor(max(self.group, 1)),
                "dim": self.dout.shape[3],
                "rate": call.rate,
            },
            **members,
        )


def _kernel(name: str, **options: Any) -> Kernel:
    return Kernel(f"attention/backward/{name}.cuh", f"attention::backward::{name}", **options)

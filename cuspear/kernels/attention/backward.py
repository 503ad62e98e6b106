"""Plans for the gradients of flash attention. Tensors are [batch, head, token, channel]."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cuspear.dtypes import F32
from cuspear.kernels.attention import flash_parts
from cuspear.kernels.attention.backward_jobs import Side
from cuspear.kernels.attention.backward_short import count_long_tiles, launch_short, short_sequences_suit
from cuspear.kernels.attention.backward_tiling import (
    LARGEST_JOINT_DIM,
    PREPARE_TILE,
    SHORT_KEYS,
    STRIP_ROWS,
    Tile,
    hopper_tile,
    one_side_tile,
)
from cuspear.kernels.attention.flash import Attention
from cuspear.kernels.attention.flash_tiling import padded_dim
from cuspear.kernels.copy import staged_input, staged_output
from cuspear.kernels.divisor import divisor
from cuspear.kernels.packing import packing_fields
from cuspear.kernels.tiles import panel_map
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, round_up
from cuspear.runtime.target import HOPPER
from cuspear.runtime.tensor import Tensor
from cuspear.runtime.tensor_map import can_map

U32 = np.dtype(np.uint32)
STATISTICS = 4  # Floats for each query.
HOPPER_STAGES = 3  # The consumers run out of step, so between them they hold two.
FEW_KEYS = (
    512  # For queries that meet no more, clearing and rounding the sums of dq costs more than order does.
)
FINISH_BLOCKS = 8  # For each SM, to keep memory busy. With fewer, the strips are cut into slices.
BARRIER_BYTES = 1024  # With the padding up to the next tile.
NO_SUMS = Tensor.absent(5, F32)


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
    fits_one_pass = q.dtype != F32 and q.shape[3] <= LARGEST_JOINT_DIM and q.size > 0 and k.size > 0
    on_hopper = fits_one_pass and plan.target.backend == HOPPER
    q, k, v, dout = (
        staged_input(plan, x, can_map if on_hopper else Tensor.is_vectorized) for x in (q, k, v, dout)
    )
    if mask:
        score = flash_parts.masked(mask.broadcast_to((*q.shape[:3], k.shape[2])), scale)
    else:
        score = flash_parts.scaled(scale)
    with contextlib.ExitStack() as stack:
        dq, dk, dv = (stack.enter_context(staged_output(plan, x, _takes_strips)) for x in (dq, dk, dv))
        backward = _Backward(
            plan,
            Attention(q, k, v, flash_parts.window_mask(*window), score, cu_seqlens),
            {"q": dq, "k": dk, "v": dv},
            staged_input(plan, y, Tensor.is_vectorized),
            lse,
            dout,
            packing_fields(plan, cu_seqlens, q.shape[0], q.shape[2]),
            scale,
        )
        if fits_one_pass and short_sequences_suit(backward.call, plan.target.sm_count):
            backward.short_sequences()
            if not cu_seqlens or q.shape[2] <= SHORT_KEYS:
                return
            backward = replace(backward, first_tiles=count_long_tiles(plan, backward.packing))
        is_ordered = deterministic or backward.keys_met <= FEW_KEYS
        if on_hopper:
            backward.on_hopper(is_ordered)
        elif fits_one_pass and not is_ordered:
            backward.in_one_pass()
        else:
            backward.by_sides()


def _takes_strips(out: Tensor) -> bool:
    return out.vector_width() % 4 == out.shape[-1] % 4 == 0


class _Gradient(NamedTuple):
    """The struct Gradient."""

    result: Tensor
    sums: Tensor = NO_SUMS
    dim: int = 0
    factor: float = 0.0


@dataclass(frozen=True)
class _Backward:
    """The ways to the gradients, and their launches. Gradients go by the names of their inputs."""

    plan: Plan
    call: Attention
    results: dict[str, Tensor]
    y: Tensor
    lse: Tensor
    dout: Tensor
    packing: dict[str, Any]  # Of the queries.
    scale: float
    first_tiles: Tensor | None = None  # If short sequences are left out.

    def short_sequences(self) -> None:
        gradients = {name: self._gradient(name, sums=0)._asdict() for name in "qkv"}
        launch_short(self.plan, self.call, self.dout, gradients, self.packing)

    def on_hopper(self, is_ordered: bool) -> None:
        side = self._side(hopper_tile(self._dim), is_key_side=True)
        side = side.scheduled(self.plan.target.sm_count, is_ordered=is_ordered)
        counters = self.plan.empty((1 + 2 * side.jobs,), U32)
        dq, own = self._gradient("q", sums=side.chains), self._own_gradients("kv", side)
        self._prepare(dq._replace(sums=NO_SUMS) if is_ordered else dq, counters)
        self._hopper(side, {"q": dq} | own, counters, is_ordered)
        is_finished = is_ordered and side.chains == 1
        self._finish(own if is_finished else own | {"q": dq}, side.tile.rows if is_ordered else 0)

    def in_one_pass(self) -> None:
        side = self._side_for("qkv")
        gradients = self._own_gradients("kv", side) | {"q": self._gradient("q", sums=1)}
        self._prepare(gradients["q"])
        self._one_side(side, gradients)
        self._finish(gradients)

    def by_sides(self) -> None:
        self._prepare(self._no_gradient)
        gradients: dict[str, _Gradient] = {}
        for found in ("kv", "q"):
            side = self._side_for(found)
            own = self._own_gradients(found, side)
            self._one_side(side, own)
            gradients |= own
        self._finish(gradients)

    @functools.cached_property
    def statistics(self) -> Tensor:
        return self.plan.empty((*self.dout.shape[:3], STATISTICS), F32)

    @property
    def keys_met(self) -> int:
        return self._side(PREPARE_TILE, is_key_side=False).columns_met

    @property
    def _dim(self) -> int:
        return padded_dim(self.dout.shape[3])

    def _side(self, tile: Tile, *, is_key_side: bool) -> Side:
        return Side(self.call, self.packing, tile, is_key_side, self.first_tiles)

    def _side_for(self, found: str) -> Side:
        tokens = None if self.call.cu_seqlens else max(self.call.q.shape[2], self.call.k.shape[2])
        tile = one_side_tile(found, self.dout.dtype, self._dim, self.plan.target.backend, tokens)
        return self._side(tile, is_key_side=found != "q").scheduled(self.plan.target.sm_count)

    @property
    def _no_gradient(self) -> _Gradient:
        return _Gradient(Tensor.absent(4, self.dout.dtype))

    def _gradient(self, name: str, *, sums: int) -> _Gradient:
        """With this many float copies."""
        result = self.results[name]
        strips = self._side(PREPARE_TILE, is_key_side=name != "q").strips
        shape = *result.shape[:2], sums, strips, STRIP_ROWS * self._dim
        factor = 1.0 if name == "v" else self.scale
        return _Gradient(result, self.plan.empty(shape, F32) if sums else NO_SUMS, result.shape[3], factor)

    def _own_gradients(self, names: str, side: Side) -> dict[str, _Gradient]:
        """Those of the side's rows."""
        return {name: self._gradient(name, sums=side.splits if side.splits > 1 else 0) for name in names}

    def _prepare(self, dq: _Gradient, counters: Tensor | None = None) -> None:
        tile = PREPARE_TILE
        members = {
            "out": self.y,
            "lse": self.lse,
            "dq": dq._asdict(),
            "counters": counters or Tensor.absent(1, U32),
            "counter_count": counters.size if counters else 0,
        }
        self._sweep("prepare", self._side(tile, is_key_side=False), members, tile.rows + 2 * tile.columns)

    def _hopper(
        self, side: Side, gradients: dict[str, _Gradient], counters: Tensor, is_ordered: bool
    ) -> None:
        call, target, tile = self.call, self.plan.target, side.tile
        self.plan.launch(
            self._kernel(
                "hopper", Score=call.score.cuda_type, kStages=HOPPER_STAGES, kSharedBytes=target.shared_bytes
            ),
            grid=min(side.jobs, target.sm_count),
            block=32 * tile.warps,
            shared_bytes=target.shared_bytes,
            q=panel_map(call.q, tile.columns, 64),
            k=panel_map(call.k, tile.rows, 64),
            v=panel_map(call.v, tile.rows, 64),
            dout=panel_map(self.dout, tile.columns, 64),
            dq=gradients["q"]._asdict(),
            dk=gradients["k"]._asdict(),
            dv=gradients["v"]._asdict(),
            statistics=self.statistics,
            counters=counters,
            side=side.fields(),
            score=call.score.fields,
            chains=divisor(side.chains),
            jobs=side.jobs,
            is_ordered=is_ordered,
            reports_every_step=side.has_short_jobs,
            rate=call.rate,
        )

    def _one_side(self, side: Side, gradients: dict[str, _Gradient]) -> None:
        tile = side.tile
        roles = {"d_scored": "k", "d_valued": "v", "dq": "q"} if side.is_key_side else {"d_scored": "q"}
        found = {role: gradients[name] for role, name in roles.items() if name in gradients}
        # A pair hands p over, and ds waits in two stages for dq.
        score_bytes = tile.is_paired * F32.itemsize + ("dq" in found) * 2 * self.dout.dtype.itemsize
        self._sweep(
            "paired" if tile.is_paired else "one_side",
            side,
            {role: found.get(role, self._no_gradient)._asdict() for role in ("d_scored", "d_valued", "dq")},
            shared_rows=(1 if tile.holds_rows else 2) * tile.rows + 4 * tile.columns,
            extra_bytes=tile.rows * tile.columns * score_bytes + tile.is_paired * BARRIER_BYTES,
            kAddsQueries="dq" in found,
            kHoldsRows=tile.holds_rows,
        )

    def _finish(self, gradients: dict[str, _Gradient], keys_per_tile: int = 0) -> None:
        """`keys_per_tile` is given if the copies of dq are those of chains."""
        copies = {name: gradient.sums.shape[2] for name, gradient in gradients.items() if gradient.sums.size}
        if not copies:
            return
        parts: dict[str, Any] = {}
        for name in "qkv":
            side = self._side(PREPARE_TILE, is_key_side=name != "q")
            parts[f"d{name}"] = {
                "gradient": gradients.get(name, self._no_gradient)._asdict(),
                "side": side.fields(),
                "jobs": side.jobs if name in copies else 0,
                "copies": copies.get(name, 0),
                "keys_per_tile": keys_per_tile if name == "q" else 0,
            }
        jobs = sum(part["jobs"] for part in parts.values())
        channels = self._dim if jobs >= FINISH_BLOCKS * self.plan.target.sm_count else 16
        self.plan.launch(
            self._kernel("finish", kRows=PREPARE_TILE.rows, kChannels=channels),
            grid=jobs * (self._dim // channels),
            block=32 * PREPARE_TILE.warps,
            **parts,
        )

    def _sweep(
        self,
        name: str,
        side: Side,
        members: dict[str, Any],
        shared_rows: int,
        extra_bytes: int = 0,
        **options: bool,
    ) -> None:
        """Launches a kernel that is built on sweep.cuh."""
        call, tile = self.call, side.tile
        queries, keys = {"scored": call.q, "valued": self.dout}, {"scored": call.k, "valued": call.v}
        tile_bytes = shared_rows * round_up(self._dim * self.dout.dtype.itemsize, 128)
        shared_bytes = round_up(tile_bytes + 2 * tile.columns * STATISTICS * F32.itemsize, 1024) + extra_bytes
        self.plan.launch(
            self._kernel(
                name,
                Score=call.score.cuda_type,
                kIsKeySide=side.is_key_side,
                kRows=tile.rows,
                kColumns=tile.columns,
                kWarps=tile.warps,
                kUsesWgmma=tile.uses_wgmma,
                kIsPaired=tile.is_paired,
                kSharedBytes=shared_bytes,
                **options,
            ),
            grid=side.jobs,
            block=32 * tile.warps,
            shared_bytes=shared_bytes,
            sweep={
                "rows": keys if side.is_key_side else queries,
                "columns": queries if side.is_key_side else keys,
                "statistics": self.statistics,
                "side": side.fields(),
                "score": call.score.fields,
                "sharing": divisor(max(call.q.shape[1] // call.k.shape[1], 1)),
                "dim": self.dout.shape[3],
                "rate": call.rate,
            },
            **members,
        )

    def _kernel(self, name: str, **options: Any) -> Kernel:
        header, function = f"attention/backward/{name}.cuh", f"attention::backward::{name}"
        return Kernel(header, function, T=self.dout.dtype, kDim=self._dim, **options)

"""Plans for flash attention. Tensors are [batch, head, token, channel], whatever their order in memory."""

import math
from dataclasses import dataclass, replace

from cuspear.dtypes import F32
from cuspear.kernels.attention import decode_tiling, flash_parts, flash_tiling
from cuspear.kernels.attention.flash_launches import Jobs, launch_combine, launch_jobs
from cuspear.kernels.attention.flash_parts import Mask, Score
from cuspear.kernels.attention.flash_tiling import Tile, Workload
from cuspear.kernels.copy import index_argument, staged_input, staged_output
from cuspear.kernels.divisor import divisor
from cuspear.kernels.packing import packing_fields
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.target import Target
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

MAX_TOKENS = 2**29  # A position, plus or minus a window's side, fits an int.
MIN_COPY_BYTES = 4  # Of cp.async.
FEW_QUERIES = 16  # Reading their keys takes far longer than reading their mask.
# Rows of a mask at odd addresses take a quarter longer. On so many scores that is the time of copying an
# entry, and of the copy's launch.
USES_TO_ALIGN, SCORES_PER_LAUNCH = 8, 2**24


@dataclass(frozen=True)
class Attention:
    """One call, with the parts that make it a variant."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask
    score: Score
    cu_seqlens: Tensor | None = None
    kv_lengths: Tensor | None = None
    headers: tuple[str, ...] = ()  # Files outside cuda_src that define the mask or the score.

    def workload(self) -> Workload:
        sequences, heads, queries, dim = self.q.shape
        keys = self.k.shape[2]
        if self.cu_seqlens:
            sequences = max(self.cu_seqlens.size - 1, 1)
            queries = ceil_div(queries, sequences)
            keys = keys if self.kv_lengths else queries
        alignments = (x.vector_width() * x.dtype.itemsize for x in (self.k, self.v) if x.has_runs())
        return Workload(
            self.q.dtype,
            flash_tiling.padded_dim(dim),
            sequences,
            heads,
            group=heads // self.k.shape[1],
            queries=queries,
            keys=min(keys, self.mask.most_keys),
            is_triangular=self.mask.is_triangular and not self.cu_seqlens,
            is_packed=bool(self.cu_seqlens),
            is_windowed=self.mask.most_keys < keys,
            score_registers=self.score.registers,
            alignment=min((n for n in alignments if n >= MIN_COPY_BYTES), default=VECTOR_BYTES),
        )

    @property
    def rate(self) -> float:
        """What turns a difference of scores into a power of 2."""
        return math.log2(math.e) * self.score.folded_scale


def plan_flash(
    plan: Plan,
    out: Tensor,
    lse: Tensor | None,
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    kv_lengths: Tensor | None,
    scale: float,
    window: tuple[int | None, int | None],
    layout: str,
    return_lse: bool,
) -> None:
    if layout == "bthd":
        q, k, v, out = (x.swapaxes(1, 2) for x in (q, k, v, out))
    visible = flash_parts.window_mask(*window)
    call = Attention(q, k, v, visible, flash_parts.scaled(scale), cu_seqlens, kv_lengths)
    if mask:
        call = replace(call, score=_mask_score(plan, call, mask, scale))
    plan_attention(plan, out, lse, call)


def _mask_score(plan: Plan, call: Attention, mask: Tensor, scale: float) -> Score:
    """A copy of the mask makes its rows contiguous and even, where that is repaid."""
    mask = mask.broadcast_to((*call.q.shape[:3], call.k.shape[2]))
    if mask.size == 0 or mask.strides[3] == 0 or (mask.strides[3] != 1 and mask.shape[2] <= FEW_QUERIES):
        return flash_parts.masked(mask, scale)
    distinct = mask[tuple(slice(None if step else 1) for step in mask.strides)]
    scores = math.prod(mask.shape[:3]) * min(mask.shape[3], call.mask.most_keys)
    may_be_odd = bool(call.cu_seqlens) or scores < USES_TO_ALIGN * distinct.size + SCORES_PER_LAUNCH
    paired = staged_input(
        plan, distinct, lambda x: x.strides[3] == 1 and (may_be_odd or x.vector_width() > 1)
    )
    return flash_parts.paired_mask(paired.broadcast_to(mask.shape), scale)


def choose_tile(work: Workload, target: Target) -> Tile:
    return (
        flash_tiling.tiny_tile(work, target)
        or decode_tiling.choose_tile(work, target)
        or flash_tiling.choose_tile(work, target)
    )


def plan_attention(
    plan: Plan, out: Tensor, lse: Tensor | None, call: Attention, tile: Tile | None = None
) -> None:
    """Any variant. `tile` overrides the plan's own choice."""
    if out.size == 0:
        return
    work = call.workload()
    tile = tile or choose_tile(work, plan.target)
    longest = max(call.q.shape[2] * tile.packed_heads, call.k.shape[2])
    if longest > MAX_TOKENS:
        raise ValueError(f"flash attention takes up to {MAX_TOKENS} tokens in a batch row, got {longest}")
    statistics = lse[..., None] if lse else Tensor.absent(4, F32)
    if tile.splits == 1:
        with staged_output(plan, out, lambda x: x.vector_width() % 4 == x.shape[-1] % 4 == 0) as target:
            _attend(plan, target, statistics, call, tile, work)
        return

    parts = plan.empty((*out.shape[:3], tile.splits * work.dim), F32)
    part_statistics = plan.empty((*out.shape[:3], tile.splits * 2), F32)
    _attend(plan, parts, part_statistics, call, tile, work)
    with staged_output(plan, out, Tensor.has_runs) as target:
        launch_combine(plan, target, statistics, parts, part_statistics, call.rate)


def _attend(plan: Plan, out: Tensor, statistics: Tensor, call: Attention, tile: Tile, work: Workload) -> None:
    batch, heads, tokens, dim = call.q.shape
    packing = packing_fields(plan, call.cu_seqlens, batch, tokens)
    rows = tokens * tile.packed_heads
    tiles = rows // tile.rows + packing["count"] + 1 if call.cu_seqlens else ceil_div(rows, tile.rows)
    repeats = batch * heads // tile.packed_heads * tile.splits
    problem = {
        "out": out,
        "statistics": statistics,
        "packing": packing,
        "kv_lengths": index_argument(plan, call.kv_lengths),
        "mask": call.mask.fields,
        "score": call.score.fields,
        "splits": divisor(tile.splits),
        "head_tiles": divisor(heads // tile.packed_heads),
        "packed_heads": divisor(tile.packed_heads),
        "group": divisor(work.group),
        "key_capacity": call.k.shape[2],
        "dim": dim,
        "rate": call.rate,
    }
    options = {
        "T": work.dtype,
        "Mask": call.mask.cuda_type,
        "Score": call.score.cuda_type,
        "kDim": work.dim,
        "kRows": tile.rows,
        "kKeys": tile.keys,
        "kStages": tile.stages,
        "kSplit": tile.splits > 1,
    }
    operands = {"q": call.q, "k": call.k, "v": call.v}
    launch_jobs(plan, Jobs(operands, work, tile, tiles, repeats, problem, options, call.headers))

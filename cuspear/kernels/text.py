"""Plans for a text encoder's packing, embedding, relative attention and pooling."""

import math

from cuspear.dtypes import I32
from cuspear.kernels.attention import flash_parts
from cuspear.kernels.attention.flash import Attention, plan_attention
from cuspear.kernels.copy import index_argument
from cuspear.kernels.divisor import divisor
from cuspear.kernels.embedding import plan_embedding
from cuspear.kernels.norm import prepare_affine
from cuspear.kernels.packing import packing_fields
from cuspear.kernels.rows import RowLayout
from cuspear.runtime.arguments import cuda_type
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

THREADS = 128
MAX_POOLED_WIDTH = 4  # Narrow, so that few sequences still make many threads.
POOLING_TYPES = {
    "mean": "text::Mean",
    "mean_sqrt_len_tokens": "text::MeanBySquareRoot",
    "cls": "text::First",
    "lasttoken": "text::Last",
    "max": "text::Largest",
}


def plan_pack_tokens(plan: Plan, rows: Tensor, sources: Tensor, cu_seqlens: Tensor, *, mask: Tensor) -> None:
    sequences, columns = mask.shape
    counts = plan.empty((sequences,), I32)
    kept = {"mask": mask, "sequences": sequences, "columns": columns}
    placed = {"rows": rows, "sources": sources, "cu_seqlens": cu_seqlens}
    for name, results in [("count_tokens", {}), ("place_tokens", placed)]:
        kernel = Kernel("text/pack.cuh", f"text::{name}", Mask=mask.dtype)
        members = {**results, "counts": counts, "kept": kept}
        plan.launch(kernel, grid=ceil_div(sequences, THREADS // 32), block=THREADS, shared_bytes=0, **members)


def plan_embed_tokens(
    plan: Plan,
    y: Tensor,
    *,
    ids: Tensor,
    sources: Tensor,
    words: Tensor,
    positions: Tensor,
    offset: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    padding_id: int | None,
) -> None:
    """y must be row-major."""
    if y.size == 0:
        return
    layout = RowLayout.of(y.shape[1], y.dtype)
    options, affine = prepare_affine(plan, layout, y.dtype, weight, bias, eps)
    geometry, rows = layout.cover(y[None, None])
    plan.launch(
        Kernel(
            "text/embed.cuh", "text::embed", **options, Id=ids.dtype, kSkipsPadding=padding_id is not None
        ),
        **geometry,
        y=y[None, None],
        ids=ids,
        sources=index_argument(plan, sources),
        words=layout.readable(plan, words),
        positions=layout.readable(plan, positions),
        offset=layout.readable(plan, offset) if offset else Tensor.absent(1, y.dtype),
        affine=affine,
        rows=rows,
        columns=divisor(ids.shape[1]),
        id_count=ids.size,
        vocabulary=words.shape[0],
        padding_id=padding_id or 0,
    )


def plan_take_rows(plan: Plan, y: Tensor, *, x: Tensor, rows: Tensor) -> None:
    """y must be row-major."""
    plan_embedding(plan, y, weight=x, ids=rows, missing=0.0)


def plan_pool(plan: Plan, y: Tensor, *, x: Tensor, cu_seqlens: Tensor, mode: str) -> None:
    width = math.gcd(y.shape[1], x.vector_width(), MAX_POOLED_WIDTH)
    plan.launch(
        Kernel("text/pool.cuh", "text::pool", T=x.dtype, kWidth=width, Mode=POOLING_TYPES[mode]),
        grid=ceil_div(y.size // width, THREADS),
        block=THREADS,
        y=y,
        x=x,
        packing=packing_fields(plan, cu_seqlens, 1, x.shape[0]),
        columns=y.shape[1],
    )


def plan_relative_attention(
    plan: Plan, out: Tensor, *, qkv: Tensor, table: Tensor, places: Tensor, cu_seqlens: Tensor
) -> None:
    q, k, v = (qkv[None, :, part].swapaxes(1, 2) for part in range(3))
    fields = {
        "table": table,
        "places": index_argument(plan, places),
        "reach": table.shape[0] // 2,
        "scale": qkv.shape[3] ** -0.5,
    }
    score = flash_parts.Score(f"attention::RelativelyBiased<{cuda_type(table.dtype)}>", fields)
    call = Attention(q, k, v, flash_parts.window_mask(), score, cu_seqlens)
    plan_attention(plan, out[None].swapaxes(1, 2), None, call)

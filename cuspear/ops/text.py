"""Private ops of the text encoder. Tokens are packed: they are the rows of a matrix, with no padding."""

from typing import NamedTuple

import numpy as np

from cuspear.dtypes import FLOATS, I32, Array, compute_type
from cuspear.kernels import text as kernels
from cuspear.kernels.packing import check_counts
from cuspear.ops import checks
from cuspear.ops.attention import MAX_HEAD_DIM
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.ops.norm import check_eps
from cuspear.reference import text as reference

POOLINGS = tuple(reference.POOLINGS)


class Packing(NamedTuple):
    """Where the tokens of a padded batch [B,T] lie once they are packed."""

    rows: Array  # [B,T]: each token's row, or -1 for padding.
    sources: Array  # [B*T]: each row's b * T + t, or -1 after the last token.
    cu_seqlens: Array


def pack_tokens(mask: Array) -> Packing:
    """Number the tokens where `mask` [B,T] is not 0."""
    return Packing(*PACK_TOKENS({"mask": mask}))


def embed_tokens(
    ids: Array,
    sources: Array,
    words: Array,
    positions: Array,
    offset: Array,
    weight: Array,
    bias: Array,
    *,
    eps: float,
    padding_id: int | None = None,
) -> Array:
    """layer_norm(words[id] + positions[position] + offset) for the tokens of `ids` [B,T] at `sources`.

    The position is t. With `padding_id` it is RoBERTa's: that id stays at `padding_id`, and the others count
    on from there. An id that is on the device and outside `words` gives NaN.
    """
    tables = {"words": words, "positions": positions, "offset": offset, "weight": weight, "bias": bias}
    return EMBED_TOKENS({"ids": ids, "sources": sources, **tables}, eps=eps, padding_id=padding_id)


def take_rows(x: Array, rows: Array) -> Array:
    """x[rows] for a matrix x, with zeros where a row is negative or past the end."""
    return TAKE_ROWS({"x": x, "rows": rows})


def pool(x: Array, cu_seqlens: Array, *, mode: str) -> Array:
    """A float32 row for each sequence of x [N,D]; zeros for an empty one. `mode` is one of POOLINGS."""
    return POOL({"x": x, "cu_seqlens": cu_seqlens}, mode=mode)


def relative_attention(qkv: Array, table: Array, places: Array, cu_seqlens: Array) -> Array:
    """Attention within each sequence of qkv [N,3,H,D], with a bias from `table` [2R+1,H].

    Query i and key j take its row R + places[j] - places[i], or the nearest that there is.
    """
    return RELATIVE_ATTENTION({"qkv": qkv, "table": table, "places": places, "cu_seqlens": cu_seqlens})


def _check_pack_tokens(mask: Array) -> tuple[Result, ...]:
    if mask.dtype.kind not in "biu" and mask.dtype not in FLOATS:
        raise TypeError(f"mask must hold bools or real numbers, got {mask.dtype}")
    checks.array("mask", mask, ["B", "T"], [mask.dtype])
    checks.count("the batch of mask", len(mask))
    check_counts("a text encoder", mask.size, len(mask))
    return Result(mask.shape, I32), Result((mask.size,), I32), Result((len(mask) + 1,), I32)


def _check_embed_tokens(
    ids: Array,
    sources: Array,
    words: Array,
    positions: Array,
    offset: Array,
    weight: Array,
    bias: Array,
    eps: float,
    padding_id: int | None,
) -> Result:
    checks.indices("input_ids", ids, ["B", "T"])
    checks.indices("sources", sources, ["N" if ids.size else 0])
    checks.array("words", words, ["vocabulary", "D"])
    vocabulary, dim = words.shape
    checks.array("positions", positions, ["positions", dim], [words.dtype])
    for name, vector in {"offset": offset, "weight": weight, "bias": bias}.items():
        if vector is not None:
            checks.array(name, vector, [dim], [words.dtype])
    check_eps(eps)
    most = len(positions) - (0 if padding_id is None else checks.count("padding_id", padding_id, 0) + 1)
    if ids.shape[1] > most:
        raise ValueError(f"input_ids must have at most {most} columns, got {ids.shape[1]}")
    if isinstance(ids, np.ndarray):
        checks.below("input_ids", ids, vocabulary)
    return Result((sources.size, dim), words.dtype)


def _check_take_rows(x: Array, rows: Array) -> Result:
    checks.array("x", x, ["N", "D"])
    checks.indices("rows", rows, ["M"])
    return Result((rows.size, x.shape[1]), x.dtype)


def _check_pool(x: Array, cu_seqlens: Array, mode: str) -> Result:
    checks.array("x", x, ["N", "D"])
    checks.choice("mode", mode, POOLINGS)
    return Result((checks.sequence_count(cu_seqlens, 1, len(x)), x.shape[1]), compute_type(x.dtype))


def _check_relative_attention(qkv: Array, table: Array, places: Array, cu_seqlens: Array) -> Result:
    checks.array("qkv", qkv, ["N", 3, "H", "D"])
    tokens, _, heads, dim = qkv.shape
    checks.array("table", table, ["2R+1", heads], checks.beside(qkv))
    checks.indices("places", places, [tokens])
    checks.sequence_count(cu_seqlens, 1, tokens)
    if len(table) % 2 == 0:
        raise ValueError(f"table must have an odd number of rows, got {len(table)}")
    if not 1 <= dim <= MAX_HEAD_DIM:
        raise ValueError(f"the head dim must be from 1 to {MAX_HEAD_DIM}, got {dim}")
    return Result((tokens, heads, dim), qkv.dtype)


PACK_TOKENS = Op(
    "pack_tokens", _check_pack_tokens, reference.pack_tokens, kernels.plan_pack_tokens, takes_float64=True
)
EMBED_TOKENS = Op(
    "TextEncoder",
    _check_embed_tokens,
    reference.embed_tokens,
    kernels.plan_embed_tokens,
    indices=("ids", "sources"),
)
TAKE_ROWS = Op("take_rows", _check_take_rows, reference.take_rows, kernels.plan_take_rows, indices=("rows",))
POOL = Op("pool", _check_pool, reference.pool, kernels.plan_pool, indices=("cu_seqlens",))
RELATIVE_ATTENTION = Op(
    "relative_attention",
    _check_relative_attention,
    reference.relative_attention,
    kernels.plan_relative_attention,
    indices=("places", "cu_seqlens"),
)

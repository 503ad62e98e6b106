"""Cases for the ops of the text encoder."""

import itertools
from collections.abc import Sequence

import numpy as np

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType
from cuspear.ops.attention import flash_attention
from cuspear.ops.text import POOLINGS, embed_tokens, pack_tokens, pool, relative_attention, take_rows
from cuspear.testing.case import ROUNDED_ONCE, Case, Draw, Family, Inputs, Outputs

I64 = np.dtype(np.int64)
LENGTHS = (1, 0, 70, 17, 131, 0, 8)
TOKENS = sum(LENGTHS) + 3  # The last are in no sequence.


def _cu_seqlens(draw: Draw, lengths: Sequence[int] = LENGTHS) -> Array:
    return draw.exactly([0, *itertools.accumulate(lengths)], I32)


def _pack(dtype: DType, sequences: int, columns: int) -> Case:
    kept = np.random.default_rng(0).random((sequences, columns)) < np.linspace(0, 1, sequences)[:, None]
    return Case(
        f"pack_tokens {dtype} {sequences}x{columns}",
        lambda draw: {"mask": draw.exactly(kept, dtype)},
        lambda mask: pack_tokens(mask)._asdict(),
        launches=2,
    )


def _embed(dtype: DType, dim: int, id_type: DType, padding_id: int | None) -> Case:
    def inputs(draw: Draw) -> Inputs:
        return {
            "ids": draw.uniform((3, 45), id_type, 0, 7),
            "sources": draw.uniform((75,), I32, -1, 3 * 45),
            "words": draw.normal((7, dim), dtype),
            "positions": draw.normal((47, dim), dtype),
            "weight": draw.uniform((dim,), dtype, 0.5, 1.5),
            "bias": draw.normal((dim,), dtype),
            **({"offset": draw.normal((dim,), dtype)} if padding_id is None else {}),
        }

    def run(offset: Array = None, **arrays: Array) -> Outputs:
        return {"y": embed_tokens(**arrays, offset=offset, eps=1e-12, padding_id=padding_id)}

    return Case(
        f"embed_tokens {dtype} {dim}, {id_type} ids, padding id {padding_id}", inputs, run, launches=1
    )


def _take_rows(dtype: DType, dim: int) -> Case:
    return Case(
        f"take_rows {dtype} {dim}",
        lambda draw: {"x": draw.normal((9, dim), dtype), "rows": draw.uniform((77,), I32, -2, 11)},
        lambda x, rows: {"y": take_rows(x, rows)},
        tolerance=0.0,
        launches=1,
    )


def _pool(dtype: DType, dim: int, mode: str) -> Case:
    return Case(
        f"pool {dtype} {dim}, {mode}",
        lambda draw: {"x": draw.uniform((TOKENS, dim), dtype, -3, 1), "cu_seqlens": _cu_seqlens(draw)},
        lambda x, cu_seqlens: {"y": pool(x, cu_seqlens, mode=mode)},
        launches=1,
    )


def _relative_attention(dtype: DType, dim: int) -> Case:
    def inputs(draw: Draw) -> Inputs:
        return {
            "qkv": draw.normal((TOKENS, 3, 2, dim), dtype),
            "table": draw.normal((41, 2), dtype, 2.0),
            "places": draw.exactly(np.arange(TOKENS) * 4 // 3, I32),
            "cu_seqlens": _cu_seqlens(draw),
        }

    return Case(
        f"relative_attention {dtype} {dim}",
        inputs,
        lambda **arrays: {"out": relative_attention(**arrays)},
        tolerance=2 * ROUNDED_ONCE[dtype],  # The softmax weights are rounded too.
        launches=1,
    )


def _short_attention(dtype: DType, dim: int, lengths: Sequence[int]) -> Case:
    def inputs(draw: Draw) -> Inputs:
        qkv = draw.normal((sum(lengths) + 3, 3, 2, dim), dtype)
        return {"qkv": qkv, "cu_seqlens": _cu_seqlens(draw, lengths)}

    def run(qkv: Array, cu_seqlens: Array) -> Outputs:
        q, k, v = (qkv[None, :, part] for part in range(3))
        return {"out": flash_attention(q, k, v, layout="bthd", cu_seqlens=cu_seqlens)}

    name = f"flash_attention {dtype} {dim}, {len(lengths)} packed sentences"
    return Case(name, inputs, run, tolerance=2 * ROUNDED_ONCE[dtype], launches=1)


FAMILY = Family(
    "text",
    [
        _pack(I64, 70, 45),
        _pack(np.dtype(bool), 5, 64),
        _pack(BF16, 2, 1),
        _embed(F16, 384, I32, None),
        _embed(BF16, 2048, I64, 1),
        _embed(F32, 37, I32, 1),
        _take_rows(BF16, 384),
        _take_rows(F32, 3),
        *(_pool(F16, 384, mode) for mode in POOLINGS),
        _pool(F32, 37, "mean"),
        _relative_attention(BF16, 64),
        _relative_attention(F32, 16),
        _short_attention(F16, 32, LENGTHS * 11),
        _short_attention(BF16, 32, (0, 3, 1) * 370),
        _short_attention(BF16, 64, LENGTHS),
    ],
)

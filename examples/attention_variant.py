"""A new flash attention from the two small structs in attention_variant.cuh, checked against NumPy."""

from pathlib import Path

import numpy as np

import cuspear as cs
from cuspear.kernels.attention.flash import Attention, plan_attention
from cuspear.kernels.attention.flash_parts import Mask, Score
from cuspear.ops.attention import check_qkv
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op

HEADER = Path(__file__).resolve().with_suffix(".cuh").as_posix()


def check(q, k, v, chunk, cap):
    check_qkv(q, k, v, "bhtd", None, None)
    if k.shape != q.shape:
        raise ValueError(f"k must have the shape of q, {q.shape}, got {k.shape}")
    return Result(q.shape, q.dtype)


def reference(q, k, v, chunk, cap):
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    chunks = np.arange(q.shape[2]) // chunk
    scores = cap * np.tanh(q @ k.mT * q.shape[3] ** -0.5 / cap)
    weights = np.where(chunks <= chunks[:, None], np.exp(scores - cap), 0)
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def plan(plan, out, q, k, v, chunk, cap):
    mask = Mask("ChunkCausal", {"chunk": chunk}, is_triangular=True)
    score = Score("SoftCapped", {"scale": q.shape[3] ** -0.5, "cap": float(cap)})
    plan_attention(plan, out, None, Attention(q, k, v, mask, score, headers=(HEADER,)))


OP = Op("chunked_attention", check, reference, plan)


def chunked_attention(q, k, v, *, chunk=48, cap=3.0):
    return OP({"q": q, "k": k, "v": v}, chunk=chunk, cap=cap)


def main() -> None:
    q, k, v = (cs.randn((2, 4, 500, 64), rng=seed) for seed in range(3))
    out = cs.asnumpy(chunked_attention(q, k, v))
    error = np.abs(out - chunked_attention(*map(cs.asnumpy, (q, k, v)))).max() / np.abs(out).max()
    assert error < 2**-7, error
    print(f"Error {error:.1e} against float32;", cs.profiler.measure(chunked_attention, q, k, v))


if __name__ == "__main__":
    main()

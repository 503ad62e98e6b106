"""Cases for rotary embedding, and for appending to a KV cache."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType, Shape
from cuspear.ops.kv_cache import Heads, append
from cuspear.ops.rope import rope, rope_from_start, rope_in_place, rope_vjp
from cuspear.state import State
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs

PACKING = (0, 0, 5, 45, 45, 61, 70)  # Of 75 tokens, so some are left over.
THETA = 10000.0


def _rope_case(shape: Shape, dtype: DType, reach: int, index_type: DType = I32, theta: float = THETA) -> Case:
    def inputs(draw: Draw) -> Inputs:
        return {"x": draw.normal(shape, dtype), "positions": draw.uniform(shape[:2], index_type, -9, reach)}

    name = f"rope {dtype} {'x'.join(map(str, shape))}, {index_type} positions to {reach}"
    return Case(name, inputs, lambda x, positions: {"y": rope(x, positions, theta=theta)})


def _backward_case(shape: Shape) -> Case:
    """The gradient, and the same turn made in place on all heads but the last."""

    def inputs(draw: Draw) -> Inputs:
        return {"dy": draw.normal(shape, BF16), "positions": draw.uniform(shape[:2], I32, -9, 131072)}

    def run(dy: Array, positions: Array) -> Outputs:
        dx = rope_vjp(dy, positions)[1](dy).x
        rope_in_place(dy[:, :, :-1], theta=THETA, direction=-1)
        return {"dx": dx, "in place": dy}

    return Case(f"rope backward {'x'.join(map(str, shape))}", inputs, run)


def _from_start_case(shape: Shape, packing: Sequence[int] = ()) -> Case:
    def inputs(draw: Draw) -> Inputs:
        return {"x": draw.normal(shape, BF16)} | (
            {"cu_seqlens": draw.exactly(packing, I32)} if packing else {}
        )

    name = f"rope from the start {'x'.join(map(str, shape))}{', packed' if packing else ''}"
    return Case(name, inputs, lambda **arrays: {"y": rope_from_start(**arrays, theta=THETA)})


def _append_case(
    heads: Heads,
    tokens: int,
    lengths: Sequence[int],
    capacity: int | None,
    dtype: DType = BF16,
    packing: Sequence[int] = (),
) -> Case:
    """Without a capacity, the cache is a ring."""

    def inputs(draw: Draw) -> Inputs:
        qkv_shape = 1 if packing else len(lengths), tokens, heads.q_count + 2 * heads.kv_count, heads.dim
        cache_shape = len(lengths), heads.kv_count, capacity or heads.window or 0, heads.dim
        drawn = {name: draw.normal(cache_shape, dtype) for name in ("keys", "values")}
        drawn |= {"qkv": draw.normal(qkv_shape, dtype)}
        drawn |= {"length" if capacity else "position": draw.exactly(lengths, I32)}
        return drawn | ({"cu_seqlens": draw.exactly(packing, I32)} if packing else {})

    def run(qkv: Array, cu_seqlens: Array = None, **cache: Array) -> Outputs:
        q, kv_lengths, recent = append(qkv, heads, State(**cache), cu_seqlens)
        outputs = {"q": q, "kv_lengths": kv_lengths, **cache}
        if recent is not None:  # Only what lies within a sequence's length is written.
            counts = np.diff(packing).tolist() if packing else [tokens] * len(lengths)
            for n, (earlier, count) in enumerate(zip(lengths, counts, strict=True)):
                outputs[f"recent {n}"] = recent[:, n, :, : min(earlier, cache["keys"].shape[2] - 1) + count]
        return outputs

    traits = {"packed": packing, "no rotary": heads.theta is None}
    room = f"a cache of {capacity}" if capacity else f"a ring of {heads.window}"
    title = f"append {dtype} {tokens}x{heads.q_count}/{heads.kv_count}x{heads.dim} to {room}"
    return Case(", ".join([title, *itertools.compress(traits, traits.values())]), inputs, run)


def _append_cases() -> Iterator[Case]:
    full, windowed = Heads(4, 2, 64, None, THETA), Heads(4, 2, 64, 16, THETA)
    yield _append_case(full, 1, (0, 7, 49, 50, -1), 50)
    yield _append_case(Heads(64, 8, 128, None, THETA), 1, (3, 0), 4)
    yield _append_case(full, 20, (0, 7, 30, 31), 50)
    yield _append_case(full, 75, (3, 0, 10, 50, 35, 41), 50, packing=PACKING)
    yield _append_case(Heads(3, 1, 6, None, THETA), 1, range(70), 60, F32)
    yield _append_case(Heads(3, 3, 37, None, None), 9, (0, 5), 20, F16)
    yield _append_case(windowed, 1, (0, 15, 16, 131077, 2**31 - 1), None)
    for tokens in (5, 40):
        yield _append_case(windowed, tokens, (0, 7, 15, 16, 131077), None)
    yield _append_case(windowed, 75, (3, 0, 10, 50, 35, 14), None, packing=PACKING)
    yield _append_case(windowed._replace(window=1), 3, (0, 5), None)


def _benchmark(shape: Shape) -> Benchmark:
    def last_tokens(arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: x[-1:, -64:] for name, x in arrays.items()}

    return Benchmark(
        _rope_case(shape, BF16, 131072),
        lambda inputs, outputs: (last_tokens(inputs), last_tokens(outputs)),
        nbytes=2 * math.prod(shape) * BF16.itemsize,
    )


FAMILY = Family(
    "rope",
    [
        _rope_case((2, 33, 40, 128), BF16, 131072),
        _rope_case((3, 50, 1, 80), BF16, 100),
        _rope_case((2, 7, 3, 2), F16, 100, np.dtype(np.int64)),
        _rope_case((2, 40, 2, 128), F32, 2**24, theta=500000.0),
        _rope_case((1, 9, 3, 74), F32, 131072),
        _from_start_case((3, 20, 6, 64)),
        _from_start_case((1, 75, 6, 64), PACKING),
        _backward_case((2, 33, 6, 64)),
        *_append_cases(),
    ],
    [_benchmark((4, 4096, 32, 128))],
)

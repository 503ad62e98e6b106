"""Cases for the gradients of attention."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuspear.dtypes import BF16, F16, F32, Array, DType
from cuspear.ops.attention_vjp import flash_attention_vjp, joined_attention_vjp
from cuspear.testing.case import ROUNDED_ONCE, Benchmark, Case, Draw, Family, Inputs, Outputs
from cuspear.testing.families import attention
from cuspear.testing.families.attention import BOOL, PACKING, Size

NAMES = ("dq", "dk", "dv")


def backward_tolerance(dtype: DType) -> float:
    """Two roundings come with the output; the scores' gradients and the result have one each."""
    return ROUNDED_ONCE[dtype] * (1 if dtype == F32 else 4)


def _pulling(**options: Any) -> Callable[..., Callable[[], Outputs]]:
    passed = {name: value for name, value in options.items() if name not in ("mask", "packing", "spread")}

    def forward(dout: Array, **arrays: Array) -> Callable[[], Outputs]:
        _, pullback = flash_attention_vjp(**arrays, **passed)
        return lambda: dict(zip(NAMES, pullback(dout), strict=True))

    return forward


def _case(size: Sequence[int], dtype: DType = BF16, *, deterministic: bool = False, **options: Any) -> Case:
    """The inputs and options are those of the forward case."""
    forward = attention._case(size, dtype, **options)

    def inputs(draw: Draw) -> Inputs:
        drawn = forward.inputs(draw)
        return drawn | {"dout": draw.normal(drawn["q"].shape, dtype)}

    return Case(
        forward.name.replace("flash", "flash backward") + (", deterministic" if deterministic else ""),
        inputs,
        lambda **arrays: _pulling(deterministic=deterministic, **options)(**arrays)(),
        backward_tolerance(dtype),
        rms_tolerance=attention.flash_tolerance(dtype),
        unrepeatable=() if deterministic else ("dq",),
    )


def _joined_case() -> Case:
    def run(qkv: Array, dout: Array) -> Outputs:
        _, pullback = joined_attention_vjp(qkv[:, :, :4], qkv[:, :, 4:6], qkv[:, :, 6:], window=(90, 0))
        joined = pullback(dout)
        return {"dq": joined[:, :, :4], "dk": joined[:, :, 4:6], "dv": joined[:, :, 6:]}

    return Case(
        "flash backward into one array",
        lambda draw: {"qkv": draw.normal((2, 150, 8, 64), BF16), "dout": draw.normal((2, 150, 4, 64), BF16)},
        run,
        backward_tolerance(BF16),
        unrepeatable=("dq",),
    )


def _tile_edges() -> Iterator[Case]:
    for dim, length in itertools.product((64, 128), (17, 63, 65, 128, 129, 530)):
        yield _case((1, 2, 2, length, length, dim), is_causal=True)
        yield _case((2, 1, 1, length, length, dim))
    for dim in (1, 37, 80, 96, 160, 200):
        yield _case((2, 2, 1, 150, 150, dim), is_causal=True)
    for dim in (24, 37, 80, 96):
        yield _case((1, 2, 1, 150, 600, dim), is_causal=True)
    yield _case((1, 4, 2, 260, 260, 128), F16, is_causal=True)
    for dim in (37, 128, 256):
        yield _case((1, 2, 2, 130, 130, dim), F32, is_causal=True)


def _options(dtype: DType, dim: int) -> Iterator[Case]:
    def case(*size: int, **options: Any) -> Case:
        return _case((*size, dim), dtype, deterministic=True, **options)

    yield case(2, 6, 2, 130, 333, is_causal=True)
    yield case(2, 2, 1, 333, 130, is_causal=True)
    yield case(2, 4, 2, 200, 270, layout="bthd", scale=0.05)
    yield case(1, 4, 2, 530, 530, is_causal=True)
    yield case(1, 2, 2, 3, 0)
    yield case(1, 2, 2, 0, 3)
    yield case(1, 2, 2, 700, 700, is_causal=True, window=(127, None))
    for window in ((1, 0), (200, 70), (None, 5), (30, None)):
        yield case(1, 2, 1, 250, 450, window=window)
    yield case(5, 1, 1, 140, 260)  # With few SMs, the last band is not full.

    # So few jobs that they are split: among heads, among queries, and among keys.
    yield case(1, 10, 1, 300, 300, is_causal=True)
    yield case(1, 1, 1, 1500, 77)
    yield case(1, 1, 1, 20, 1500)

    # So many tiles of keys at once that they add to dq in several chains.
    yield case(1, 1, 1, 150, 2900, is_causal=True)
    yield case(1, 1, 1, 1500, 1400, is_causal=True)

    packed = (1, 4, 2, 410, 410)
    yield case(*packed, packing=PACKING)
    yield case(*packed, packing=PACKING, is_causal=True, layout="bthd")
    yield case(*packed, packing=(0, 133, 133, 138, 401), window=(40, 3))
    yield case(1, 1, 1, 2300, 2300, packing=(0, 2100, 2290))
    yield case(1, 8, 1, 900, 900, packing=(0, 600, 890), is_causal=True)


def _unordered(dim: int) -> Iterator[Case]:
    """Queries that meet so many keys that dq is summed in any order."""
    yield _case((2, 6, 2, 130, 600, dim), is_causal=True, layout="bthd")
    yield _case((1, 2, 1, 700, 530, dim), is_causal=True)
    yield _case((1, 2, 1, 250, 900, dim), F16, window=(500, 70))
    yield _case((1, 2, 1, 1100, 1100, dim), packing=(0, 1000, 1090))
    yield _case((1, 2, 2, 70, 530, dim), mask=(BOOL, (70, 530)))


def _short(dim: int) -> Iterator[Case]:
    """With few SMs a block has teams of 1, 2 or 4 warps."""
    for length in (2, 16, 17, 32, 33, 64):
        yield _case((7, 5, 5, length, length, dim), is_causal=length % 2 == 0, deterministic=True)
    yield _case((11, 9, 3, 50, 13, dim), F16, window=(5, 2), layout="bthd")
    yield _case((9, 4, 2, 7, 30, dim), mask=(BF16, (9, 1, 7, 30)), is_causal=True)
    bounds = tuple(itertools.accumulate((0, 1, 0, 16, 17, 65, 2, 32, 33, 300, 64, 3, 129, *[5] * 8)))
    for unused in (0, 20, 100):
        size = (1, 10, 5, bounds[-1] + unused, bounds[-1] + unused, dim)
        yield _case(size, packing=bounds, is_causal=unused > 0, deterministic=True)


def _short_by_sides() -> Iterator[Case]:
    for dtype, dim in ((F32, 64), (F32, 256), (BF16, 256)):
        yield _case((3, 4, 2, 19, 32, dim), dtype, is_causal=True)


def _scores() -> Iterator[Case]:
    size = (2, 4, 2, 150, 210, 64)
    for scale in (0.0, -0.1):
        yield _case(size, is_causal=True, scale=scale)
    for shape in ((2, 4, 150, 210), (2, 1, 1, 210)):
        yield _case(size, mask=(BOOL, shape))
    yield _case(size, mask=(BF16, (4, 150, 210)), is_causal=True, layout="bthd")
    for dim in (128, 256):
        yield _case((*size[:5], dim), mask=(BF16, (150, 210)), deterministic=True)
    for spread in (3.0, 5.0):  # The largest lse is just small enough to give the weights, and then is not.
        yield _case((1, 2, 2, 150, int(40 * spread), 64), F32, spread=spread)
    yield _case(size, F32, mask=(F32, (150, 210)), scale=-0.1)
    yield _case((1, 2, 2, 410, 410, 64), mask=(BOOL, (410, 410)), packing=PACKING)


def benchmark(size: Size, **options: Any) -> Benchmark:
    """The pullback alone, on standard normal bfloat16 inputs. It needs five products to the forward's two."""
    group = size.heads // size.kv_heads

    def sample(inputs: Inputs, outputs: Outputs) -> tuple[Inputs, Outputs]:
        def last_group(arrays: dict[str, Array]) -> dict[str, Array]:
            return {name: x[-1:, -1 if name[-1] in "kv" else -group :] for name, x in arrays.items()}

        return last_group(inputs), last_group(outputs)

    flops = size.flops(options.get("is_causal", False)) * 5 // 2
    case = _case(size, spread=1.0, **options)
    return Benchmark(case, sample, nbytes=2 * size.nbytes(), flops=flops, timed=_pulling(**options))


# Each is a size and whether it is causal.
BACKWARD = list(
    itertools.product([Size(4, 32, 32, 4096, 4096, 64), Size(4, 16, 16, 4096, 4096, 128)], [False, True])
)

FAMILY = Family(
    "attention_backward",
    [
        *_tile_edges(),
        *(case for dim in (64, 128, 256) for case in _options(BF16, dim)),
        *_options(F32, 64),
        *_unordered(64),
        *_unordered(128),
        *_short(64),
        *_short(128),
        *_short_by_sides(),
        *_scores(),
        _joined_case(),
    ],
    [benchmark(size, is_causal=is_causal) for size, is_causal in BACKWARD],
)

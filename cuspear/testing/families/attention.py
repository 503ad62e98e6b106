"""Cases for attention. Queries are large enough that a few keys carry most of a row, so a wrong one shows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType
from cuspear.ops.attention import FLASH_ANY_LENGTHS, flash_attention, naive_attention, tiled_attention
from cuspear.reference.attention import Window
from cuspear.testing.case import ROUNDED_ONCE, Benchmark, Case, Draw, Family, Inputs, Outputs

BOOL = np.dtype(bool)
PACKING = (0, 0, 5, 133, 133, 197, 400, 401)  # Of 410 tokens, so some are left over.
SAMPLED_QUERIES = 192


def flash_tolerance(dtype: DType) -> float:
    """Tensor cores take the softmax weights in 16 bits: a second rounding, as large as the result's own."""
    return ROUNDED_ONCE[dtype] * (1 if dtype == F32 else 2)


class Size(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int

    def __str__(self) -> str:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        tokens = self.queries if self.queries == self.keys else f"{self.queries}/{self.keys}"
        return f"{self.batch}x{heads}x{tokens}x{self.dim}"

    def flops(self, is_causal: bool = False, window: Window | None = None) -> int:
        """Those of both products, for the pairs of a query and a key that are not hidden."""
        before, after = (self.keys + self.queries if n is None else n for n in window or (None, None))
        own = np.arange(self.keys - self.queries, self.keys)
        seen = np.minimum(own + (0 if is_causal else after) + 1, self.keys) - np.maximum(own - before, 0)
        return 4 * self.batch * self.heads * self.dim * int(np.maximum(seen, 0).sum())

    def nbytes(self, dtype: DType = BF16) -> int:
        rows = self.heads * self.queries + self.kv_heads * self.keys
        return 2 * self.batch * rows * self.dim * dtype.itemsize


def _case(
    size: Sequence[int],
    dtype: DType = BF16,
    *,
    attention: Callable[..., Any] = flash_attention,
    mask: tuple[DType, Sequence[int]] | None = None,
    packing: Sequence[int] = (),
    kv_lengths: Sequence[int] = (),
    spread: float = 2.0,
    **options: Any,
) -> Case:
    """With `return_lse`, only that is checked: it has no 16-bit rounding, and so a tolerance of its own."""
    batch, heads, kv_heads, queries, keys, dim = size
    order = (0, 2, 1, 3) if options.get("layout") == "bthd" else (0, 1, 2, 3)

    def inputs(draw: Draw) -> Inputs:
        q_shape, kv_shape = (batch, heads, queries, dim), (len(kv_lengths) or batch, kv_heads, keys, dim)
        drawn = {"q": draw.normal(tuple(q_shape[axis] for axis in order), dtype, spread)}
        drawn |= {name: draw.normal(tuple(kv_shape[axis] for axis in order), dtype) for name in "kv"}
        if mask:
            drawn["mask"] = draw.exactly(_mask(*mask), mask[0])
        if packing:
            drawn["cu_seqlens"] = draw.exactly(packing, I32)
        if kv_lengths:
            drawn["kv_lengths"] = draw.exactly(kv_lengths, I32)
        return drawn

    def run(**arrays: Array) -> Outputs:
        result = attention(**arrays, **options)
        return {"lse": result[1]} if options.get("return_lse") else {"out": result}

    traits = {
        "causal": options.get("is_causal"),
        f"window {options.get('window')}": "window" in options,
        f"scale {options.get('scale')}": "scale" in options,
        "bthd": options.get("layout") == "bthd",
        f"{mask and mask[0]} mask {mask and list(mask[1])}": mask,
        "packed": packing,
        "cached": kv_lengths,
        "lse": options.get("return_lse"),
    }
    title = f"{attention.__name__.strip('_').removesuffix('_attention')} {dtype} {Size(*size)}"
    is_rounded_once = attention in (naive_attention, tiled_attention) or options.get("return_lse")
    name = ", ".join([title, *itertools.compress(traits, traits.values())])
    return Case(name, inputs, run, None if is_rounded_once else flash_tolerance(dtype))


def _mask(dtype: DType, shape: Sequence[int]) -> Array:
    """It hides a third of the keys. If it has rows, one sees nothing and one only its last key."""
    rng = np.random.default_rng(list(shape))
    visible = rng.random(shape) > 1 / 3
    if len(shape) > 1 and shape[-2] > 2:
        visible[..., 1:3, :] = False
        visible[..., 2, -1] = True
    return visible if dtype == BOOL else np.where(visible, 2 * rng.standard_normal(shape), -np.inf)


def _flash_with_bad_lengths(*, mask: Array = None, cu_seqlens: Array = None, **arrays: Array) -> Array:
    """What `flash_attention` does with lengths that are on the device, where it cannot refuse them."""
    arrays |= {"mask": mask, "cu_seqlens": cu_seqlens}
    return FLASH_ANY_LENGTHS(arrays, scale=None, window=(None, 0), layout="bhtd", return_lse=False)[0]


def _tile_edges() -> Iterator[Case]:
    for dim, lengths in {
        64: (1, 63, 64, 65, 191, 192, 193, 577),
        80: (127, 177, 385),
        128: (17, 127, 128, 129, 175, 176, 177, 530),
        256: (65, 81, 128, 321),
    }.items():
        for length in lengths:
            yield _case((1, 2, 2, length, length, dim), is_causal=True)
            yield _case((2, 1, 1, length, length, dim))
    for dim in (1, 8, 37, 50, 96, 100, 160, 200):
        yield _case((2, 2, 1, 150, 150, dim), is_causal=True)
    yield _case((1, 2, 1, 300, 300, 100), is_causal=True)  # Too many rows for narrow copies.
    yield _case((2, 3, 3, 570, 570, 72))
    yield _case((1, 3, 3, 700, 77, 64))
    yield _case((3, 4, 2, 50, 50, 32), is_causal=True)
    for heads in (6, 7, 8):  # Some, none or all of a group's heads share a tile.
        yield _case((2, heads, 1, 70, 900, 128), is_causal=True, kv_lengths=(900, 333))
    yield _case((1, 2, 2, 1100, 1100, 128), F32, is_causal=True)
    yield _case((2, 3, 3, 200, 200, 64), F16)
    yield _case((1, 4, 2, 260, 260, 128), F16, is_causal=True)


def _options(dtype: DType, dim: int) -> Iterator[Case]:
    yield _case((2, 6, 2, 130, 333, dim), dtype, is_causal=True)
    yield _case((2, 2, 1, 333, 130, dim), dtype, is_causal=True)
    yield _case((2, 2, 1, 333, 130, dim), dtype, is_causal=True, return_lse=True)
    yield _case((2, 4, 2, 200, 270, dim), dtype, layout="bthd")
    yield _case((2, 4, 2, 200, 270, dim), dtype, layout="bthd", return_lse=True)
    yield _case((1, 2, 2, 3, 0, dim), dtype)
    for scale in (0.0, -0.1):
        yield _case((1, 2, 2, 200, 200, dim), dtype, is_causal=True, scale=scale)
    yield _case((1, 2, 2, 700, 700, dim), dtype, is_causal=True, window=(127, None))
    for window in ((0, 0), (200, 70), (None, 5), (30, None)):
        yield _case((1, 2, 1, 400, 450, dim), dtype, window=window)

    packed = (1, 4, 2, 410, 410, dim)
    yield _case(packed, dtype, packing=PACKING)
    yield _case(packed, dtype, packing=PACKING, is_causal=True, layout="bthd")
    yield _case(packed, dtype, packing=PACKING, window=(40, 3), return_lse=True)
    yield _case((4, 4, 2, 150, 400, dim), dtype, kv_lengths=(400, 0, 70, 257), is_causal=True)
    lengths = (9, 5, 300, 0, 60, 203, 129)
    yield _case((1, 4, 2, 410, 300, dim), dtype, packing=PACKING, kv_lengths=lengths, is_causal=True)
    for queries in (1, 140):
        yield _case(
            (4, 4, 2, queries, 1100, dim),
            dtype,
            attention=_flash_with_bad_lengths,
            kv_lengths=(1101, -3, 1100, 2**31 - 1),
        )


def _masks() -> Iterator[Case]:
    size = (2, 4, 2, 150, 210, 64)
    for shape in ((2, 4, 150, 210), (2, 1, 1, 210), (150, 210), (150, 1)):
        yield _case(size, mask=(BOOL, shape))
    yield _case(size, mask=(BOOL, (150, 210)), return_lse=True)
    yield _case(size, mask=(BF16, (4, 150, 210)), is_causal=True)
    yield _case(size, mask=(F32, (2, 1, 150, 210)), scale=-0.1, layout="bthd")
    yield _case(size, mask=(F32, (4, 1, 210)), scale=0.0, return_lse=True)
    yield _case(size, mask=(BF16, (150, 210)), window=(70, 30))
    for dtype, dim in ((BOOL, 128), (BF16, 128), (F32, 128), (F32, 256)):
        yield _case((2, 2, 1, 140, 331, dim), mask=(dtype, (2, 1, 140, 331)), kv_lengths=(331, 201))
    yield _case((1, 2, 1, 40, 1500, 64), mask=(BF16, (2, 40, 1500)))
    yield _case(size, F32, mask=(BOOL, (2, 4, 150, 210)))
    yield _case(size, F32, mask=(F32, (150, 210)), is_causal=True)
    yield _case((1, 2, 2, 410, 410, 64), mask=(BOOL, (410, 410)), packing=PACKING)
    yield _case(
        (1, 2, 2, 410, 90, 64), mask=(BOOL, (410, 90)), packing=PACKING, kv_lengths=range(30, 100, 10)
    )
    yield _case((2, 8, 2, 3, 1500, 64), mask=(BOOL, (2, 8, 3, 1500)), kv_lengths=(1500, 700), is_causal=True)
    for dtype in (BOOL, BF16, F32):  # Every other row of these masks starts at an odd address.
        yield _case((2, 2, 1, 257, 385, 64), mask=(dtype, (257, 385)), window=(127, 0))
        yield _case((3, 8, 2, 1, 1025, 128), mask=(dtype, (3, 1, 1, 1025)))
    for dtype in (BF16, F32):
        yield _case((1, 2, 2, 410, 410, 64), mask=(dtype, (410, 410)), packing=(0, 129, 386, 410))
    yield _case((2, 4, 1, 3, 9001, 128), mask=(BF16, (2, 4, 3, 9001)), window=(8800, 0))
    yield _case((70, 2, 2, 1, 47, 64), mask=(BOOL, (70, 1, 1, 47)))
    yield _case((3, 4, 2, 2, 701, 64), F32, mask=(F32, (3, 1, 2, 701)))
    yield _case((9, 2, 2, 7, 7, 64), mask=(BOOL, (9, 1, 7, 7)))


def _decode() -> Iterator[Case]:
    lengths = (2500, 0, 1, 1025)
    yield _case((1, 8, 2, 1, 4099, 128))
    yield _case((4, 8, 2, 1, 2500, 128), kv_lengths=lengths, is_causal=True)
    yield _case((4, 8, 2, 1, 2500, 128), kv_lengths=lengths, is_causal=True, return_lse=True)
    yield _case((4, 6, 2, 5, 2500, 128), kv_lengths=lengths, is_causal=True, layout="bthd")
    yield _case((4, 8, 2, 2, 2500, 128), kv_lengths=lengths, is_causal=True, window=(300, None))
    yield _case((1, 8, 2, 7, 2500, 128), packing=(0, 1, 2, 2, 6), kv_lengths=lengths, is_causal=True)
    yield _case((70, 2, 2, 1, 200, 64))
    for batch in (1, 10, 20):  # Clusters of 8, 4 and 2, with a row more or less than they have blocks.
        yield _case((batch, 6, 2, 3, 700, 64), is_causal=True)
        yield _case((batch, 2, 2, 1, 700, 64), return_lse=True)
    yield _case((1, 16, 1, 1, 9001, 128))  # Too long for one cluster.
    yield _case((2, 4, 1, 1, 9001, 128), attention=_flash_with_bad_lengths, kv_lengths=(9002, 4000))
    yield _case((1, 71, 1, 1, 1300, 64))
    yield _case((2, 16, 1, 9, 1300, 64), is_causal=True)
    yield _case((2, 4, 1, 1, 1300, 64), F16)
    yield _case((2, 4, 1, 1, 1300, 64), F32, kv_lengths=(1300, 77))
    for dim in (24, 37, 50, 80, 100, 192, 256):
        yield _case((2, 4, 2, 1, 1300, dim), kv_lengths=(1300, 77))
    for dim in (19, 78, 128, 256):
        yield _case((2, 4, 2, 2, 700, dim), F32, kv_lengths=(700, 77), is_causal=True)


def _tiny() -> Iterator[Case]:
    """Enough sequences that a block takes several heads, at least as planned for 2 SMs."""
    for dtype, dim in ((BF16, 64), (BF16, 20), (F16, 256), (F32, 80)):
        yield _case((90, 6, 6, 3, 3, dim), dtype)
    yield _case((70, 12, 4, 7, 16, 128), is_causal=True, layout="bthd")
    yield _case((70, 4, 4, 2, 9, 64), kv_lengths=[n % 10 for n in range(70)], return_lse=True)
    packing = list(itertools.accumulate([0, 70, *(n % 7 for n in range(80))]))
    for dtype in (BF16, F32):
        yield _case((1, 8, 4, 310, 310, 64), dtype, packing=packing, is_causal=True)


def _rungs() -> Iterator[Case]:
    for attention in (naive_attention, tiled_attention):
        yield _case((2, 4, 2, 70, 100, 64), attention=attention)
        yield _case((1, 2, 2, 300, 300, 64), attention=attention, is_causal=True)
        yield _case((1, 2, 1, 70, 33, 37), attention=attention, is_causal=True, scale=-0.2)
        yield _case((1, 2, 2, 3, 0, 64), attention=attention)
        yield _case((1, 2, 2, 33, 65, 256), F32, attention=attention, is_causal=True)


def benchmark(size: Size, attention: Callable[..., Any] = flash_attention, **options: Any) -> Benchmark:
    """Attention on standard normal bfloat16 inputs, without a mask, packing or lengths."""
    group = size.heads // size.kv_heads

    def sample(inputs: Inputs, outputs: Outputs) -> tuple[Inputs, Outputs]:
        # The last queries keep their positions without the others, since alignment is from the end.
        rows = slice(None, None, max(size.batch - 1, 1))
        queries, keys = (rows, slice(-group, None), slice(-SAMPLED_QUERIES, None)), (rows, slice(-1, None))
        cut = {name: x[queries if name == "q" else keys] for name, x in inputs.items()}
        return cut, {"out": outputs["out"][queries]}

    case = _case(size, attention=attention, spread=1.0, **options)
    return Benchmark(case, sample, nbytes=size.nbytes(), flops=size.flops(**options))


# Each is a size and the options of `flash_attention`.
FORWARD: list[tuple[Size, dict[str, Any]]] = [
    (Size(batch, heads, heads, length, length, dim), {"is_causal": is_causal})
    for batch, heads, length, dim, is_causal in [
        (2, 8, 2048, 64, True),
        (4, 32, 4096, 64, False),
        (4, 32, 4096, 64, True),
        (4, 16, 4096, 128, False),
        (4, 16, 4096, 128, True),
        (1, 16, 16384, 128, True),
        (4, 8, 4096, 256, True),
    ]
]
DECODE: list[tuple[Size, dict[str, Any]]] = [
    (Size(1, 32, 8, 1, 32768, 128), {}),
    (Size(32, 32, 8, 1, 8192, 128), {}),
]
WINDOWED = Size(1, 16, 16, 16384, 16384, 128), {"is_causal": True, "window": (127, 0)}

FAMILY = Family(
    "attention",
    [
        *_tile_edges(),
        *_options(BF16, 64),
        *_options(BF16, 128),
        *_options(F32, 64),
        *(_case((1, 2, 2, 130, 130, dim), F32, is_causal=True) for dim in (37, 256)),
        *_masks(),
        *_decode(),
        *_tiny(),
        *_rungs(),
    ],
    [benchmark(size, **options) for size, options in [*FORWARD, *DECODE, WINDOWED]],
)

"""Plans for looking up rows by id, and for summing their gradients in a fixed order."""

import math

import numpy as np

from cuspear.dtypes import F32, I32
from cuspear.kernels.copy import plan_copy, staged_input
from cuspear.kernels.runs import Runs
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

MAX_COUNT = 2**30  # Of tokens, of rows and of columns.
THREADS = 256
MIN_DIGIT_BITS, MAX_DIGIT_BITS = 8, 9
ITEMS = 8  # The keys that a thread sorts.
FEW_TILES = 8  # Up to this many, a block counts them all in less time than two more launches take.
CHUNK = 32
BYTES_IN_FLIGHT = 64  # For each thread that sums.
CROWDED = 8  # From this many tokens for each row, the sums count as long.
KEY = np.dtype(np.uint64)


def plan_embedding(plan: Plan, y: Tensor, *, weight: Tensor, ids: Tensor, missing: float = math.nan) -> None:
    """y must be row-major. An id that names no row gives `missing`."""
    count, dim = weight.shape
    y, ids = y.reshape(ids.size, dim), _flat(plan, ids)
    runs = Runs.of(dim, math.gcd(dim, weight.vector_width()), y.dtype)
    plan.launch(
        Kernel("embedding/gather.cuh", "embedding::gather", T=y.dtype, Id=ids.dtype, **runs.options()),
        **runs.cover(ids.size),
        y=y,
        weight=weight,
        ids=ids,
        share=runs.share(),
        tokens=ids.size,
        count=count,
        missing=missing,
    )


def plan_embedding_backward(
    plan: Plan, dweight: Tensor, *, dy: Tensor, ids: Tensor, addend: Tensor | None, count: int
) -> None:
    """dweight must be row-major."""
    tokens, dim = ids.size, dweight.shape[1]
    keys, starts = _sorted_keys(plan, _flat(plan, ids), count), plan.empty((count + 1,), I32)
    plan.launch(
        Kernel("embedding/sort.cuh", "embedding::find_starts"),
        grid=ceil_div(count + 1, THREADS),
        block=THREADS,
        starts=starts,
        keys=keys,
        tokens=tokens,
        count=count,
    )

    width = math.gcd(dim, VECTOR_BYTES // F32.itemsize)

    def readable(x: Tensor, rows: int) -> Tensor:
        staged = staged_input(plan, x, lambda x: x.can_reshape(rows, dim) and x.has_runs(width))
        return staged.reshape(rows, dim)

    # Long sums need many threads, with many rows in flight. Mostly empty ones need threads that write more.
    columns = 4 if tokens >= CROWDED * count else 8
    runs = Runs(dim, width, columns // width)
    options = {"T": dy.dtype, **runs.options(), "kChunk": CHUNK, "kBytesInFlight": BYTES_IN_FLIGHT}
    level_rows: list[int] = []
    rows = tokens
    while rows > 2 * CHUNK:  # Up to this many lie beside an id's whole chunks anyway.
        level_rows.append(rows := rows // CHUNK)
    sums = plan.empty((sum(level_rows), dim), F32)
    fields = {"dy": readable(dy, tokens), "keys": keys, "chunk_sums": sums, "share": runs.share()}
    for below, rows in enumerate(level_rows):
        plan.launch(
            Kernel("embedding/backward.cuh", "embedding::sum_chunks", **options),
            **runs.cover(rows),
            tokens=fields,
            level=sums[sum(level_rows[:below]) :],
            chunks=rows,
            keys_in_chunk=CHUNK ** (below + 1),
            level_below=sum(level_rows[: max(below - 1, 0)]),
        )
    plan.launch(
        Kernel("embedding/backward.cuh", "embedding::backward", **options),
        **runs.cover(count),
        tokens=fields,
        dweight=dweight,
        addend=readable(addend, count) if addend else Tensor.absent(2, F32),
        starts=starts,
        count=count,
        levels=len(level_rows),
        first_level_rows=tokens // CHUNK,
    )


def _flat(plan: Plan, ids: Tensor) -> Tensor:
    if ids.can_reshape(ids.size):
        return ids.reshape(ids.size)
    flat = plan.empty((ids.size,), ids.dtype)
    plan_copy(plan, flat.reshape(*ids.shape), ids)
    return flat


def _sorted_keys(plan: Plan, ids: Tensor, count: int) -> Tensor:
    """See cuda_src/embedding/sort.cuh."""
    passes = ceil_div(max(count.bit_length(), 1), MAX_DIGIT_BITS)
    bits = max(ceil_div(count.bit_length(), passes), MIN_DIGIT_BITS)
    digits, tokens = 1 << bits, ids.size
    tiles = ceil_div(tokens, ITEMS * digits)
    counts = plan.empty((digits, tiles + 1), I32) if tiles > FEW_TILES else Tensor.absent(2, I32)
    buffers, source = [plan.empty((tokens,), KEY) for _ in range(min(passes, 2))], ids
    for index in range(passes):
        options = {"Source": source.dtype, "kIsFirst": index == 0, "kDigitBits": bits, "kItems": ITEMS}
        fields = {"source": source, "counts": counts, "tokens": tokens, "count": count, "shift": index * bits}
        if tiles > FEW_TILES:
            kernel = Kernel("embedding/sort.cuh", "embedding::count_digits", **options)
            plan.launch(kernel, grid=tiles, block=digits, shared_bytes=0, **fields)
            kernel = Kernel("embedding/sort.cuh", "embedding::add_up_tiles", kThreads=THREADS)
            plan.launch(kernel, grid=digits, block=THREADS, counts=counts, tiles=tiles)
        source = buffers[index % 2]
        kernel = Kernel("embedding/sort.cuh", "embedding::place_keys", **options)
        plan.launch(kernel, grid=tiles, block=digits, this_pass=fields, placed=source)
    return source

"""Plans for looking up rows by id, and for summing their gradients in a fixed order."""

import math
from typing import Any

import numpy as np

from cuspear.dtypes import F32, I32
from cuspear.kernels.copy import plan_copy, staged_input
from cuspear.kernels.runs import Runs
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

MAX_COUNT = 2**30  # Of tokens, of rows and of columns.
THREADS = 256
MERGE_WAYS = 8
CHUNK = 32
SUMMED_COLUMNS = 8  # By one thread.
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
        staged = staged_input(plan, x, lambda x: x.can_reshape(rows, dim) and x.vector_width() % width == 0)
        return staged.reshape(rows, dim)

    runs = Runs(dim, width, SUMMED_COLUMNS // width)
    options, chunks = {"T": dy.dtype, **runs.options(), "kChunk": CHUNK}, tokens // CHUNK
    sums = plan.empty((chunks, dim), F32)
    fields: dict[str, Any] = {
        "dy": readable(dy, tokens),
        "keys": keys,
        "chunk_sums": sums,
        "share": runs.share(),
        "chunks": chunks,
    }
    kernel = Kernel("embedding/backward.cuh", "embedding::sum_chunks", **options)
    plan.launch(kernel, **runs.cover(chunks), **fields)
    plan.launch(
        Kernel("embedding/backward.cuh", "embedding::backward", **options),
        **runs.cover(count),
        tokens=fields,
        dweight=dweight,
        addend=readable(addend, count) if addend else Tensor.absent(2, F32),
        starts=starts,
        count=count,
    )


def _flat(plan: Plan, ids: Tensor) -> Tensor:
    if ids.can_reshape(ids.size):
        return ids.reshape(ids.size)
    flat = plan.empty((ids.size,), ids.dtype)
    plan_copy(plan, flat.reshape(*ids.shape), ids)
    return flat


def _sorted_keys(plan: Plan, ids: Tensor, count: int) -> Tensor:
    """See cuda_src/embedding/sort.cuh."""
    tokens, blocks = ids.size, ceil_div(ids.size, THREADS)
    keys, spare = (plan.empty((tokens,), KEY) for _ in range(2))
    kernel = Kernel("embedding/sort.cuh", "embedding::sort_runs", Id=ids.dtype, kThreads=THREADS)
    plan.launch(kernel, grid=blocks, block=THREADS, sorted=keys, ids=ids, tokens=tokens, count=count)
    kernel, length = Kernel("embedding/sort.cuh", "embedding::merge_runs", kWays=MERGE_WAYS), THREADS
    while length < tokens:
        plan.launch(
            kernel, grid=blocks, block=THREADS, merged=spare, keys=keys, tokens=tokens, run_length=length
        )
        keys, spare, length = spare, keys, length * MERGE_WAYS
    return keys

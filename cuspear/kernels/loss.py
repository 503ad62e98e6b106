"""Plans for the cross-entropy and its gradient."""

import math
from typing import Any, NamedTuple

from cuspear.dtypes import F32
from cuspear.kernels.copy import converted, staged_input
from cuspear.kernels.divisor import divisor
from cuspear.kernels.row_writer import needs_stage
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

MAX_SIDE = 2**31 - 2**14  # Rows and classes are ints, and reach to the end of a block's last batch of packs.
THREADS = 256  # Of a block that holds several rows, and the most for one row.
PACKS = 4  # In a thread's batch of a long row.
SHORT_ROW = 128  # Up to this many classes, the values beside a row's aligned packs would dominate.
SHORT_ROW_BYTES, MAX_SHORT_PACKS = 64, 16  # Of a thread.
MIN_ROW_THREADS = 2  # Of a long row.
BUSY_BLOCKS = (
    512  # Enough to keep memory busy. Fixed, so that the order of a sum does not depend on the card.
)
MEAN_THREADS = 1024


class _Cover(NamedTuple):
    """How blocks and threads share the rows: see cuda_src/loss/row.cuh."""

    options: dict[str, Any]
    row_blocks: int
    slices: int  # The blocks that share a row.
    needs_stage: bool

    def geometry(self) -> dict[str, Any]:
        return {"grid": (self.row_blocks, self.slices), "block": self.options["kThreads"]}


def plan_cross_entropy(
    plan: Plan,
    loss: Tensor,
    softmax: Tensor,
    count: Tensor,
    *,
    logits: Tensor,
    targets: Tensor,
    ignore_index: int,
) -> None:
    terms, slices = plan.empty((0, 2), F32), 1
    if targets.size:
        problem = _problem(plan, logits, targets, ignore_index)
        cover = _cover(problem, VECTOR_BYTES, batches=2)  # A second batch halves the cost of the row's sums.
        slices = cover.slices
        terms = plan.empty((cover.row_blocks * slices, 2 if slices == 1 else 4), F32)
        kernel = Kernel("loss/forward.cuh", "loss::forward", **cover.options, kSliced=slices > 1)
        plan.launch(kernel, **cover.geometry(), problem=problem, softmax=softmax, terms=terms)

    if slices == 1:
        kernel = Kernel("loss/mean.cuh", "loss::mean", kThreads=MEAN_THREADS)
        fields = {"terms": terms, "parts": terms.shape[0]}
    else:
        row_threads = min(MEAN_THREADS // next_power_of_two(targets.size), 32)
        kernel = Kernel(
            "loss/mean.cuh", "loss::mean_of_slices", kThreads=MEAN_THREADS, kRowThreads=row_threads
        )
        fields = {"softmax": softmax, "terms": terms, "rows": targets.size, "slices": slices}
    plan.launch(
        kernel, grid=1, block=MEAN_THREADS, shared_bytes=0, loss=loss[None], count=count[None], **fields
    )


def plan_cross_entropy_backward(
    plan: Plan,
    dlogits: Tensor,
    *,
    logits: Tensor,
    targets: Tensor,
    softmax: Tensor,
    count: Tensor,
    dloss: Tensor | None,
    scale: float,
    ignore_index: int,
) -> None:
    """dlogits must be row-major."""
    if targets.size == 0:
        return
    problem = _problem(plan, logits, targets, ignore_index)
    logits = problem["logits"]
    dlogits = dlogits.reshape(*logits.shape)
    # The widest access for which the two start each row equally far from a boundary.
    drifts = [(a - b) * logits.dtype.itemsize for a, b in zip(logits.strides, dlogits.strides, strict=True)]
    pack_bytes = math.gcd(VECTOR_BYTES, logits.misalignment + logits.offset, *drifts)
    cover = _cover(problem, pack_bytes, batches=1)
    plan.launch(
        Kernel("loss/backward.cuh", "loss::backward", **cover.options, kStaged=cover.needs_stage),
        **cover.geometry(),
        problem=problem,
        dlogits=dlogits,
        softmax=softmax,
        count=count[None],
        dloss=converted(plan, dloss[None], F32) if dloss else Tensor.absent(1, F32),
        scale=scale,
    )


def _problem(plan: Plan, logits: Tensor, targets: Tensor, ignore_index: int) -> dict[str, Any]:
    """The struct Problem of cuda_src/loss/row.cuh. Two leading axes let logits[:, :-1] be read in place."""
    inner, classes = (1, *logits.shape)[-2:]
    rows = targets.size // inner, inner

    def fits(x: Tensor) -> bool:
        return x.can_reshape(*rows, classes) and (classes == 1 or x.strides[-1] == 1)

    return {
        "logits": staged_input(plan, logits, fits).reshape(*rows, classes),
        "targets": staged_input(plan, targets[None], lambda x: x.can_reshape(*rows)).reshape(*rows),
        "inner": divisor(inner),
        "rows": targets.size,
        "classes": classes,
        "ignore_index": int(ignore_index),
    }


def _cover(problem: dict[str, Any], pack_bytes: int, batches: int) -> _Cover:
    """With packs of up to `pack_bytes`, of which a long row gives each thread about `batches` batches."""
    logits, rows, classes = problem["logits"], problem["rows"], problem["classes"]
    itemsize, is_short = logits.dtype.itemsize, classes <= SHORT_ROW
    width, packs = pack_bytes // itemsize, PACKS
    if is_short:
        width = math.gcd(width, classes, logits.vector_width())
        wanted = min(SHORT_ROW_BYTES // (width * itemsize), MAX_SHORT_PACKS)
        row_threads = next_power_of_two(ceil_div(classes // width, wanted))
        packs = ceil_div(classes // width, row_threads)
    else:
        row_threads = next_power_of_two(classes // (width * packs * batches))
        row_threads = min(max(row_threads, MIN_ROW_THREADS), THREADS)
    threads = THREADS if row_threads <= 32 else row_threads
    slices = (
        min(BUSY_BLOCKS // rows, ceil_div(classes, width * packs * THREADS)) if row_threads == THREADS else 1
    )
    options = {
        "T": logits.dtype,
        "Target": problem["targets"].dtype,
        "kWidth": width,
        "kPacks": packs,
        "kShort": is_short,
        "kRowThreads": row_threads,
        "kThreads": threads,
    }
    is_staged = is_short and needs_stage(width * itemsize, packs, row_threads)
    return _Cover(options, ceil_div(rows, threads // row_threads), max(slices, 1), is_staged)

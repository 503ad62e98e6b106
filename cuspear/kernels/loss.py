"""Plans for the cross-entropy and its gradient."""

import math
from typing import Any

from cuspear.dtypes import F32
from cuspear.kernels.copy import converted, staged_input
from cuspear.kernels.divisor import divisor
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

MAX_SIDE = 2**31 - 2**14  # Rows and classes are ints, and reach to the end of a block's last batch of packs.
THREADS = 256  # Of a block that holds several rows, and the most for one row among many.
MIN_ROW_THREADS, MAX_ROW_THREADS = 2, 512
FEW_ROWS = 256  # Up to this many, rows take more threads each, so that enough loads are in flight.
PACKS_PER_THREAD = 4  # Of a short row.
MEAN_THREADS = 1024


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
    terms = plan.empty((0, 2), F32)
    if targets.size:
        problem = _problem(plan, logits, targets, ignore_index)
        kernel, geometry = _cover("forward", VECTOR_BYTES, problem)
        terms = plan.empty((geometry["grid"], 2), F32)
        plan.launch(kernel, **geometry, problem=problem, softmax=softmax, terms=terms)
    plan.launch(
        Kernel("loss/mean.cuh", "loss::mean", kThreads=MEAN_THREADS),
        grid=1,
        block=MEAN_THREADS,
        loss=loss[None],
        count=count[None],
        terms=terms,
        parts=terms.shape[0],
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
    kernel, geometry = _cover("backward", pack_bytes, problem)
    plan.launch(
        kernel,
        **geometry,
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


def _cover(name: str, pack_bytes: int, problem: dict[str, Any]) -> tuple[Kernel, dict[str, Any]]:
    """The kernel of that name, with its grid and block."""
    logits, rows = problem["logits"], problem["rows"]
    width = pack_bytes // logits.dtype.itemsize
    wanted = next_power_of_two(logits.shape[-1] // (width * PACKS_PER_THREAD))
    row_threads = min(max(wanted, MIN_ROW_THREADS), MAX_ROW_THREADS if rows <= FEW_ROWS else THREADS)
    threads = THREADS if row_threads <= 32 else row_threads
    types = {"T": logits.dtype, "Target": problem["targets"].dtype}
    kernel = Kernel(
        f"loss/{name}.cuh", f"loss::{name}", **types, kWidth=width, kRowThreads=row_threads, kThreads=threads
    )
    return kernel, {"grid": ceil_div(rows, threads // row_threads), "block": threads}

"""Plans for the cross-entropy and its gradient."""

import math
from typing import Any

from cuspear.dtypes import F32
from cuspear.kernels.copy import converted, staged_input
from cuspear.kernels.divisor import divisor
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, next_power_of_two
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

MAX_SIDE = 2**31 - 2**14  # Rows and classes are ints, and reach to the end of a block's last batch of packs.
MIN_THREADS, MAX_THREADS = 32, 256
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
    terms = plan.empty(softmax.shape, F32)
    if targets.size:
        problem = _problem(plan, logits, targets, ignore_index)
        _launch_rows(plan, "forward", VECTOR_BYTES, problem, softmax=softmax, terms=terms)
    plan.launch(
        Kernel("loss/mean.cuh", "loss::mean", kThreads=MEAN_THREADS),
        grid=1,
        block=MEAN_THREADS,
        loss=loss[None],
        count=count[None],
        terms=terms,
        rows=targets.size,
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
    _launch_rows(
        plan,
        "backward",
        math.gcd(VECTOR_BYTES, logits.misalignment + logits.offset, *drifts),
        problem,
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
        "classes": classes,
        "ignore_index": int(ignore_index),
    }


def _launch_rows(plan: Plan, name: str, pack_bytes: int, problem: dict[str, Any], **others: Any) -> None:
    logits, targets = problem["logits"], problem["targets"]
    width = pack_bytes // logits.dtype.itemsize
    wanted = next_power_of_two(logits.shape[-1] // (width * PACKS_PER_THREAD))
    threads = min(max(wanted, MIN_THREADS), MAX_THREADS)
    options = {"T": logits.dtype, "Target": targets.dtype, "kWidth": width, "kThreads": threads}
    kernel = Kernel(f"loss/{name}.cuh", f"loss::{name}", **options)
    plan.launch(kernel, grid=targets.size, block=threads, problem=problem, **others)

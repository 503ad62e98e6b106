"""The plan of a step of AdamW: the host's side of cuda_src/optim."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cuspear.adamw_layout import LINE, Settings
from cuspear.dtypes import F32, DType
from cuspear.kernels.copy import plan_copy
from cuspear.runtime.arguments import MAX_INT
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

SLOTS = 64  # Tensors in a launch: as many as fit in 4 KB of arguments.
THREADS, CHUNK = 256, 4096
WIDTH = 4  # Elements in a thread's access.
MAX_SLOT_SIZE = 1 << 30  # Indices within a slot are ints, so a larger tensor takes several.
FACTORS = 5  # The floats in the struct Factors.


class _Slot(NamedTuple):
    parameter: Tensor
    grad: Tensor
    start: int  # Of its state.
    weight_decay: float


class _Batch(NamedTuple):
    options: dict[str, Any]
    slots: dict[str, Any]  # The array of structs Slot, as members of a launch.
    blocks: int


def plan_adamw(
    plan: Plan,
    norm: Tensor | None,
    *,
    state: Tensor,
    step: Tensor,
    rate: Tensor,
    settings: Settings,
    **tensors: Tensor,
) -> None:
    with contextlib.ExitStack() as write_backs:
        slots = []
        for parameter, grads, start in settings.unpack(tensors):
            if parameter.size:
                flat = write_backs.enter_context(_updated_flat(plan, parameter))
                grad, decay = _flat_sum(plan, grads), settings.decay_of(parameter)
                slots += [_Slot(flat[part], grad[part], start + part.start, decay) for part in _parts(flat)]
        batches = list(_batches(slots))

        sums = _plan_squares(plan, batches if norm else [])
        factors = plan.empty((FACTORS,), F32)
        beta1, beta2 = settings.betas
        weights: dict[str, Any] = {"first_weight": 1 - beta1, "second_weight": 1 - beta2}
        plan.launch(
            Kernel("optim/begin_step.cuh", "optim::begin_step", kThreads=1024),
            grid=1,
            block=1024,
            sums=sums,
            norm=norm[None] if norm else Tensor.absent(1, F32),
            rate=rate.reshape(1),
            step=step[None],
            factors=factors,
            sum_count=sums.size,
            max_norm=settings.max_grad_norm or 0.0,
            **weights,
        )
        for batch in batches:
            kernel = Kernel("optim/adamw.cuh", "optim::adamw", **batch.options)
            members = {**batch.slots, "state": state, "factors": factors, **weights, "eps": settings.eps}
            plan.launch(kernel, grid=batch.blocks, block=THREADS, **members)


def _plan_squares(plan: Plan, batches: Sequence[_Batch]) -> Tensor:
    """The sum of the squares of each chunk of each gradient."""
    if not batches:
        return Tensor.absent(1, F32)
    edges = list(itertools.accumulate((batch.blocks for batch in batches), initial=0))
    sums = plan.empty((edges[-1],), F32)
    for batch, start in zip(batches, edges, strict=False):
        kernel = Kernel("optim/squares.cuh", "optim::squares", **batch.options)
        plan.launch(kernel, grid=batch.blocks, block=THREADS, **batch.slots, sums=sums[start:])
    return sums


def _batches(slots: Sequence[_Slot]) -> Iterator[_Batch]:
    by_types: dict[tuple[DType, DType], list[_Slot]] = {}
    for slot in slots:
        by_types.setdefault((slot.parameter.dtype, slot.grad.dtype), []).append(slot)
    for (dtype, grad_type), alike in by_types.items():
        sizes = {"kSlots": SLOTS, "kThreads": THREADS, "kChunk": CHUNK, "kLine": LINE}
        unused = _Slot(Tensor.absent(1, dtype), Tensor.absent(1, grad_type), 0, 0.0)
        for first in range(0, len(alike), SLOTS):
            members, blocks = {}, 0
            for index, slot in enumerate([*alike[first : first + SLOTS], *[unused] * SLOTS][:SLOTS]):
                members[f"slots[{index}]"] = {
                    "parameter": slot.parameter,
                    "grad": slot.grad,
                    "size": slot.grad.size,
                    "first_block": MAX_INT if slot is unused else blocks,
                    "first_line": slot.start // LINE,
                    "is_aligned": int(min(slot.parameter.vector_width(), slot.grad.vector_width()) >= WIDTH),
                    "weight_decay": slot.weight_decay,
                }
                blocks += ceil_div(slot.grad.size, CHUNK)
            yield _Batch({"T": dtype, "Grad": grad_type, **sizes}, members, blocks)


def _parts(flat: Tensor) -> list[slice]:
    return [slice(start, start + MAX_SLOT_SIZE) for start in range(0, flat.size, MAX_SLOT_SIZE)]


def _flat(plan: Plan, tensor: Tensor) -> Tensor:
    """The elements in row-major order with no gaps: `tensor` itself if it lies so, else a copy."""
    if tensor.can_reshape(-1) and (tensor.size == 1 or tensor.reshape(-1).strides == (1,)):
        return tensor.reshape(-1)
    copied = plan.empty(tensor.shape, tensor.dtype)
    plan_copy(plan, copied, tensor)
    return copied.reshape(-1)


@contextlib.contextmanager
def _updated_flat(plan: Plan, tensor: Tensor) -> Iterator[Tensor]:
    flat = _flat(plan, tensor)
    yield flat
    if flat.slot != tensor.slot:
        plan_copy(plan, tensor, flat.reshape(*tensor.shape))


def _flat_sum(plan: Plan, grads: Sequence[Tensor]) -> Tensor:
    first, *others = (_flat(plan, grad) for grad in grads)
    if not others:
        return first
    total = plan.empty(first.shape, F32)
    plan_copy(plan, total, first)
    for grad, part in itertools.product(others, _parts(total)):
        size = total[part].size
        kernel = Kernel("optim/accumulate.cuh", "optim::accumulate", Grad=grad.dtype)
        plan.launch(
            kernel, grid=ceil_div(size, THREADS), block=THREADS, total=total[part], grad=grad[part], size=size
        )
    return total

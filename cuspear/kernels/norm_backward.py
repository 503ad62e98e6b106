"""The plan for the gradients of both norms."""

import contextlib
from dataclasses import replace

from cuspear.dtypes import F32, DType
from cuspear.kernels.copy import staged_output
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.rows import MAX_ROW_THREADS, RowLayout
from cuspear.kernels.sum_rows import plan_row_sums, plan_sum_rows
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two
from cuspear.runtime.tensor import Tensor

SMS = 128  # Fixed, so that the order of the weight's sum does not depend on the card.
THREADS_PER_SM = 512  # Each may then have 128 registers.


def plan_norm_backward(
    plan: Plan,
    dx: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    new_dgate: Tensor | None,
    *,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    dy: Tensor,
    addend: Tensor | None,
    dgate: Tensor | None,
    eps: float,
    gate_activation: str | None,
    centered: bool,
) -> None:
    """dx must be row-major. The gate's gradient goes to `dgate` or, without that, to `new_dgate`."""
    columns, totals = x.shape[-1], {"weight_sums": dweight, "bias_sums": dbias}
    if x.size == 0:
        for total in filter(None, totals.values()):
            plan_sum_rows(plan, total, plan.empty((0, columns), F32))
        return
    layout = _layout(columns, x.dtype, is_plain=not (gate or centered))
    # With x and dy alone, the threads of an SM have too few bytes in flight to keep memory busy.
    prefetches = not (gate or addend)
    dgate = dgate or new_dgate
    with staged_output(plan, dgate, layout.is_writable) if dgate else contextlib.nullcontext() as dgate:
        named = {"x": x, "dy": dy, "addend": addend, "gate": gate, "dx": dx, "dgate": dgate}
        given = {name: tensor for name, tensor in named.items() if tensor}
        views = dict.fromkeys(named, Tensor.absent(4, x.dtype))
        views |= zip(given, layout.arrange(plan, *given.values()), strict=True)
        weight = layout.readable(plan, weight) if weight else Tensor.absent(1, x.dtype)

        geometry, rows = layout.cover(views["x"])
        blocks_per_sm = THREADS_PER_SM // layout.threads
        turns = ceil_div(geometry["grid"], SMS * blocks_per_sm)
        blocks = ceil_div(geometry["grid"], turns)
        parts = (blocks * layout.threads // layout.row_threads, columns)
        sums = {
            name: plan.empty(parts, F32) if total else Tensor.absent(2, F32) for name, total in totals.items()
        }
        kernel = Kernel(
            "norm/backward.cuh",
            "norm::backward",
            T=x.dtype,
            Weight=weight.dtype,
            Gate=(gate or x).dtype,
            kCentered=centered,
            kGated=gate is not None,
            Activation=ACTIVATION_TYPES[gate_activation if gate else None],
            kHasAddend=addend is not None,
            kPrefetch=prefetches,
            kBlocksPerSm=blocks_per_sm,
            **layout.options(),
        )
        plan.launch(
            kernel,
            grid=blocks,
            block=layout.threads,
            shared_bytes=0,
            **{name: views[name] for name in ("x", "dy", "addend", "gate")},
            weight=weight,
            dx=views["dx"],
            dgate=views["dgate"],
            **sums,
            rows=rows,
            turns=turns,
            eps=float(eps),
        )
    if wanted := {name: total for name, total in totals.items() if total}:
        plan_row_sums(plan, list(wanted.values()), [sums[name] for name in wanted])


def _layout(columns: int, dtype: DType, is_plain: bool) -> RowLayout:
    """Fewer packs for each thread than in the forward pass, since it holds several arrays and their sums."""
    layout = RowLayout.of(columns, dtype)
    count = columns // layout.width
    row_threads = min(next_power_of_two(ceil_div(count, 3)), MAX_ROW_THREADS)
    return replace(
        layout, row_threads=row_threads, packs=min(ceil_div(count, row_threads), 4 if is_plain else 3)
    )

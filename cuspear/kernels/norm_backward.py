"""The plan for the gradients of both norms."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from cuspear.dtypes import F32
from cuspear.kernels.copy import staged_output
from cuspear.kernels.gemm.product import ACTIVATION_TYPES
from cuspear.kernels.norm_moments import plan_moments
from cuspear.kernels.rows import MAX_ROW_THREADS, THREADS, RowLayout
from cuspear.kernels.sum_rows import plan_row_sums, plan_sum_rows
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two
from cuspear.runtime.tensor import Tensor

SMS = 128  # Fixed, so that the order of the weight's sum does not depend on the card.
MIN_TURNS = 2  # Rows for each group of threads once every SM has work, since each block leaves a row of sums.
REGISTERS = 65536  # Of an SM.
# Those that a thread needs beside its part of the rows and of their sums: to run well, and to run at all.
OTHER_REGISTERS, LEAST_OTHER_REGISTERS = 52, 28
WANTED_PACKS, MAX_PACKS = 12, 20  # More than the first only where that saves slicing the row.


class _Schedule(NamedTuple):
    layout: RowLayout
    blocks_per_sm: int
    loads_ahead: bool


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
    inputs = [tensor for tensor in (x, dy, gate, addend) if tensor]
    layout, blocks_per_sm, loads_ahead = _schedule(inputs, sums=1 + centered)
    dgate = dgate or new_dgate
    with staged_output(plan, dgate, layout.is_writable) if dgate else contextlib.nullcontext() as dgate:
        named = {"x": x, "dy": dy, "addend": addend, "gate": gate, "dx": dx, "dgate": dgate}
        given = {name: tensor for name, tensor in named.items() if tensor}
        views = dict.fromkeys(named, Tensor.absent(4, x.dtype))
        views |= zip(given, layout.arrange(plan, *given.values()), strict=True)
        weight = layout.readable(plan, weight) if weight else Tensor.absent(1, x.dtype)

        geometry, rows = layout.cover(views["x"])
        moments = plan_moments(
            plan,
            layout,
            views["x"],
            centered=centered,
            dy=views["dy"],
            weight=weight,
            gate=views["gate"] if gate else None,
            gate_activation=gate_activation,
        )
        row_blocks = geometry["grid"] // layout.slices
        most_blocks = max(SMS * blocks_per_sm // layout.slices, 1)
        turns = max(ceil_div(row_blocks, most_blocks), min(row_blocks // SMS, MIN_TURNS))
        blocks = ceil_div(row_blocks, turns)
        sums = {name: _block_sums(plan, total, blocks) for name, total in totals.items()}
        kernel = Kernel(
            "norm/backward.cuh",
            "norm::backward",
            T=x.dtype,
            Weight=weight.dtype,
            Gate=(gate or x).dtype,
            kHasWeight=weight.size > 0,
            kCentered=centered,
            kGated=gate is not None,
            Activation=ACTIVATION_TYPES[gate_activation if gate else None],
            kHasAddend=addend is not None,
            kLoadsAhead=loads_ahead,
            kBlocksPerSm=blocks_per_sm,
            **layout.options(),
        )
        plan.launch(
            kernel,
            grid=blocks * layout.slices,
            block=layout.threads,
            shared_bytes=0,
            **{name: views[name] for name in ("x", "dy", "addend", "gate")},
            weight=weight,
            dx=views["dx"],
            dgate=views["dgate"],
            **sums,
            moments=moments,
            rows=rows,
            blocks=blocks,
            turns=turns,
            eps=float(eps),
        )
    if blocks > 1 and (wanted := {name: total for name, total in totals.items() if total}):
        plan_row_sums(plan, list(wanted.values()), [sums[name] for name in wanted])


def _block_sums(plan: Plan, total: Tensor | None, blocks: int) -> Tensor:
    """Where each block leaves its part of `total`. That of a single block is the whole."""
    if total is None:
        return Tensor.absent(2, F32)
    return total[None] if blocks == 1 else plan.empty((blocks, total.size), F32)


def _schedule(inputs: list[Tensor], sums: int) -> _Schedule:
    """What the registers allow, for a row of each of `inputs` and `sums` rows of floats."""
    layout = RowLayout.of(inputs[0].shape[-1], inputs[0].dtype)
    loaded = sum(ceil_div(layout.width * x.dtype.itemsize, 4) for x in inputs)

    def most_packs(threads_per_sm: int, rows: int, other_registers: int = OTHER_REGISTERS) -> int:
        spare = REGISTERS // threads_per_sm - other_registers
        return min(spare // (sums * layout.width + rows * loaded + 1), MAX_PACKS)

    count = layout.columns // layout.width
    wanted = min(max(most_packs(512, rows=2), 3), most_packs(512, rows=1), WANTED_PACKS)
    row_threads = min(next_power_of_two(ceil_div(count, wanted)), MAX_ROW_THREADS)
    packs = ceil_div(count, row_threads)
    layout = replace(layout, row_threads=row_threads, packs=packs)
    if packs > most_packs(512, 1, LEAST_OTHER_REGISTERS):
        packs = max(most_packs(512, rows=2), 1)
        layout = replace(layout, row_threads=THREADS, packs=packs, is_sliced=True)
    # Loading a row ahead is worth a quarter of the threads.
    for threads in (512, 384):
        if threads % layout.threads == 0 and packs <= most_packs(threads, rows=2):
            return _Schedule(layout, threads // layout.threads, loads_ahead=True)
    return _Schedule(layout, 512 // layout.threads, loads_ahead=False)

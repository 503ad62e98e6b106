"""Column sums in a fixed order."""

import math

from cuspear.dtypes import F32
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

THREADS = 256
ROWS_PER_GROUP = 256  # Fixed, so that the order of the sum does not depend on the card.
MAX_GROUPS = 1024  # Also the most rows that one launch sums.


def plan_sum_rows(plan: Plan, target: Tensor, source: Tensor) -> None:
    """target [columns] = source [rows, columns] summed over its rows. Many rows take two launches."""
    plan_row_sums(plan, [target], [source])


def plan_row_sums(plan: Plan, targets: list[Tensor], sources: list[Tensor]) -> None:
    """The same for one or two arrays of one type and as many rows, in the same launches."""
    rows = sources[0].shape[0]
    if rows > MAX_GROUPS:
        groups = min(ceil_div(rows, ROWS_PER_GROUP), MAX_GROUPS)
        partials = [plan.empty((groups, x.shape[1]), F32) for x in sources]
        _sum_groups(plan, partials, sources)
        sources = partials
    _sum_groups(plan, [target[None] for target in targets], sources)


def _sum_groups(plan: Plan, targets: list[Tensor], sources: list[Tensor]) -> None:
    target, source = targets[0], sources[0]
    rows, columns = source.shape[0], [x.shape[1] for x in sources]
    width = math.gcd(*columns, *(x.vector_width() for x in sources))
    thread_rows = 1 if rows < 16 else 64 if 128 < rows <= MAX_GROUPS else 16
    thread_columns = THREADS // thread_rows
    plan.launch(
        Kernel(
            "array/sum_rows.cuh",
            "array::sum_rows",
            To=target.dtype,
            From=source.dtype,
            kWidth=width,
            kColumns=thread_columns,
            kRows=thread_rows,
        ),
        grid=(ceil_div(max(columns), width * thread_columns), target.shape[0], len(sources)),
        block=(thread_columns, thread_rows),
        first={"target": target, "source": source, "columns": columns[0]},
        second={"target": targets[-1], "source": sources[-1], "columns": columns[-1]},
        rows=rows,
        rows_per_group=ceil_div(rows, target.shape[0]),
    )

"""Column sums in a fixed order."""

import math

from cuspear.dtypes import F32
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

THREADS = 256
ROWS_PER_GROUP = 256  # Fixed, so that the order of the sum does not depend on the card.
MAX_GROUPS = 512


def plan_sum_rows(plan: Plan, target: Tensor, source: Tensor) -> None:
    """target [columns] = source [rows, columns] summed over its rows. Many rows take two launches."""
    groups = min(ceil_div(source.shape[0], ROWS_PER_GROUP), MAX_GROUPS)
    if groups > 1:
        partial = plan.empty((groups, source.shape[1]), F32)
        _sum_groups(plan, partial, source)
        source = partial
    _sum_groups(plan, target[None], source)


def _sum_groups(plan: Plan, target: Tensor, source: Tensor) -> None:
    rows, columns = source.shape
    width = math.gcd(columns, source.vector_width())
    thread_rows = 1 if rows < 16 else 16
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
        grid=(ceil_div(columns, width * thread_columns), target.shape[0]),
        block=(thread_columns, thread_rows),
        target=target,
        source=source,
        rows=rows,
        columns=columns,
        rows_per_group=ceil_div(rows, target.shape[0]),
    )

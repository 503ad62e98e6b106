"""What the recurrence's kernels share: slots, patches, the state, and gate gradients in parts.

Tensors here are [batch, token, head, channel], whatever their order in memory.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cuspear.dtypes import F32
from cuspear.kernels.copy import index_argument, plan_copy
from cuspear.kernels.divisor import divisor
from cuspear.kernels.packing import packing_fields
from cuspear.kernels.sum_rows import plan_sum_rows
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, next_power_of_two, round_up
from cuspear.runtime.tensor import Tensor

STEPS = 16
MAX_TOKENS = 2**30 - 64  # Token and slot numbers, and their differences, fit an int.
COMMIT_THREADS = 256


@dataclass(frozen=True)
class Sequences:
    """The struct of that name in cuda_src/swr/blocks.cuh, with its numbers of slots."""

    fields: dict[str, Any]
    count: int
    is_packed: bool
    slots_each: int
    slot_count: int

    @classmethod
    def of(cls, plan: Plan, data: Tensor, cu_seqlens: Tensor | None, position: Tensor | None) -> "Sequences":
        count, tokens = data.shape[:2]
        if cu_seqlens is None:
            # Resuming inside a block can add one block.
            slots = ceil_div(tokens + (0 if position is None else STEPS - 1), STEPS)
            slot_count = count * slots
        else:
            count, slots = cu_seqlens.size - 1, 1 if position is None else 2
            slot_count = tokens // STEPS + (count + 1) * slots
        if max(tokens, slot_count) > MAX_TOKENS:
            raise ValueError(
                f"the recurrence takes up to {MAX_TOKENS} tokens a row and as many blocks of {STEPS} in all, "
                f"got {tokens} and {slot_count}"
            )
        fields = {
            "packing": packing_fields(plan, cu_seqlens, *data.shape[:2]),
            "position": index_argument(plan, position),
            "slots": divisor(slots or 1),
        }
        return cls(fields, count, cu_seqlens is not None, slots, slot_count)


@dataclass(frozen=True)
class Patch:
    """The shape of a thread block; see cuda_src/swr/patch.cuh."""

    channels: int  # Of one thread.
    columns: int
    rows: int  # Halos included.
    resident: int  # Thread blocks on an SM, which sets the register budget.
    time_major: bool = False
    backward: bool = False
    shifted: bool = False  # Whether a time-major block may be unaligned or partial.
    joined_halos: bool = False  # Whether one row of threads serves as both.
    bundled: bool = False  # Whether its slots hold bundles; see scan_bundles.py.

    @property
    def threads(self) -> int:
        return self.columns * (self.rows - self.joined_halos)

    def fitted(self, *tensors: Tensor) -> "Patch":
        """This patch, which is tuned for 16-bit data, narrowed to what the tensors allow."""
        _, _, heads, dim = tensors[0].shape
        most = max(self.channels * 2 // tensors[0].dtype.itemsize, 1)
        if self.time_major:
            return replace(self, channels=math.gcd(most, dim))
        channels = math.gcd(most, dim, *(tensor.vector_width() for tensor in tensors))
        # Threads that would find no head take further slots instead.
        columns = min(self.columns, next_power_of_two(heads) * next_power_of_two(dim // channels))
        rows = self.threads // columns
        return replace(self, channels=channels, columns=columns, rows=rows + self.joined_halos)

    def lanes(self, dim: int) -> int:
        """The neighbouring columns that sum a gate's gradient by shuffles."""
        return min(next_power_of_two(dim // self.channels), self.columns, 32) if self.backward else 1

    def parts(self, dim: int) -> int:
        """How many such groups of lanes a head has."""
        return ceil_div(dim // self.channels, self.lanes(dim))

    def options(self, dim: int) -> dict[str, Any]:
        return {
            "kTimeMajor": self.time_major,
            "kShifted": self.shifted,
            "kBundled": self.bundled,
            "kChannels": self.channels,
            "kColumns": self.columns,
            "kRows": self.rows,
            "kResident": self.resident,
            **({"kLanes": self.lanes(dim)} if self.backward else {}),
        }

    def cover(self, sequences: Sequences, heads: int, dim: int) -> dict[str, Any]:
        """The grid, block, `sequences` and `patches` of a launch."""
        columns_per_head = round_up(dim // self.channels, self.lanes(dim))
        across = ceil_div(heads * columns_per_head, self.columns)
        down = ceil_div(sequences.slot_count, self.rows - (2 if self.backward else 1))
        down_first = self.time_major and sequences.slots_each >= self.rows
        patches = {
            "heads": heads,
            "dim": dim,
            "columns_per_head": divisor(columns_per_head or 1),
            "run": divisor((down if down_first else across) or 1),
            "down_first": down_first,
        }
        block = (self.columns, self.threads // self.columns)
        return {"grid": across * down, "block": block, "sequences": sequences.fields, "patches": patches}


@contextlib.contextmanager
def streaming(
    plan: Plan, sums: Tensor | None, position: Tensor | None, sequences: Sequences
) -> Iterator[dict[str, Tensor]]:
    """Yield a scan's `state` argument, and afterwards commit the state that the scan left in scratch."""
    if sums is None:
        yield {"before": Tensor.absent(4, F32), "after": Tensor.absent(4, F32)}
        return
    new_sums = plan.empty(sums.shape, F32)
    yield {"before": sums, "after": new_sums}
    count, _, heads, dim = sums.shape
    plan.launch(
        Kernel("swr/commit.cuh", "swr::commit"),
        grid=count,
        block=COMMIT_THREADS,
        sums=sums,
        position=position,
        new_sums=new_sums,
        packing=sequences.fields["packing"],
        heads=heads,
        dim=dim,
    )


@contextlib.contextmanager
def in_parts(plan: Plan, da: Tensor, parts: int) -> Iterator[Tensor]:
    """Yield where a kernel writes `parts` partial sums of da [B, T, H], and afterwards add them up."""
    if parts == 1:
        yield da[..., None]
        return
    order = sorted(range(da.ndim), key=lambda axis: -abs(da.strides[axis]))
    da = da.transpose(*order)  # The parts lie in memory as it does.
    partial = plan.empty((parts, *da.shape), F32)
    yield partial.transpose(*(1 + order.index(axis) for axis in range(da.ndim)), 0)
    total = da if da.can_reshape(da.size) else plan.empty(da.shape, F32)
    plan_sum_rows(plan, total.reshape(da.size), partial.reshape(parts, da.size))
    if total is not da:
        plan_copy(plan, da, total)

"""Bundles, in which short sequences share the recurrence's slots; see cuda_src/swr/bundles.cuh."""

from dataclasses import replace

from cuspear.dtypes import I32
from cuspear.kernels.scan import MAX_TOKENS, STEPS, Patch, Sequences
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import Tensor

THREADS = 1024
STRETCH_TOKENS = THREADS - 3 * STEPS
STRETCH_SLOTS = 2 * ((STRETCH_TOKENS + STEPS - 1) // (STEPS + 1)) + 3
BUNDLE_WORDS = 4
BUNDLED_SLOTS = 1.6  # Of blocks, which take as long as 16 tokens in bundles.
LISTING_WAVES = 3  # Of patches, which take as long as listing the bundles.


def suits_bundles(plan: Plan, patch: Patch, sequences: Sequences, *data: Tensor) -> bool:
    """Whether bundles would be faster for a call without a state. `data` is all that has tokens."""
    batch, length, heads, dim = data[0].shape
    tokens = batch * length
    if patch.time_major or not 0 < tokens <= MAX_TOKENS:
        return False
    if not sequences.is_packed and (
        2 * length > STEPS or not all(x.can_reshape(tokens, *x.shape[2:]) for x in data)
    ):
        return False
    saved = replace(sequences, slot_count=sequences.slot_count - int(BUNDLED_SLOTS * tokens / STEPS))
    return bool(
        patch.cover(saved, heads, dim)["grid"] >= LISTING_WAVES * plan.target.sm_count * patch.resident
    )


def as_one_row(x: Tensor) -> Tensor:
    return x.reshape(1, x.shape[0] * x.shape[1], *x.shape[2:])


def in_bundles(plan: Plan, patch: Patch, sequences: Sequences, data: Tensor) -> tuple[Patch, Sequences]:
    """List the bundles, and return what a launch over them takes. It needs the data `as_one_row`."""
    tokens = data.shape[0] * data.shape[1]
    stretches = ceil_div(tokens, STRETCH_TOKENS)
    slots = stretches * STRETCH_SLOTS
    table = plan.empty((slots, BUNDLE_WORDS), I32)
    plan.launch(
        Kernel("swr/bundles.cuh", "swr::list_bundles"),
        grid=stretches,
        block=THREADS,
        table=table,
        packing=sequences.fields["packing"],
        tokens=tokens,
    )
    fields = {"table": table, "count": slots}
    return replace(patch, bundled=True), replace(sequences, fields=fields, slot_count=slots)

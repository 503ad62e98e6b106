"""The GPU memory that a call needs, read from its plan. Needs no GPU."""

from typing import NamedTuple

from cuspear.ops.dispatch import dry_run
from cuspear.runtime.target import Target
from cuspear.testing.case import Case
from cuspear.testing.draws import UntouchedDraw


class Footprint(NamedTuple):
    """In bytes. An op allocates all of its buffers before its first launch, so they add up."""

    peak: int
    scratch: int  # Beyond the inputs and the outputs.


def footprint(case: Case, target: Target) -> Footprint:
    """That of a case which makes one call, and returns every array that the call does."""
    inputs = case.inputs(UntouchedDraw())
    with dry_run(target) as plans:
        outputs = case.run(**inputs)
    (plan,) = plans
    allocated = sum(buffer.size * buffer.dtype.itemsize for buffer in plan.buffers)
    input_bytes, output_bytes = (sum(x.nbytes for x in arrays.values()) for arrays in (inputs, outputs))
    return Footprint(input_bytes + allocated, allocated - output_bytes)

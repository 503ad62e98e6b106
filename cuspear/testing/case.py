"""What a row of the table of cases holds. One row feeds pytest, selftest, bench and the compile check."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType, Shape

Inputs = dict[str, Array]
Outputs = dict[str, Array]

# The largest error over the largest value, for a result that is rounded once after fp32 arithmetic.
ROUNDED_ONCE = {BF16: 2.0**-8 + 1e-5, F16: 2.0**-11 + 1e-5, F32: 1e-5, I32: 0.0}


class Draw(Protocol):
    """Where a case gets its inputs: the host, the GPU, or untouched memory for a dry run."""

    def normal(self, shape: Shape, dtype: DType, scale: float = 1.0) -> Array: ...

    def uniform(self, shape: Shape, dtype: DType, low: float, high: float) -> Array:
        """Values in [low, high); integers for an integer type."""

    def exactly(self, values: Sequence[Any] | Array, dtype: DType) -> Array: ...


@dataclass(frozen=True)
class Case:
    """A call and its inputs. Its oracle is the same `run` on the CPU with the floating inputs in float64.

    `inputs` gives row-major arrays, and `run` takes any views of them. An array that `run` updates in place
    is checked if it is among the outputs.
    """

    name: str
    inputs: Callable[[Draw], Inputs]
    run: Callable[..., Outputs]  # Takes the inputs by keyword.
    tolerance: float | None = None  # None for ROUNDED_ONCE of each output's type.
    rms_tolerance: float | None = None  # If given, also limits each output's RMS error over its RMS value.
    # What else must hold, such as equal bits or known answers: from NumPy outputs to what is wrong with them.
    faults: Callable[[Outputs], list[str]] | None = None
    launches: int | None = None  # If given, how many kernels `run` launches on a GPU.
    unrepeatable: Sequence[str] = ()  # Outputs that are summed in any order, so two runs' bits may differ.


@dataclass(frozen=True)
class Benchmark:
    """A case that is large enough to time, with the least work that it needs."""

    case: Case
    # Cuts (inputs, outputs) down to a part that the oracle can afford, such as a few sequences.
    # It gets GPU arrays, the inputs as they were before the call, and returns views of them.
    sample: Callable[[Inputs, Outputs], tuple[Inputs, Outputs]]
    nbytes: int = 0
    flops: int = 0
    # Given the inputs by keyword, returns the call to time, if that is only a part of `run` (a pullback).
    timed: Callable[..., Callable[[], Outputs]] | None = None

    def timed_call(self, inputs: Inputs) -> Callable[[], Outputs]:
        """The call to time on `inputs`."""
        return self.timed(**inputs) if self.timed else functools.partial(self.case.run, **inputs)


@dataclass(frozen=True)
class Family:
    """The rows for one folder of cuda_src."""

    name: str
    cases: Sequence[Case]
    benchmarks: Sequence[Benchmark] = ()

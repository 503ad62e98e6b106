"""What a case should give, and how far its outputs are from that."""

import math
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cuspear.dtypes import F64, FLOATS, Array
from cuspear.runtime import memory, raw
from cuspear.testing.case import ROUNDED_ONCE, Case, Inputs, Outputs


class Deviation(NamedTuple):
    error: float  # The largest error over the largest value.
    tolerance: float


@dataclass
class Verdict:
    """The outcome of one check. It has passed if it has no problems."""

    deviations: dict[str, Deviation] = field(default_factory=dict)  # By output.
    problems: list[str] = field(default_factory=list)

    @property
    def largest_error(self) -> float | None:
        return max((deviation.error for deviation in self.deviations.values()), default=None)


def explain(error: Exception) -> str:
    """An exception as a problem: what it says, and where it was raised."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}"


def on_host(arrays: dict[str, Array]) -> dict[str, Array]:
    """NumPy copies of arrays on either device."""
    return {name: raw.download_view(x) if memory.is_on_gpu(x) else np.array(x) for name, x in arrays.items()}


def expected_outputs(case: Case, inputs: Inputs) -> Outputs:
    """Run `case` in float64 on copies of the NumPy arrays `inputs`."""
    return case.run(**{name: x.astype(F64 if x.dtype in FLOATS else x.dtype) for name, x in inputs.items()})


def judge(outputs: Outputs, expected: Outputs, tolerance: float | None) -> Verdict:
    """Compare NumPy outputs with the oracle's. NaNs and infinities must match in place and in kind."""
    if not outputs or outputs.keys() != expected.keys():
        return Verdict(problems=[f"the outputs are {list(outputs)}, and the oracle's are {list(expected)}"])
    verdict = Verdict()
    for name, got in outputs.items():
        want = np.asarray(expected[name])
        if got.shape != want.shape:
            verdict.problems.append(f"{name} has shape {got.shape}, and the oracle's has {want.shape}")
            continue
        allowed = ROUNDED_ONCE.get(got.dtype, 0.0) if tolerance is None else tolerance
        errors = _relative_errors(got, want)
        verdict.deviations[name] = Deviation(float(errors.max(initial=0.0)), allowed)
        if wrong := np.count_nonzero(errors > allowed):
            worst = np.unravel_index(errors.argmax(), got.shape)
            verdict.problems.append(
                f"{name}: {wrong} of {got.size} values are off by more than {allowed:.2g} of the largest; "
                f"the worst ({errors.max():.2g}) is {got[worst]} for {want[worst]} at {list(map(int, worst))}"
            )
    return verdict


def judge_case(case: Case, outputs: Outputs, expected: Outputs) -> Verdict:
    """`judge`, and whatever else `case` asks of its outputs."""
    verdict = judge(outputs, expected, case.tolerance)
    if case.rms_tolerance is not None:
        for name in verdict.deviations:
            if (error := rms_error(outputs[name], expected[name])) > case.rms_tolerance:
                verdict.problems.append(
                    f"{name}: the RMS error is {error:.2g} of the RMS value, over {case.rms_tolerance:.2g}"
                )
    if case.faults and not verdict.problems:
        verdict.problems += case.faults(outputs)
    return verdict


def rms_error(got: Array, want: Array) -> float:
    """The RMS error over the RMS value, where `want` is finite; infinite if there is no such ratio."""
    finite = np.isfinite(want)
    got, want = got[finite].astype(F64), want[finite].astype(F64)
    error, value = float(np.linalg.norm(got - want)), float(np.linalg.norm(want))
    return 0.0 if error == 0 else error / value if value and math.isfinite(error) else math.inf


def _relative_errors(got: Array, want: Array) -> Array:
    """Each error over the largest finite value of `want`; infinite where there is no such ratio."""
    with np.errstate(all="ignore"):
        wide_got, wide_want = got.astype(F64), want.astype(F64, copy=False)
        largest = np.abs(wide_want).max(initial=0.0, where=np.isfinite(wide_want))
        errors = np.abs(wide_got - wide_want)
        if got.dtype not in FLOATS and want.dtype not in FLOATS:
            errors = np.maximum(errors, got != want)  # float64 cannot tell all 64-bit integers apart.
        errors = errors / largest
        if np.isfinite(errors).all():
            return errors
        equal = (wide_got == wide_want) | (np.isnan(wide_got) & np.isnan(wide_want))
        return np.where(np.isfinite(errors), errors, np.where(equal, 0.0, math.inf))

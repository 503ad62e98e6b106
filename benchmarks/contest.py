"""One piece of work, done by cuspear and by its peers: timing them, and checking what was timed.

All contestants read the same memory, shared by DLPack, and take turns on the default stream with L2 flushed.
The output of the last timed call is compared, in full, with a float64 reference. Work that updates a state
is the exception: each contestant has its own copy of the inputs, and its first call is compared.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import cuspear as cs
from cuspear.profiler import Measurement, ceilings
from cuspear.runtime import raw
from cuspear.testing.case import ROUNDED_ONCE, Benchmark, Inputs, Outputs
from cuspear.testing.draws import TiledDraw
from cuspear.testing.oracle import Deviation, Verdict, explain

OURS, COPY = "cuspear", "copy"
PEER_TOLERANCE = 2.0**-4  # Only to show that a peer does the same work.

Tensors = torch.Tensor | Sequence[torch.Tensor]  # Several are in the order of cuspear's outputs.


@dataclass(frozen=True)
class Mean:
    """A target for the geometric mean of the ratios of several rows."""

    name: str
    least_ratio: float


@dataclass(frozen=True)
class Row:
    """One piece of work. Its ratio is the fastest peer's time over cuspear's, so above 1 is a win."""

    benchmark: Benchmark
    # Each takes the inputs by keyword, as tensors, and returns the call to time.
    peers: Mapping[str, Callable[..., Callable[[], Tensors]]]
    reference: Callable[..., Tensors]  # Takes the inputs by keyword, the floating ones in float64.
    least_ratio: float | None = None
    most_us: float | None = None
    mean: Mean | None = None
    backend: str | None = None
    on_host: bool = False  # Compare the time to queue a repeated call, and not the GPU's time.
    updates_state: bool = False
    steps: int = 1  # In one call. Times are shown for each.
    least_of_copy: float | None = None  # A target for the speed, as a share of a copy of as many bytes.
    is_model: bool = False  # Its weights are on the GPU, so its kernels cannot be found by a dry run.

    @property
    def name(self) -> str:
        traits = [self.backend, "host time" if self.on_host else None]
        return ", ".join(filter(None, [self.benchmark.case.name, *traits]))

    def using_backend(self) -> contextlib.AbstractContextManager[None]:
        return cs.backend(self.backend) if self.backend else contextlib.nullcontext()


@dataclass
class Report:
    row: Row
    verdict: Verdict = field(default_factory=Verdict)
    measurements: dict[str, Measurement] = field(default_factory=dict)  # Empty if the row could not run.
    peer_errors: dict[str, float] = field(default_factory=dict)
    rms_errors: dict[str, float] = field(default_factory=dict)  # Over the RMS value, if the case limits that.

    def us(self, contestant: str = OURS) -> float:
        measured = self.measurements[contestant]
        return 1e3 * (measured.host_ms if self.row.on_host else measured.ms) / self.row.steps

    @property
    def best_peer(self) -> str:
        return min(self.row.peers, key=self.us)

    @property
    def ratio(self) -> float:
        return self.us(self.best_peer) / self.us()

    @property
    def share_of_copy(self) -> float:
        return self.us(COPY) / self.us()

    @property
    def meets_target(self) -> bool:
        fast_enough = self.ratio >= (self.row.least_ratio or 0) and self.us() <= (
            self.row.most_us or math.inf
        )
        if self.row.least_of_copy:
            fast_enough &= self.share_of_copy >= self.row.least_of_copy
        return fast_enough and not self.verdict.problems


def as_tensors(inputs: Inputs) -> dict[str, torch.Tensor]:
    return {name: torch.from_dlpack(array) for name, array in inputs.items()}


def run_row(row: Row, device: str) -> Report:
    report, benchmark = Report(row), row.benchmark
    latest: dict[str, Any] = {}

    def keeping(name: str, call: Callable[[], Any]) -> Callable[[], None]:
        def timed() -> None:
            latest[name] = call()

        return timed

    def own_inputs() -> Inputs:
        return {name: raw.clone(array) for name, array in inputs.items()} if row.updates_state else inputs

    def check(results: dict[str, Any]) -> None:
        wide = {name: x.double() if x.is_floating_point() else x for name, x in as_tensors(inputs).items()}
        _check(report, results.pop(OURS), results, _as_sequence(row.reference(**wide)))

    try:
        inputs = benchmark.case.inputs(TiledDraw(benchmark.case.name, device))
        with row.using_backend():
            calls = {OURS: benchmark.timed_call(own_inputs())}
            calls |= {name: peer(**as_tensors(own_inputs())) for name, peer in row.peers.items()}
            if row.updates_state:
                check({name: call() for name, call in calls.items()})
            contestants = {name: keeping(name, call) for name, call in calls.items()}
            if row.least_of_copy:
                contestants[COPY] = ceilings.copy_call(benchmark.nbytes, device)
            report.measurements = cs.profiler.compare(
                contestants, flops=benchmark.flops, nbytes=benchmark.nbytes, device=device
            )
        if not row.updates_state:
            check(latest)
    except Exception as error:
        report.verdict.problems.append(explain(error))
    return report


def _check(
    report: Report, ours: Outputs, peers: dict[str, Tensors], expected: Sequence[torch.Tensor]
) -> None:
    case, verdict = report.row.benchmark.case, report.verdict
    for (name, got), want in zip(ours.items(), expected, strict=True):
        allowed = ROUNDED_ONCE[got.dtype] if case.tolerance is None else case.tolerance
        error = _error(torch.from_dlpack(got), want)
        verdict.deviations[name] = Deviation(error, allowed)
        if error > allowed:
            verdict.problems.append(f"{name} is off by {error:.2g} of its largest value, over {allowed:.2g}")
        if case.rms_tolerance is not None and math.isfinite(error):
            rms = report.rms_errors[name] = (
                (torch.from_dlpack(got).double() - want).norm() / want.norm()
            ).item()
            if rms > case.rms_tolerance:
                verdict.problems.append(
                    f"{name} has an RMS error of {rms:.2g}, over {case.rms_tolerance:.2g}"
                )
    for peer, results in peers.items():
        error = max(_error(*pair) for pair in zip(_as_sequence(results), expected, strict=True))
        if error > PEER_TOLERANCE:
            verdict.problems.append(f"the peer {peer} is off by {error:.2g} of the largest value")
        else:
            report.peer_errors[peer] = error


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest error over the largest value; infinite for a wrong shape or a NaN."""
    if got.shape != want.shape:
        return math.inf
    error = ((got.double() - want).abs_().max() / want.abs().max()).item()
    return math.inf if math.isnan(error) else error


def _as_sequence(tensors: Tensors) -> Sequence[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors

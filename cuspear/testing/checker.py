"""Checking cases against their oracles, on the GPU with every trap set, or on the CPU."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

from cuspear.profiler import trace
from cuspear.runtime import memory, raw, target as settings
from cuspear.runtime.devices import CPU, device_info, resolve_device
from cuspear.runtime.guards import POISON, GuardedMemory
from cuspear.runtime.target import Target
from cuspear.testing.case import Case, Inputs, Outputs
from cuspear.testing.compilation import checked_targets, compile_kernels
from cuspear.testing.draws import HostDraw
from cuspear.testing.oracle import Verdict, expected_outputs, explain, judge_case, on_host
from cuspear.testing.workers import ORACLE_THREADS, Track, thread_pool, untracked

# The guard bands of what the second run allocates. If all were poison, a kernel that overran both its input
# and its output could copy one band onto another unseen.
OTHER_BAND = 0x7F

Solved = tuple[Inputs, Outputs]


@dataclass(frozen=True)
class CaseReport:
    name: str
    verdicts: dict[str, Verdict]  # By where it ran: "cpu", or such as "hopper, 132 SMs".

    @property
    def problems(self) -> list[str]:
        """Each once, with where it arose. Empty if the case passed everywhere."""
        places: dict[str, list[str]] = {}
        for place, verdict in self.verdicts.items():
            for problem in verdict.problems:
                places.setdefault(problem, []).append(place)
        return [f"({'; '.join(where)}) {problem}" for problem, where in places.items()]


def check_case(case: Case, *, device: str = "cuda", backend: str | None = None) -> CaseReport:
    """`check_cases` for one case."""
    return check_cases([case], device=device, backend=backend)[0]


def check_cases(
    cases: Sequence[Case], *, device: str = "cuda", backend: str | None = None, track: Track = untracked
) -> list[CaseReport]:
    """A report for each case, whether it passes, fails or raises.

    On a GPU a case runs on `backend` or on each that the card has, planned for all its SMs and for few. Each
    time it runs twice, in poisoned memory between guard bands, and must give the same bits.
    """
    device = resolve_device(device)
    if device == CPU:
        with thread_pool(ORACLE_THREADS) as pool:
            checks = [(case.name, pool.submit(_check_on_cpu, case)) for case in cases]
            return [CaseReport(name, {CPU: check.result()}) for name, check in track(checks, "Checking")]

    card = device_info(device)
    with settings.backend(backend or settings.PORTABLE):
        settings.current_target(card)  # Refuses an old card, or a back end that it lacks.
    targets = checked_targets(card.arch, card.sm_count, backend)
    with thread_pool(ORACLE_THREADS) as pool:
        oracles = [pool.submit(_solve, case) for case in cases]
        unbuilt = compile_kernels(cases, targets, track).problems
        for oracle in track(oracles, "Computing oracles"):
            wait([oracle])

    reports = []
    with raw.using_device(device):
        for index, case in enumerate(track(cases, "Checking")):
            verdicts = {
                describe(target): Verdict(problems=[unbuilt[index, target]])
                if (index, target) in unbuilt
                else _check_on_gpu(case, oracles[index], target, device)
                for target in targets
            }
            reports.append(CaseReport(case.name, verdicts))
    return reports


def describe(target: Target) -> str:
    return f"{target.backend}, {target.sm_count} SMs"


def _solve(case: Case) -> Solved:
    inputs = case.inputs(HostDraw(case.name))
    return inputs, expected_outputs(case, inputs)


def _check_on_cpu(case: Case) -> Verdict:
    try:
        inputs, expected = _solve(case)
        return judge_case(case, on_host(case.run(**inputs)), expected)
    except Exception as error:
        return Verdict(problems=[explain(error)])


def _check_on_gpu(case: Case, oracle: Future[Solved], target: Target, device: str) -> Verdict:
    try:
        inputs, expected = oracle.result()
        with settings.backend(target.backend), settings.planned_for(target.sm_count):
            first, breaches = _run_guarded(case, inputs, device, POISON)
            second, later_breaches = _run_guarded(case, inputs, device, OTHER_BAND)
        verdict = judge_case(case, first, expected)
        verdict.problems += breaches or later_breaches
        for name, output in first.items():
            if name not in case.unrepeatable and output.tobytes() != second[name].tobytes():
                verdict.problems.append(f"{name} has different bits in a second run")
        return verdict
    except Exception as error:
        return Verdict(problems=[explain(error)])


def _run_guarded(case: Case, inputs: Inputs, device: str, band: int) -> tuple[Outputs, list[str]]:
    guarded = GuardedMemory()
    with guarded.allocating():
        uploaded = {name: memory.upload(array, device) for name, array in inputs.items()}
    with guarded.allocating(band), trace() as launches:
        outputs = case.run(**uploaded)
    problems = guarded.breaches()
    if case.launches not in (None, len(launches)):
        problems.append(f"there were {len(launches)} launches, and there should be {case.launches}")
    return on_host(outputs), problems

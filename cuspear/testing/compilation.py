"""Finding the kernels that cases and benchmarks launch, and compiling them. Needs no GPU."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from cuspear.ops.dispatch import dry_run
from cuspear.runtime import cache, libraries
from cuspear.runtime.cache import Cubin
from cuspear.runtime.kernel import Unit
from cuspear.runtime.plan import Launch
from cuspear.runtime.target import Target, backends
from cuspear.testing.case import Benchmark, Case
from cuspear.testing.draws import UntouchedDraw
from cuspear.testing.oracle import explain
from cuspear.testing.workers import Track, thread_pool, untracked

FEW_SMS = 2  # So few that the persistent loops of a small case wrap.

Job = tuple[Unit, str]  # With an architecture.


@dataclass
class Compilation:
    cubins: dict[Job, Cubin] = field(default_factory=dict)
    # Why a row, known by its index, could not be planned or compiled for a target.
    problems: dict[tuple[int, Target], str] = field(default_factory=dict)


def architectures() -> list[str]:
    """Those that both cuspear and the installed NVRTC support."""
    numbers = libraries.checked(libraries.nvrtc().nvrtcGetSupportedArchs())
    return [f"sm_{number}{'a' if number >= 90 else ''}" for number in numbers if number >= 80]


def checked_targets(arch: str, sm_count: int = Target.sm_count, backend: str | None = None) -> list[Target]:
    """What cases are checked on: `backend` or each that the card has, with all its SMs and with few."""
    names = [backend] if backend else backends(arch)
    return [Target(arch, name, count) for name in names for count in dict.fromkeys([sm_count, FEW_SMS])]


def planned_launches(row: Case | Benchmark, target: Target) -> list[Launch]:
    """What `row` would launch on `target`."""
    case = row.case if isinstance(row, Benchmark) else row
    with dry_run(target) as plans, np.errstate(all="ignore"):
        inputs = case.inputs(UntouchedDraw())
        if isinstance(row, Benchmark):
            row.timed_call(inputs)()
        else:
            case.run(**inputs)
    return [launch for plan in plans for launch in plan.launches]


def compile_kernels(
    rows: Sequence[Case | Benchmark], targets: Sequence[Target], track: Track = untracked
) -> Compilation:
    """Put every kernel of `rows` into the cache. One that fails is reported, and the others go on."""
    libraries.nvrtc()  # Its absence is one error, not one for each kernel.
    compilation = Compilation()
    builds: dict[Job, Future[Cubin]] = {}
    users: dict[Job, list[tuple[int, Target]]] = {}
    with thread_pool() as pool:
        for index, row in enumerate(track(rows, "Planning")):
            for target in targets:
                try:
                    jobs = [(launch.unit, target.arch) for launch in planned_launches(row, target)]
                except Exception as error:
                    compilation.problems[index, target] = explain(error)
                    continue
                for job in jobs:
                    users.setdefault(job, []).append((index, target))
                    if job not in builds:
                        builds[job] = pool.submit(cache.fetch, *job)
        for job in track(list(builds), "Compiling"):
            try:
                compilation.cubins[job] = builds[job].result()
            except Exception as error:
                compilation.problems.update(dict.fromkeys(users[job], explain(error)))
    return compilation

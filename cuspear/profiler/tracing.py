"""A record of the kernels that a block of code launches."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from cuspear.display import html_table
from cuspear.dtypes import Shape
from cuspear.runtime import launcher, libraries
from cuspear.runtime.compiler import Resources
from cuspear.runtime.plan import Launch
from cuspear.runtime.streams import Stopwatch


@dataclass(frozen=True, repr=False)
class TracedLaunch:
    """One launch of a kernel: its sizes, its resources and its time."""

    name: str  # The kernel with its template options.
    grid: Shape
    block: Shape
    registers: int  # For each thread.
    shared_bytes: int  # For each block, static and dynamic.
    _stopwatch: Stopwatch

    @property
    def ms(self) -> float:
        """Waits for the kernel. If the GPU was idle, this includes the few microseconds of the launch."""
        return self._stopwatch.ms

    def __repr__(self) -> str:
        return (
            f"{self.name}: {self.ms:.4g} ms, grid {self.grid}, block {self.block}, "
            f"{self.registers} registers, {self.shared_bytes} bytes of shared memory"
        )


class Trace(list[TracedLaunch]):
    """A list of launches, in order. Jupyter shows it as a table."""

    def _repr_html_(self) -> str:
        rows = ([k.name, k.grid, k.block, k.registers, k.shared_bytes, f"{k.ms:.4g}"] for k in self)
        total = f"{sum(k.ms for k in self):.4g} ms in all" if self else "No kernel was launched."
        return html_table(["kernel"], ["grid", "block", "registers", "shared bytes", "ms"], rows, total)


def by_kernel(launches: Trace) -> dict[str, tuple[int, float]]:
    """For each kernel template, its launches and their milliseconds. The slowest comes first."""
    times: dict[str, list[float]] = {}
    for launch in launches:
        times.setdefault(launch.name.partition("<")[0], []).append(launch.ms)
    return {name: (len(ms), sum(ms)) for name, ms in sorted(times.items(), key=lambda item: -sum(item[1]))}


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """List the cuspear kernels that this thread launches in a `with` block, apart from those in graphs."""
    launches = Trace()

    @contextlib.contextmanager
    def record(launch: Launch, resources: Resources) -> Iterator[None]:
        if libraries.cupy().cuda.get_current_stream().is_capturing():
            yield
            return
        with Stopwatch() as stopwatch:
            yield
        name, shared_bytes = str(launch.unit.kernel), launch.shared_bytes + resources.static_shared_bytes
        launches.append(
            TracedLaunch(name, launch.grid, launch.block, resources.registers, shared_bytes, stopwatch)
        )

    with launcher.observing(record):
        yield launches

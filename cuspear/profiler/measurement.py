"""How long a call takes, and what that comes to beside the device's ceilings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cuspear.display import html_table
from cuspear.ops import checks
from cuspear.profiler import ceilings
from cuspear.profiler.placement import first_call
from cuspear.profiler.timing import time_calls
from cuspear.runtime.devices import resolve_device


@dataclass(frozen=True)
class Measurement:
    """The time of one call. On a GPU it is the device's time alone, starting from an empty L2 cache."""

    ms: float  # The median.
    spread_ms: float  # The interquartile range; a smaller difference between two calls is noise.
    host_ms: float  # Until the call returns.
    repeats: int
    device: str
    flops: float = 0
    nbytes: float = 0

    @property
    def tflops(self) -> float:
        """The rate of `flops`, in TFLOP/s."""
        return self.flops / self.ms / 1e9

    @property
    def gbps(self) -> float:
        """The rate of `nbytes`, in GB/s."""
        return self.nbytes / self.ms / 1e6

    @property
    def bottleneck(self) -> str | None:
        """The measured ceiling that is nearer, "memory" or "compute"; None without `flops` and `nbytes`."""
        return ceilings.bottleneck(self.flops, self.nbytes, self.device)

    @property
    def share(self) -> float | None:
        """The fraction of that ceiling that the call reaches."""
        if self.bottleneck == ceilings.COMPUTE:
            return self.tflops * 1e12 / ceilings.flops_per_second(self.device)
        return self.gbps * 1e9 / ceilings.bytes_per_second(self.device) if self.nbytes else None

    @property
    def rates(self) -> list[str]:
        """The rates that are known, with their units."""
        return [
            *([f"{self.tflops:.4g} TFLOP/s"] if self.flops else []),
            *([f"{self.gbps:.4g} GB/s"] if self.nbytes else []),
        ]

    def __str__(self) -> str:
        return ", ".join([f"{self.ms:.4g} ms on {self.device}", *self.rates])

    def _repr_html_(self) -> str:
        times = f"{self.ms:.4g}", f"{self.spread_ms / self.ms:.1%}", f"{self.host_ms:.4g}"
        row = [self.device, *times, self.repeats, ", ".join(self.rates)]
        return html_table(["device"], ["ms", "spread", "host ms", "repeats", "rate"], [row])


def measure(
    fn: Callable[..., Any], *args: Any, flops: float = 0, nbytes: float = 0, device: str | None = None
) -> Measurement:
    """Time `fn(*args)`, repeating it for about 0.1 s after a warm-up.

    `flops` and `nbytes` (read plus written) are the work of one call. Work on a GPU is timed with events on
    the current stream, and other work by the host's clock; `device` overrides that choice.
    """
    return measure_together("measure", {"fn": fn}, args, flops, nbytes, device)["fn"]


def measure_together(
    caller: str,
    functions: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    flops: float,
    nbytes: float,
    device: str | None,
) -> dict[str, Measurement]:
    """Measure each function, interleaved with the others that run on its device."""
    with checks.blaming(caller):
        for name, fn in functions.items():
            if not callable(fn):
                raise TypeError(f"{name} must be callable, got {type(fn).__name__}")
        for name, amount in {"flops": flops, "nbytes": nbytes}.items():
            if checks.scalar(name, amount) < 0:
                raise ValueError(f"{name} must be at least 0, got {amount}")
        device = None if device is None else resolve_device(device)

    placed = {name: first_call(fn, args, device) for name, fn in functions.items()}
    measured = {}
    for place in {place: None for _, place in placed.values()}:
        calls = {name: call for name, (call, where) in placed.items() if where == place}
        for name, timing in zip(calls, time_calls(list(calls.values()), place), strict=True):
            low, high = np.percentile(timing.samples_ms, [25, 75]).tolist()
            repeats = len(timing.samples_ms)
            measured[name] = Measurement(timing.ms, high - low, timing.host_ms, repeats, place, flops, nbytes)
    return {name: measured[name] for name in functions}

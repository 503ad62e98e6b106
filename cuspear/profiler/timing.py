"""The timing loops. Calls take turns in shuffled rounds, so drifting clocks and heat treat them alike."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuspear.ops.dispatch import copy
from cuspear.runtime import launcher, memory, raw
from cuspear.runtime.devices import CPU, device_info
from cuspear.runtime.streams import Stopwatch

Call = Callable[[], Any]

BUDGET_MS = 100.0  # For each call, unless MIN_ROUNDS take longer.
WARM_UP_MS = 15.0
MIN_ROUNDS, MAX_ROUNDS = 5, 300
MAX_QUEUED_LAUNCHES = 256  # Well short of the depth at which the driver makes the host wait.
MAX_HEAD_START_MS = 20.0
BOOKKEEPING_MS = 0.04  # The host's cost of a flush and two events.
SECTOR_BYTES = 32


class Timing(NamedTuple):
    samples_ms: list[float]
    host_ms: float

    @property
    def ms(self) -> float:
        return float(np.median(self.samples_ms))


def time_calls(calls: Sequence[Call], device: str) -> list[Timing]:
    """Time calls that have all been made once, on a resolved device."""
    if device == CPU:
        return _time_on_cpu(calls)
    with raw.using_device(device):
        return _time_on_gpu(calls, _Flush(device))


def _time_on_cpu(calls: Sequence[Call]) -> list[Timing]:
    samples: list[list[float]] = [[] for _ in calls]
    for turn in _turns([_host_ms(call) for call in calls]):
        samples[turn].append(_host_ms(calls[turn]))
    return [Timing(times, float(np.median(times))) for times in samples]


class _Flush:
    """Empties L2 by reading a byte of each sector of a large buffer.

    Writing the buffer instead would leave dirty lines, and the timed call would pay for evicting them.
    """

    def __init__(self, device: str) -> None:
        nbytes = max(4 * device_info(device).l2_bytes, 256 << 20)
        self._source = memory.zeros((nbytes,), np.dtype(np.uint8), device)[::SECTOR_BYTES]
        self._sink = copy(self._source)
        self()
        with Stopwatch() as stopwatch:
            self()
        self.ms = stopwatch.ms

    def __call__(self) -> None:
        copy(self._source, out=self._sink)


def _time_on_gpu(calls: Sequence[Call], flush: _Flush) -> list[Timing]:
    host_ms, total_ms = zip(*map(_warm_up, calls), strict=True)
    # The GPU is still flushing when the host has queued the whole call, so no gap between launches is timed.
    flushes = [math.ceil(min(2 * ms + BOOKKEEPING_MS, MAX_HEAD_START_MS) / flush.ms) for ms in host_ms]
    costs_ms = [ms + count * flush.ms for ms, count in zip(total_ms, flushes, strict=True)]
    turns = [(turn, Stopwatch()) for turn in _turns(costs_ms)]
    for turn, stopwatch in turns:
        for _ in range(flushes[turn]):
            flush()
        with stopwatch:
            calls[turn]()
    return [Timing([s.ms for turn, s in turns if turn == i], ms) for i, ms in enumerate(host_ms)]


def _warm_up(call: Call) -> tuple[float, float]:
    """The host's time to queue one call on an unhurried stream, and the time until the GPU is done."""
    launches = 0

    def count(*_: object) -> contextlib.nullcontext[None]:
        nonlocal launches
        launches += 1
        return contextlib.nullcontext()

    raw.synchronize()
    with launcher.observing(count):
        first_ms = _host_ms(call) + _host_ms(raw.synchronize)
    # The first call may have had to grow the memory pool, which takes milliseconds.
    total_ms = min(first_ms, _host_ms(call) + _host_ms(raw.synchronize))
    repeats = max(2, min(int(WARM_UP_MS / total_ms), MAX_QUEUED_LAUNCHES))
    burst = max(1, MAX_QUEUED_LAUNCHES // max(launches, 1))
    host_ms = []
    for index in range(repeats):
        if index % burst == 0:
            raw.synchronize()
        host_ms.append(_host_ms(call))
    # The first few calls after a wait take up to five times as long as the later ones.
    return float(np.median(host_ms[repeats // 2 :])), total_ms


def _turns(costs_ms: Sequence[float]) -> list[int]:
    """Whose turn it is, for as many rounds as fit the budget."""
    count = len(costs_ms)
    rounds = min(max(int(BUDGET_MS * count / max(sum(costs_ms), 1e-6)), MIN_ROUNDS), MAX_ROUNDS)
    shuffler = random.Random(0)
    return [turn for _ in range(rounds) for turn in shuffler.sample(range(count), count)]


def _host_ms(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3

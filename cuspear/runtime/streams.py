"""Choosing the stream that work goes on, and timing it."""

import contextlib
from dataclasses import dataclass
from typing import Any

from cuspear.runtime import libraries


@dataclass(frozen=True)
class _TorchStream:
    """The CUDA stream protocol for a PyTorch stream of any version."""

    stream: Any

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream.cuda_stream


def stream(s: Any) -> contextlib.AbstractContextManager[Any]:
    """Put the work of a `with` block on `s`, a CuPy or a PyTorch stream."""
    cuda = libraries.cupy().cuda
    if isinstance(s, cuda.Stream | cuda.ExternalStream):
        return s
    if hasattr(s, "cuda_stream"):
        return cuda.Stream.from_external(_TorchStream(s))
    if hasattr(s, "__cuda_stream__"):
        return cuda.Stream.from_external(s)
    raise TypeError(f"stream takes a CuPy or PyTorch stream, got {type(s).__name__}")


class Stopwatch:
    """Times the GPU work that a `with` block puts on the current stream."""

    def __init__(self) -> None:
        self._cuda = libraries.cupy().cuda
        self._start, self._stop = self._cuda.Event(), self._cuda.Event()

    def __enter__(self) -> "Stopwatch":
        self._start.record()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.record()

    @property
    def ms(self) -> float:
        """Waits for that work."""
        self._stop.synchronize()
        return self._cuda.get_elapsed_time(self._start, self._stop)

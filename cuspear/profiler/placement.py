"""Finding out where a call does its work, and so which clock times it."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cuspear.profiler.timing import Call
from cuspear.runtime import launcher, libraries, memory, raw
from cuspear.runtime.devices import CPU, resolve_device

_DLPACK_GPU_MEMORY = (2, 13)  # kDLCUDA and kDLCUDAManaged.


def first_call(fn: Callable[..., Any], args: Sequence[Any], device: str | None) -> tuple[Call, str]:
    """Call `fn` once. Return the call to time, and `device` or else the one where its work ran.

    That is a GPU if it launched a cuspear kernel, or took or returned a GPU array of any library.
    """
    gpus: list[str] = []

    def note_gpu(*_: object) -> contextlib.nullcontext[None]:
        gpus.append(resolve_device("cuda"))
        return contextlib.nullcontext()

    with launcher.observing(note_gpu):
        result = fn(*args)
    device = device or next(iter([*gpus, *_gpus_of([result, args])]), None)

    def call() -> Any:
        return fn(*args)

    def call_and_wait() -> None:
        fn(*args)
        raw.synchronize()

    # GPU work that left no such sign would otherwise be timed only as far as its launch.
    could_use_gpu = device is None and sys.modules.get("cupy") and libraries.cuda_available()
    return call_and_wait if could_use_gpu else call, device or CPU


def _gpus_of(value: Any) -> Iterator[str]:
    if memory.is_array(value):
        kind, index = value.__dlpack_device__()
        if kind in _DLPACK_GPU_MEMORY:
            yield f"cuda:{index}"
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _gpus_of(item)

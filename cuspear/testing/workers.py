"""Running long jobs side by side, and showing how far they are."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

T = TypeVar("T")

ORACLE_THREADS = 4  # More would only fight over the interpreter's lock.


class Track(Protocol):
    """Yields the items, and may show progress as they are taken."""

    def __call__(self, items: Sequence[T], description: str, /) -> Iterable[T]: ...


def untracked(items: Sequence[T], description: str, /) -> Iterable[T]:
    return items


@contextlib.contextmanager
def thread_pool(threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """A pool, by default of a thread for each core, that drops its waiting jobs when interrupted."""
    pool = ThreadPoolExecutor(threads or os.cpu_count())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)

"""GPU allocations that show a kernel's stray reads, stray writes and missing writes."""

import contextlib
import functools
from typing import Any

import numpy as np

from cuspear.dtypes import Array
from cuspear.runtime import libraries

POISON = 0xFF  # NaN in every floating type.
BAND_BYTES = 16 * 1024


class GuardedMemory:
    """Hands out poisoned memory between two guard bands, and keeps all of it until it is dropped itself."""

    def __init__(self) -> None:
        self._cupy = libraries.cupy()
        self._blocks: list[tuple[Array, int]] = []  # With the byte that fills their bands.

    def allocating(self, band: int = POISON) -> contextlib.AbstractContextManager[None]:
        """Serve this thread's allocations inside a `with` block, their bands filled with the byte `band`."""
        return self._cupy.cuda.using_allocator(functools.partial(self._allocate, band=band))

    def breaches(self) -> list[str]:
        """A description of each band that was written to. Waits for the current stream."""
        found = []
        for number, (block, band) in enumerate(self._blocks):
            sides = {"before": block[:BAND_BYTES].get()[::-1], "after": block[-BAND_BYTES:].get()}
            for side, outward in sides.items():
                if (changed := np.flatnonzero(outward != band)).size:
                    found.append(
                        f"guard band overwritten: {changed.size} bytes, from {changed[0]} to {changed[-1]} "
                        f"{side} allocation {number} ({block.size - 2 * BAND_BYTES} bytes)"
                    )
        return found

    def _allocate(self, nbytes: int, band: int) -> Any:
        total = nbytes + 2 * BAND_BYTES
        start = self._cupy.get_default_memory_pool().malloc(total)
        start.memset_async(band, total)
        if band != POISON:
            (start + BAND_BYTES).memset_async(POISON, nbytes)
        self._blocks.append((self._cupy.ndarray((total,), np.uint8, start), band))
        return start + BAND_BYTES

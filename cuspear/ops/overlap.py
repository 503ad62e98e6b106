"""The rule for `out=` in a vjp: it must lie apart from every input that the pullback will read."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from cuspear.dtypes import Array
from cuspear.runtime import memory

SEARCH_STEPS: Any = 10_000  # NumPy takes any count, though its annotations allow only -1 and 0.


def check_apart(caller: str, out: Array, held: Mapping[str, Array]) -> None:
    """Refuse an `out` that overlaps one of the adopted arrays `held`. Any of them may be None."""
    if out is None:
        return
    out = memory.adopt(out, f"{caller}: out")
    for name, array in held.items():
        if array is None or array.size == 0 or out.size == 0:
            continue
        # The bounded search tells interleaved views apart, such as two column ranges of one buffer.
        if np.may_share_memory(_footprint(out), _footprint(array), max_work=SEARCH_STEPS):
            raise ValueError(f"{caller}: out overlaps {name}, which the pullback will read")


def _footprint(array: Array) -> Array:
    """A NumPy array at the addresses of `array`, which may be a GPU's, so it must never be read."""
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}", "version": 3}
    return np.asarray(
        SimpleNamespace(__array_interface__={**layout, "data": (memory.address_of(array), True)})
    )

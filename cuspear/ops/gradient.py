"""What vjps share: the name in their errors, the inputs that they hold, and the gradients that they take."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

import numpy as np

from cuspear.dtypes import Array, compute_type
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import copy
from cuspear.runtime import memory

SEARCH_STEPS: Any = 10_000  # NumPy takes any count, though its annotations allow only -1 and 0.

P = ParamSpec("P")
T = TypeVar("T")


def taking_blame(vjp: Callable[P, T]) -> Callable[P, T]:
    """Decorate `op_vjp` so that the errors of `op`, which it calls, carry its own name."""
    forward = vjp.__name__.removesuffix("_vjp")

    @functools.wraps(vjp)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return vjp(*args, **kwargs)
        except (TypeError, ValueError) as error:
            caller, _, message = str(error).partition(": ")
            if caller == forward:
                error.args = (f"{vjp.__name__}: {message}",)
            raise

    return call


def hold(caller: str, out: Array, **inputs: Array) -> dict[str, Array]:
    """Adopt the inputs that a pullback will read, and refuse an `out` that overlaps one. Any may be None."""
    for name, x in inputs.items():
        if x is not None and not memory.is_on_gpu(x):
            inputs[name] = memory.adopt(x, f"{caller}: {name}")
    if out is not None and (written := memory.adopt(out, f"{caller}: out")).size:
        for name, x in inputs.items():
            # The bounded search tells interleaved views apart, such as two column ranges of one buffer.
            if x is not None and np.may_share_memory(
                _footprint(written), _footprint(x), max_work=SEARCH_STEPS
            ):
                raise ValueError(f"{caller}: out overlaps {name}, which the pullback will read")
    return inputs


def gradient_of(result: Result, name: str, dy: Array) -> Array:
    """`dy`, which must have the shape of `result`, in that one's type."""
    dy = memory.adopt(dy, name)
    if dy.shape == result.shape and dy.dtype == result.dtype:
        return dy
    checks.array(name, dy, result.shape)
    return copy(dy, dtype=result.dtype)


def final_gradient(caller: str, state: Array, data: Array, dstate: Array) -> Array:
    """A pullback's optional `dstate`, in the type that `data` is computed in."""
    if dstate is None:
        return None
    if state is None:
        raise ValueError(f"{caller}: dstate is the gradient of the final state, so the call needs a state")
    return gradient_of(Result(state.shape, compute_type(data.dtype)), f"{caller}: dstate", dstate)


def _footprint(array: Array) -> Array:
    """A NumPy array at the addresses of `array`, which may be a GPU's, so it must never be read."""
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}", "version": 3}
    data = (memory.address_of(array), True)
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": data}))

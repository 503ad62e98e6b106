"""The private op of optim.AdamW."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cuspear.adamw_layout import GRAD, PARAMETER, Settings
from cuspear.dtypes import Array
from cuspear.kernels.adamw import plan_adamw
from cuspear.ops import checks
from cuspear.ops.checks import Result, non_negative
from cuspear.ops.dispatch import Op
from cuspear.reference import adamw as reference
from cuspear.runtime import graphs, memory
from cuspear.runtime.devices import CPU


def adamw(
    parameters: Sequence[Array],
    grads: Mapping[str, Array],
    state: Array,
    step: Array,
    rate: Any,
    settings: Settings,
) -> Array:
    """Update the parameters, `state` and `step` in place. Returns the gradients' norm if it clips them.

    `rate` reaches the kernels in memory even if it is a number, so a new value needs no new plan.
    """
    arrays = {"state": state, "step": step, "rate": _rate_beside(state, rate)}
    for parameter, names in zip(parameters, settings.names, strict=True):
        arrays[PARAMETER + names[0]] = parameter
        arrays.update((GRAD + name, grads[name]) for name in names)
    return _op_for(settings.names)(arrays, settings=settings)


def _rate_beside(state: Array, rate: Any) -> Array:
    if not isinstance(rate, numbers.Real):
        return memory.adopt(rate, "AdamW.step: lr, unless it is a number,")
    host, device = np.array(non_negative("AdamW.step: lr", rate), state.dtype), memory.device_of(state)
    return host if device == CPU else graphs.upload_indices(host, device, "AdamW.step: lr")


def _check(
    state: Array, step: Array, rate: Array, settings: Settings, **tensors: Array
) -> tuple[Result | None]:
    """The optimiser has made `state` and `step` itself, and has checked the parameters."""
    checks.array("lr", rate, [1] * rate.ndim, [state.dtype])
    for names in settings.names:
        for name in names:
            checks.array(GRAD + name, tensors[GRAD + name], tensors[PARAMETER + names[0]].shape)
    return (None if settings.max_grad_norm is None else Result((), state.dtype),)


@functools.lru_cache(maxsize=256)
def _op_for(names: tuple[tuple[str, ...], ...]) -> Op:
    """Which arrays are updated in place depends on the model."""
    updates = ("state", "step", *(PARAMETER + first for first, *_ in names))
    return Op("AdamW.step", _check, reference.adamw, plan_adamw, updates=updates)

"""Recording a function's launches once, to replay them all at the host cost of one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cuspear.arrays import asarray
from cuspear.dtypes import Array
from cuspear.ops import checks
from cuspear.ops.dispatch import copy
from cuspear.runtime import memory
from cuspear.runtime.devices import CPU, resolve_device
from cuspear.runtime.graphs import Recording
from cuspear.state import State


class Graph:
    """What `capture` returns. Call it with arrays of the shapes and types that it was captured with."""

    def __init__(self, function: Callable[..., Any], examples: Sequence[Array], device: str) -> None:
        self._function = function  # Also keeps alive the weights and states that the launches point to.
        self._device = device
        self._inputs = [memory.zeros(example.shape, example.dtype, device) for example in examples]
        self._recording = None if device == CPU else Recording(lambda: function(*self._inputs), device)

    def __call__(self, *args: Any) -> Any:
        """Copy `args` in and replay on the current stream. The next replay overwrites the result."""
        if len(args) != len(self._inputs):
            raise TypeError(f"graph: it was captured with {len(self._inputs)} arguments, got {len(args)}")
        arrays = [self._checked(index, arg) for index, arg in enumerate(args)]
        if self._recording is None:
            return self._function(*arrays)
        for array, fixed in zip(arrays, self._inputs, strict=True):
            copy(array, out=fixed)
        self._recording.replay()
        return self._recording.result

    def _checked(self, index: int, arg: Any) -> Array:
        name, fixed = f"graph: argument {index}", self._inputs[index]
        array = _adopt(arg, name)
        if _is_host_indices(array) and fixed.dtype.kind in "iu":
            array = asarray(array, dtype=fixed.dtype, device=self._device)
        checks.array(name, array, fixed.shape, [fixed.dtype])
        if memory.device_of(array) != self._device:
            raise ValueError(f"{name} must be on {self._device}, got an array on {memory.device_of(array)}")
        return array


def capture(fn: Callable[..., Any], /, *args: Any, **bound: Any) -> Graph:
    """Record `fn(*args, **bound)` as a CUDA graph. Nothing is executed, so no state advances.

    `args` are arrays that each replay supplies anew; integer ones may come from the host, as lists too.
    `bound` is passed on by reference: a replay reads and writes its device arrays as they then are, while
    its host values are fixed now. The graph is on the device of those arrays, or on the default device if
    there are none. On the CPU a replay simply calls `fn`.
    """
    if not callable(fn):
        raise TypeError(f"capture: fn must be a function or a layer, got {type(fn).__name__}")
    examples = [_adopt(arg, f"capture: argument {index}") for index, arg in enumerate(args)]
    arrays = list(examples)
    for name, value in bound.items():
        if isinstance(value, State):
            arrays += value.arrays()
        elif memory.is_array(value):
            arrays.append(memory.adopt(value, f"capture: {name}"))
    devices = sorted({memory.device_of(array) for array in arrays if not _is_host_indices(array)})
    if len(devices) > 1:
        raise ValueError(f"capture: arrays must share a device, got {' and '.join(devices)}; see cs.asarray")
    device = devices[0] if devices else CPU if arrays else resolve_device(None)
    return Graph(functools.partial(fn, **bound), examples, device)


def _adopt(arg: Any, name: str) -> Array:
    if isinstance(arg, State):
        raise TypeError(f"{name} is a State, which is updated in place: give it to capture by keyword")
    array = memory.adopt_indices(arg, name)
    if not memory.is_array(arg):
        checks.indices(name, array, None)
    return array


def _is_host_indices(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "iu"

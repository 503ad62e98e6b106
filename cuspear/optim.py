"""Optimisers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cuspear.adamw_layout import Settings, state_starts
from cuspear.arrays import asarray
from cuspear.dtypes import F32, F64, FLOATS, I32, Array
from cuspear.nn.layer import Layer
from cuspear.nn.loading import check_names
from cuspear.nn.parameters import Tensors
from cuspear.ops import checks
from cuspear.ops.adamw import adamw, non_negative
from cuspear.ops.dispatch import copy
from cuspear.runtime import memory
from cuspear.runtime.tensor import Tensor

__all__ = ["AdamW"]


class AdamW:
    """Adam with decoupled weight decay for the floating parameters of a layer, as PyTorch defines it.

    It keeps a float32 master and two moments of each parameter. Parameters of fewer than two axes do not
    decay. An array that has several names is one parameter, whose gradient is the sum of theirs. A weight
    that is written between steps, by `load_state_dict` say, takes the place of its master.

    With `max_grad_norm`, all gradients are scaled down together to that norm if theirs is larger, and a step
    whose norm is not finite changes nothing.
    """

    def __init__(
        self,
        model: Layer,
        lr: float,
        *,
        betas: Sequence[float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        max_grad_norm: float | None = None,
    ) -> None:
        with checks.blaming("AdamW"):
            if not isinstance(model, Layer):
                raise TypeError(f"model must be a Layer, got {type(model).__name__}")
            self._model, self._places = model, _places(model)
            names, self._parameters = _distinct_parameters(model)
            self._settings = Settings(
                names,
                _checked_betas(betas),
                _positive("eps", eps),
                non_negative("weight_decay", weight_decay),
                None if max_grad_norm is None else _positive("max_grad_norm", max_grad_norm),
            )
            self._lr = non_negative("lr", lr)
        self._names = dict.fromkeys(itertools.chain(*names))
        self._state = _AdamWState(self._parameters, [first for first, *_ in names])
        self._rate = asarray(self._lr, dtype=self._state.dtype, device=self._state.device)

    @property
    def lr(self) -> float:
        """The rate of a step that is given none. Graphs that are already captured follow a new value."""
        return self._lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self._lr = non_negative("AdamW: lr", lr)
        copy(asarray(self._lr, dtype=self._state.dtype, device=self._state.device), out=self._rate)

    def step(self, grads: Mapping[str, Array], *, lr: Any = None) -> Array:
        """Update the model in place from gradients keyed like its `state_dict()`, which are left as they are.

        `lr`, for this step alone, is a number or a float32 array of one element on the model's device.
        With `max_grad_norm` the result is the norm before clipping, an array with no axes; else it is None.
        """
        with checks.blaming("AdamW.step"):
            if not isinstance(grads, Mapping):
                raise TypeError(f"grads must be a dict of arrays by name, got {type(grads).__name__}")
            if grads.keys() != self._names.keys():
                check_names(self._names, grads)
            if _places(self._model) != self._places:
                raise ValueError("the model's arrays have been replaced, by `to` or a copy; make a new AdamW")
        state, rate = self._state, self._rate if lr is None else lr
        return adamw(self._parameters, grads, state.whole, state.step, rate, self._settings)

    def state_dict(self) -> Tensors:
        """Live views of `step`, and of `master.NAME`, `first_moment.NAME` and `second_moment.NAME`."""
        return self._state.state_dict()

    def load_state_dict(self, tensors: Mapping[str, Array], *, prefix: str = "", strict: bool = True) -> None:
        """As for layers. The model's weights, and settings such as `lr`, are not part of the state."""
        self._state.load_state_dict(tensors, prefix=prefix, strict=strict)

    def __repr__(self) -> str:
        settings = {"lr": self._lr, **self._settings._asdict()}
        del settings["names"]
        return f"AdamW({', '.join(f'{name}={value!r}' for name, value in settings.items())})"


class _AdamWState(Layer):
    """One array for the kernels, and named views of it, which are saved and loaded as a layer's are."""

    def __init__(self, parameters: Sequence[Array], names: Sequence[str]) -> None:
        self.dtype = F64 if any(parameter.dtype == F64 for parameter in parameters) else F32
        self.device = memory.device_of(parameters[0])
        *starts, length = state_starts(parameter.size for parameter in parameters)
        self._whole = memory.zeros((3, length), self.dtype, self.device)
        self.step = memory.zeros((), I32, self.device)
        self.master, self.first_moment, self.second_moment = (
            {
                name: row[start : start + parameter.size].reshape(parameter.shape)
                for name, parameter, start in zip(names, parameters, starts, strict=True)
            }
            for row in self._whole
        )
        for parameter, master in zip(parameters, self.master.values(), strict=True):
            copy(parameter, out=master)

    @property
    def whole(self) -> Array:
        return self._whole


def _places(model: Layer) -> list[int]:
    return [memory.address_of(memory.adopt(view, name)) for name, view in model.state_dict().items()]


def _distinct_parameters(model: Layer) -> tuple[tuple[tuple[str, ...], ...], list[Array]]:
    """The names of each floating array of the model, and those arrays."""
    views = {name: memory.adopt(view, name) for name, view in model.state_dict().items()}
    names: dict[tuple[Any, ...], list[str]] = {}
    for name, view in views.items():
        if view.dtype in FLOATS:
            checks.writable(name, view)
            names.setdefault((memory.address_of(view), view.shape, view.strides, view.dtype), []).append(name)
    parameters = {first: views[first] for first, *_ in names.values()}
    if not parameters:
        raise ValueError(f"model must have a floating parameter, but this {type(model).__name__} has none")
    if len(devices := sorted(set(map(memory.device_of, parameters.values())))) > 1:
        raise ValueError(f"the parameters must share a device, got {' and '.join(devices)}; see Layer.to")
    _check_apart(parameters)
    return tuple(map(tuple, names.values())), list(parameters.values())


def _check_apart(parameters: Tensors) -> None:
    """Two views with gaps, such as sets of columns, may interleave. One without gaps owns its whole span."""
    spans = []
    for name, view in parameters.items():
        address = memory.address_of(view)
        low, high = Tensor.of(view, 0, address).span
        if view.size:
            spans.append((address + low, address + high, high - low == view.nbytes, name))
    for (_, end, is_dense, name), (start, _, next_is_dense, other) in itertools.pairwise(sorted(spans)):
        if start < end and (is_dense or next_is_dense):
            raise ValueError(f"{name} and {other} share memory; tied parameters must be the very same view")


def _checked_betas(betas: Sequence[float]) -> tuple[float, float]:
    if not np.iterable(betas) or len(betas) != 2:
        raise TypeError(f"betas must be two numbers, got {betas!r}")
    first, second = (non_negative("each of betas", beta) for beta in betas)
    if max(first, second) >= 1:
        raise ValueError(f"each of betas must be below 1, got {betas!r}")
    return first, second


def _positive(name: str, value: Any) -> float:
    if not np.float32(checks.scalar(name, value)) > 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return float(value)

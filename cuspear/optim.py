"""Optimisers."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuspear.adamw_layout import Settings, state_starts
from cuspear.arrays import asarray
from cuspear.dtypes import F32, F64, FLOATS, I32, Array, DType, Shape
from cuspear.nn.layer import Layer
from cuspear.nn.loading import check_names, check_tensors, load_into
from cuspear.nn.parameters import Tensors, prefixed
from cuspear.ops import checks
from cuspear.ops.adamw import adamw
from cuspear.ops.dispatch import copy
from cuspear.runtime import memory
from cuspear.runtime.tensor import Tensor

__all__ = ["AdamW"]

_KINDS = ("master", "first_moment", "second_moment")  # The rows of the state.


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
            self._model, self._bound = model, _bound_to(model)
            self._settings = Settings(
                self._bound.names,
                _checked_betas(betas),
                _positive("eps", eps),
                checks.non_negative("weight_decay", weight_decay),
                None if max_grad_norm is None else _positive("max_grad_norm", max_grad_norm),
            )
            self._lr = checks.non_negative("lr", lr)
        parameters = self._bound.parameters
        self._names, self._layout = (
            dict.fromkeys(itertools.chain(*self._settings.names)),
            self._bound.layout(),
        )
        dtype = F64 if any(parameter.dtype == F64 for parameter in parameters) else F32
        device = memory.device_of(parameters[0])
        self._state = memory.zeros((3, state_starts(p.size for p in parameters)[-1]), dtype, device)
        self._step = memory.zeros((), I32, device)
        self._rate = asarray(self._lr, dtype=dtype, device=device)
        for parameter, master in zip(parameters, self._views(self._state[0]).values(), strict=True):
            copy(parameter, out=master)

    @property
    def lr(self) -> float:
        """The rate of a step that is given none. Graphs that are already captured follow a new value."""
        return self._lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self._lr = checks.non_negative("AdamW: lr", lr)
        copy(asarray(self._lr, dtype=self._rate.dtype, device=memory.device_of(self._rate)), out=self._rate)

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
            if _places(self._model) != self._bound.places:
                self._follow_the_model()
        rate = self._rate if lr is None else lr
        return adamw(self._bound.parameters, grads, self._state, self._step, rate, self._settings)

    def state_dict(self) -> Tensors:
        """Live views of `step`, and of `master.NAME`, `first_moment.NAME` and `second_moment.NAME`."""
        tensors = {"step": self._step}
        for kind, row in zip(_KINDS, self._state, strict=True):
            tensors |= prefixed(kind, self._views(row))
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Array], *, prefix: str = "", strict: bool = True) -> None:
        """As for layers. The model's weights, and settings such as `lr`, are not part of the state."""
        with checks.blaming("AdamW.load_state_dict"):
            check_tensors(tensors, prefix)
            load_into(self.state_dict(), tensors, prefix, strict)

    def __repr__(self) -> str:
        settings = {"lr": self._lr, **self._settings._asdict()}
        del settings["names"]
        return f"AdamW({', '.join(f'{name}={value!r}' for name, value in settings.items())})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a view no longer shares the model's memory, so a copy finds its parameters anew."""
        return vars(self) | {"_bound": _Bound([], (), [])}

    def _trains(self, model: Layer) -> bool:
        """Whether this was made for `model` or for a part of it."""
        return set(_places(self._model)) <= set(_places(model))

    def _follow_the_model(self) -> None:
        bound = _bound_to(self._model)
        if bound.layout() != self._layout:
            raise ValueError(
                "the model's arrays have been replaced by ones of another name, shape, type or device, "
                "as `to` does; make a new AdamW"
            )
        self._bound = bound

    def _views(self, row: Array) -> Tensors:
        """Each parameter's part of a row of the state, under its first name."""
        starts = state_starts(math.prod(shape) for _, shape, *_ in self._layout)
        return {
            names[0]: row[start : start + math.prod(shape)].reshape(shape)
            for (names, shape, *_), start in zip(self._layout, starts, strict=False)
        }


class _Bound(NamedTuple):
    """The arrays of a model, as they were when it was last looked at."""

    places: list[int]  # The address of everything in its `state_dict`.
    names: tuple[tuple[str, ...], ...]  # Those of each distinct floating array.
    parameters: list[Array]

    def layout(self) -> list[tuple[tuple[str, ...], Shape, DType, str]]:
        pairs = zip(self.names, self.parameters, strict=True)
        return [(names, x.shape, x.dtype, memory.device_of(x)) for names, x in pairs]


def _places(model: Layer) -> list[int]:
    return [memory.address_of(memory.adopt(view, name)) for name, view in model.state_dict().items()]


def _bound_to(model: Layer) -> _Bound:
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
    return _Bound(_places(model), tuple(map(tuple, names.values())), list(parameters.values()))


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
    first, second = (checks.non_negative("each of betas", beta) for beta in betas)
    if max(first, second) >= 1:
        raise ValueError(f"each of betas must be below 1, got {betas!r}")
    return first, second


def _positive(name: str, value: Any) -> float:
    if not np.float32(checks.scalar(name, value)) > 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return float(value)

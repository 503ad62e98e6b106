"""The base class of layers: finding, loading, moving and showing their parameters."""

import textwrap
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from cuspear.arrays import asarray, float_type
from cuspear.display import html_table
from cuspear.dtypes import BF16, FLOATS, Array, DType, compute_type
from cuspear.nn.loading import check_tensors, load_into
from cuspear.nn.parameters import Packed, Tensors
from cuspear.ops import checks
from cuspear.runtime import memory
from cuspear.runtime.devices import resolve_device


class _Parameter(NamedTuple):
    views: Tensors  # By their names in `state_dict`.
    array: Array
    stays_float32: bool


class Layer:
    """A function with parameters. A subclass sets attributes and defines `__call__`, and `vjp` to train.

    | an attribute that is      | appears in `state_dict` as            |
    |---------------------------|---------------------------------------|
    | an array                  | `attribute`                           |
    | a Layer                   | `attribute.name`, for each of its own |
    | a list or a dict of those | `attribute.0`, `attribute.key`        |
    | a Packed                  | the names of its slices               |

    An array whose attribute starts with an underscore is a constant: it follows the layer to another device,
    keeps its type and is not in `state_dict`.

    `vjp(x)` returns `(y, pullback)`, and `pullback(dy)` returns `(dx, grads)` keyed like `state_dict()`.
    """

    # The attributes that `to(dtype=...)` leaves in float32 beside 16-bit data.
    float32_parameters: ClassVar[tuple[str, ...]] = ()

    # These two are cached properties so that a subclass may also assign them.
    @cached_property
    def dtype(self) -> DType:
        """The type of the parameters, and so of the data."""
        types = (p.array.dtype for p in self._parameters() if p.views and not p.stays_float32)
        return next((dtype for dtype in types if dtype in FLOATS), BF16)

    @cached_property
    def device(self) -> str:
        """Where the parameters are: "cpu" or "cuda:N"."""
        return next((memory.device_of(p.array) for p in self._parameters()), None) or resolve_device(None)

    def state_dict(self) -> Tensors:
        """Live views of the parameters, by name: writing to one changes the layer."""
        return {name: view for parameter in self._parameters() for name, view in parameter.views.items()}

    def load_state_dict(self, tensors: Mapping[str, Array], *, prefix: str = "", strict: bool = True) -> None:
        """Convert arrays of any device and write them into the parameters. Nothing changes if one is refused.

        Names that do not start with `prefix` are ignored; with `strict=False`, missing and extra ones too.
        """
        with checks.blaming(f"{type(self).__name__}.load_state_dict"):
            check_tensors(tensors, prefix)
            load_into(self.state_dict(), self._respelled(tensors, prefix), prefix, strict)

    def to(self, device: str | None = None, dtype: Any = None) -> Self:
        """Move or convert the parameters and return this layer. None keeps what is there.

        Views that were made before keep the old arrays. Earlier graphs must be captured again.
        """
        changes: dict[str, Any] = {}
        with checks.blaming(f"{type(self).__name__}.to"):
            if device is not None:
                changes["device"] = device = resolve_device(device)
            if dtype is not None:
                changes["dtype"] = dtype = float_type(dtype)
        # All are converted before any is replaced, and an array that two layers share stays shared.
        parameters = {id(parameter.array): parameter for parameter in self._parameters()}
        converted = {key: _converted(parameter, device, dtype) for key, parameter in parameters.items()}
        _replace(self, converted, changes)
        return self

    def __repr__(self) -> str:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        shown = {name: value for name, value in public.items() if isinstance(value, int | float | str)}
        if any(self._parameters()):
            shown.pop("device", None)  # Shown last, whenever it was set.
            shown |= {"dtype": np.dtype(self.dtype).name, "device": self.device}
        lines = [f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"]
        for name, value in _leaves(public, ""):
            if isinstance(value, Layer):
                lines.append(textwrap.indent(f"{name}: {value!r}", "  "))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        views = self.state_dict().items()
        rows = ([name, list(view.shape), np.dtype(view.dtype).name, f"{view.size:,}"] for name, view in views)
        distinct = {id(parameter.array): parameter for parameter in self._parameters()}.values()
        count = sum(view.size for parameter in distinct for view in parameter.views.values())
        title = repr(self).partition("\n")[0]
        return html_table(["name", "shape", "type"], ["size"], rows, f"{title}: {count:,} parameters")

    def _respelled(self, tensors: Mapping[str, Array], prefix: str) -> Mapping[str, Array]:
        """`tensors` under the names of `state_dict`. A layer with other published names overrides this."""
        for path, value in _leaves(vars(self), ""):
            if isinstance(value, Layer):
                tensors = value._respelled(tensors, f"{prefix}{path}.")
        return tensors

    def _parameters(self, prefix: str = "") -> Iterator[_Parameter]:
        for path, value in _leaves(vars(self), ""):
            stays_float32 = path.partition(".")[0] in self.float32_parameters
            if isinstance(value, Layer):
                yield from value._parameters(f"{prefix}{path}.")
            elif isinstance(value, Packed):
                views = {prefix + name: view for name, view in value.split(value.array).items()}
                yield _Parameter(views, value.array, stays_float32)
            elif memory.is_array(value):
                yield _Parameter({} if path.startswith("_") else {prefix + path: value}, value, stays_float32)


def _leaves(container: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """What nested dicts, lists and tuples hold, with dotted paths."""
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, dict | list) or type(value) is tuple:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _replace(value: Any, arrays: dict[int, Array], changes: dict[str, Any]) -> Any:
    """`value` with each array swapped for the one under its id, and `changes` set on each layer."""
    if isinstance(value, Layer | Packed):
        _replace(vars(value), arrays, changes)
        vars(value).update(changes if isinstance(value, Layer) else {})
    elif isinstance(value, dict):
        value.update({key: _replace(item, arrays, changes) for key, item in value.items()})
    elif isinstance(value, list):
        value[:] = [_replace(item, arrays, changes) for item in value]
    elif type(value) is tuple:
        return tuple(_replace(item, arrays, changes) for item in value)
    return arrays.get(id(value), value)


def _converted(parameter: _Parameter, device: str | None, dtype: DType | None) -> Array:
    array = memory.adopt(parameter.array, "a parameter")
    if dtype is None or not parameter.views or array.dtype not in FLOATS:
        dtype = array.dtype
    elif parameter.stays_float32:
        dtype = compute_type(dtype)
    return asarray(array, dtype=dtype, device=device or memory.device_of(array))

"""What a sequence mixer remembers from one call to the next."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from cuspear.dtypes import Array
from cuspear.ops import checks
from cuspear.ops.dispatch import copy
from cuspear.runtime import memory


class State:
    """A bundle of arrays with a row per sequence, which calls read and update in place.

    Each keyword becomes an attribute, and is an array, a State or a list of those. A row of zeros is a
    sequence that has not started.
    """

    def __init__(self, **fields: Any) -> None:
        for name, value in fields.items():
            if hasattr(State, name):
                raise ValueError(f"State: a field cannot be called {name}, which is a method")
            setattr(self, name, _adopted(value, f"State: {name}"))
        shapes = [array.shape for array in self.arrays()]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"State: needs arrays with the same number of rows, got shapes {shapes}")

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __len__(self) -> int:
        """The number of rows."""
        return len(next(self.arrays()))

    def __getitem__(self, rows: slice) -> "State":
        """A view of some rows: updating it updates this state."""
        if not isinstance(rows, slice):
            raise TypeError(f"a State takes a slice of rows, such as state[2:3], got {rows!r}")
        return _mapped(self, lambda array: array[rows])

    def __repr__(self) -> str:
        return f"State({', '.join(f'{name}={_describe(value)}' for name, value in vars(self).items())})"

    def arrays(self) -> Iterator[Array]:
        """Every array, those of nested states included."""
        return _arrays(list(vars(self).values()))

    def copy(self) -> "State":
        """An independent state with the same values."""
        return _mapped(self, copy)

    def reset(self, rows: Iterable[int] | None = None) -> None:
        """Start the sequences in a list of rows afresh, or all of them."""
        with checks.blaming("State.reset"):
            parts = [slice(None)] if rows is None else self._row_slices(rows)
            for array in self.arrays():
                checks.writable("the state", array)
        for array in self.arrays():
            zero = memory.zeros((1,), array.dtype, memory.device_of(array))
            for part in parts:
                copy(np.broadcast_to(zero, array[part].shape), out=array[part])

    def _row_slices(self, rows: Iterable[int]) -> list[slice]:
        if not np.iterable(rows):
            raise TypeError(f"rows must be a list of integers, got {rows!r}")
        indices = [checks.count("each of rows", row, minimum=0) for row in rows]
        if indices and max(indices) >= len(self):
            raise ValueError(f"each of rows must be below {len(self)}, got {max(indices)}")
        return [slice(row, row + 1) for row in indices]


def _adopted(value: Any, name: str) -> Any:
    if isinstance(value, list | tuple):
        return [_adopted(item, name) for item in value]
    return value if isinstance(value, State) else memory.adopt(value, name)


def _arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, State):
        yield from value.arrays()
    elif isinstance(value, list):
        for item in value:
            yield from _arrays(item)
    else:
        yield value


def _mapped(value: Any, function: Callable[[Array], Array]) -> Any:
    if isinstance(value, State):
        return State(**{name: _mapped(field, function) for name, field in vars(value).items()})
    return [_mapped(item, function) for item in value] if isinstance(value, list) else function(value)


def _describe(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, State):
        return repr(value)
    return f"{value.dtype}{list(value.shape)} on {memory.device_of(value)}"

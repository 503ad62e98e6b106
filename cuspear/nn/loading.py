"""Writing named tensors into live arrays: all of them, or none."""

from collections.abc import Iterable, Mapping
from typing import Any

from cuspear.arrays import asarray
from cuspear.dtypes import FLOATS, Array
from cuspear.nn.parameters import Tensors
from cuspear.ops import checks
from cuspear.ops.dispatch import copy
from cuspear.runtime import memory

_NAMES_SHOWN = 8  # In an error; a checkpoint with the wrong prefix has hundreds.


def check_tensors(tensors: Mapping[str, Array], prefix: str) -> None:
    """The arguments of a `load_state_dict`."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict of arrays by name, got {type(tensors).__name__}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    if strays := [name for name in tensors if not isinstance(name, str)]:
        raise TypeError(f"each name in tensors must be a string, got {strays[0]!r}")


def check_names(expected: Iterable[str], given: Iterable[str]) -> None:
    expected, given = set(expected), set(given)
    faults = {"missing": sorted(expected - given), "unexpected": sorted(map(str, given - expected))}
    if reports := [f"{fault} tensors {_listing(names)}" for fault, names in faults.items() if names]:
        raise ValueError("; ".join(reports))


def load_into(views: Tensors, tensors: Mapping[str, Array], prefix: str, strict: bool) -> None:
    """Each view gets the tensor that has its name after `prefix`. All are converted before any is written."""
    targets = {prefix + name: view for name, view in views.items()}
    if strict:
        check_names(targets, (name for name in tensors if name.startswith(prefix)))
    staged = {name: _staged(name, tensors[name], view) for name, view in targets.items() if name in tensors}
    for name, value in staged.items():
        copy(value, out=targets[name])


def renamed(tensors: Mapping[str, Array], ours: Mapping[str, str]) -> Tensors:
    """`tensors` under the names that `ours` maps theirs to. One that is there under both keeps both."""
    return {name if ours.get(name) in tensors else ours.get(name, name): x for name, x in tensors.items()}


def _staged(name: str, value: Any, target: Array) -> Array:
    """`value` in the type and on the device of `target`, and in memory of its own: it may be a parameter."""
    source = memory.adopt(value, name)
    checks.array(name, source, target.shape, FLOATS if target.dtype in FLOATS else [target.dtype])
    checks.writable(name, target)
    staged = asarray(source, dtype=target.dtype, device=memory.device_of(target))
    return copy(staged) if staged is source else staged


def _listing(names: list[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + rest

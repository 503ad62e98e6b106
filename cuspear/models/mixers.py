"""Describing a language model's sequence mixers: by name, by class, and in config.json."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cuspear.models.config import Config
from cuspear.nn import KDA, Attention, GatedDeltaNet, Layer, Phalanx
from cuspear.ops import checks

BUILT_IN: dict[str, type[Layer]] = {
    "phalanx": Phalanx,
    "kda": KDA,
    "gated_deltanet": GatedDeltaNet,
    "attention": Attention,
}
_NAMES = {kind: name for name, kind in BUILT_IN.items()}
_HEAD_DIMS = (128, 64, 32, 16, 8, 4, 2, 1)  # Without `heads`, the first that divides the width.
_SET_BY_THE_MODEL = ("dim", "dtype", "device", "rng")


class Mixer(NamedTuple):
    """Built as `kind(dim, dtype=..., device=..., rng=..., **options)`."""

    kind: Any
    options: dict[str, Any]

    @classmethod
    def parse(cls, entry: Any, dim: int, heads: int | None) -> "Mixer":
        """From an entry of `layers`. Only a mixer that is given by name has its heads filled in."""
        kind, options = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, {})
        if not (isinstance(kind, str) or _is_layer_class(kind)) or not isinstance(options, Mapping):
            raise TypeError(
                f"must be a name, (name, options) or (a Layer class, options), got {entry!r:.120}"
            )
        if taken := [name for name in _SET_BY_THE_MODEL if name in options]:
            raise ValueError(f"{taken[0]} comes from the model, so it cannot be among a mixer's options")
        if not isinstance(kind, str):
            return cls(kind, dict(options))
        checks.choice("a mixer's name", kind, list(BUILT_IN))
        return cls(BUILT_IN[kind], dict(options) if kind == "phalanx" else _with_heads(options, dim, heads))

    @classmethod
    def from_config(cls, entry: Config, classes: Mapping[str, type[Layer]]) -> "Mixer":
        """A name in the file only ever picks among the built-in mixers and `classes`."""
        options = dict(entry.section("options").values)
        if "class" not in entry:
            entry.get("mixer")  # There is no default.
            return cls(BUILT_IN[entry.choice("mixer", *BUILT_IN)], options)
        name = entry.get("class")
        if not isinstance(name, str) or name not in classes:
            raise ValueError(
                f"{entry.where}class is {name!r}, which is not built in: pass it in mixers=[...]"
            )
        return cls(classes[name], options)

    def to_config(self) -> dict[str, Any]:
        options = {}
        for name, value in self.options.items():
            with checks.blaming(f"the option {name} of {self.kind.__name__}"):
                options[name] = _as_json(value)
        named = {"mixer": _NAMES[self.kind]} if self.kind in _NAMES else {"class": self.kind.__name__}
        return {**named, "options": options}


def classes_by_name(classes: Iterable[Any]) -> dict[str, type[Layer]]:
    """A checkpoint knows a user's class by its name alone, so two cannot share one."""
    if not isinstance(classes, Iterable) or not all(map(_is_layer_class, given := list(classes))):
        raise TypeError(f"mixers must be a list of Layer classes, got {classes!r:.120}")
    named: dict[str, type[Layer]] = {}
    for kind in given:
        if named.setdefault(kind.__name__, kind) is not kind:
            raise ValueError(f"two different mixer classes are called {kind.__name__}; rename one")
    return named


def _is_layer_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Layer)


def _with_heads(options: Mapping[str, Any], dim: int, heads: int | None) -> dict[str, Any]:
    """Whichever of heads and head_dim is missing makes their product dim."""
    heads, head_dim = options.get("heads") if "heads" in options else heads, options.get("head_dim")
    if heads is None:
        head_dim = next(n for n in _HEAD_DIMS if dim % n == 0) if head_dim is None else head_dim
        heads = max(dim // checks.count("head_dim", head_dim), 1)
    elif head_dim is None:
        if dim % checks.count("heads", heads):
            raise ValueError(f"heads must divide dim, {dim}, unless head_dim is given, got {heads}")
        head_dim = dim // heads
    return {**options, "heads": heads, "head_dim": head_dim}


def _as_json(value: Any) -> Any:
    """Only what comes back from JSON unchanged, but that a tuple becomes a list."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json(item) for key, item in value.items()}
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise TypeError(
        f"only finite numbers, strings, None, lists and dicts by name are saved, got {value!r:.80}"
    )

"""Reading a checkpoint's settings, with errors that name the key."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cuspear.ops import checks


@dataclass(frozen=True)
class Config:
    """A JSON object. A key that is absent or null takes its default; with no default, that is an error."""

    values: Mapping[str, Any]
    where: str = "config.json: "  # What precedes a key in a message.

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping):
            raise ValueError(f"{self.where.rstrip('.: ')} must be a JSON object, got {self.values!r:.80}")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self and default is None:
            raise ValueError(f"{self.where}{key} is missing")
        return self.values[key] if key in self else default

    def section(self, key: str) -> "Config":
        """The object under `key`, or an empty one."""
        return Config(self.get(key, {}), f"{self.where}{key}.")

    def count(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        return self._count(key, self.get(key, default), minimum)

    def counts(self, key: str, default: Sequence[int] | None = None, *, minimum: int = 1) -> tuple[int, ...]:
        values = self.get(key, default)
        if not isinstance(values, list | tuple):
            raise ValueError(f"{self.where}{key} must be a list of integers, got {values!r}")
        return tuple(self._count(key, value, minimum) for value in values)

    def number(self, key: str, default: float | None = None) -> float:
        """A positive real number."""
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"{self.where}{key} must be a positive number, got {value!r}")
        return checks.scalar(self.where + key, value)

    def per_channel(
        self, key: str, default: Sequence[float], *, above: float = -math.inf
    ) -> tuple[float, ...]:
        """A finite number for each of red, green and blue, or one for all."""
        values = self.get(key, default)
        if not isinstance(values, list | tuple):
            values = [values] * 3
        if len(values) != 3 or not all(type(x) in (int, float) and above < x < math.inf for x in values):
            limit = f" above {above}" if math.isfinite(above) else ""
            raise ValueError(f"{self.where}{key} must be a number{limit} or three, got {self.get(key)!r}")
        return tuple(values)

    def choice(self, key: str, *supported: Any) -> Any:
        """One of the values that are supported. The first is the default."""
        value = self.values[key] if key in self else supported[0]
        if value not in supported:
            listing = " or ".join(map(repr, supported))
            raise ValueError(f"{self.where}{key} = {value!r} is not supported; it must be {listing}")
        return value

    def _count(self, key: str, value: Any, minimum: int) -> int:
        if isinstance(value, bool) or not isinstance(value, int):
            raise ValueError(f"{self.where}{key} must be an integer, got {value!r}")
        return checks.count(self.where + key, value, minimum)

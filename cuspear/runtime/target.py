"""What a plan may know about the card, and the per-thread settings that narrow it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from cuspear.runtime.devices import DeviceInfo
from cuspear.runtime.libraries import CudaUnavailableError

HOPPER, PORTABLE = "hopper", "portable"
HOPPER_ARCH = "sm_90a"
SHARED_BYTES = {HOPPER: 232_448, PORTABLE: 99 * 1024}


@dataclass(frozen=True)
class Target:
    """The card as a plan sees it. The defaults describe an H100."""

    arch: str = HOPPER_ARCH
    backend: str = HOPPER
    sm_count: int = 132
    # Plan choices that a tuning sweep pins, such as {"gemm": a tile}.
    pinned: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one block may use."""
        return SHARED_BYTES[self.backend]


class _Settings(threading.local):
    backend: str | None = None
    sm_count: int | None = None
    pinned: tuple[tuple[str, Any], ...] = ()


_settings = _Settings()
# The dict behind os.environ, whose own `get` raises and catches two errors when a variable is unset.
_environment, _BACKEND_KEY = vars(os.environ)["_data"], os.environ.encodekey("CUSPEAR_BACKEND")


@contextlib.contextmanager
def setting(holder: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of a `with` block."""
    previous = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, previous)


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Force this thread's GPU calls onto the "portable" or the "hopper" kernels inside a `with` block."""
    return setting(_settings, "backend", _known_backend(name, "backend"))


def planned_for(sm_count: int | None) -> contextlib.AbstractContextManager[None]:
    """Plan as if the card had `sm_count` SMs, so that small inputs make persistent loops wrap."""
    return setting(_settings, "sm_count", sm_count)


def pinned(**choices: Any) -> contextlib.AbstractContextManager[None]:
    """Override choices that plans would make, to time the alternatives. The values must be hashable."""
    return setting(_settings, "pinned", tuple(choices.items()))


def with_pinned_choices(target: Target) -> Target:
    """`target` with the choices that this thread has pinned since it was made."""
    return replace(target, pinned={**target.pinned, **dict(_settings.pinned)})


def settings_key() -> tuple[Any, ...]:
    """Everything but the card that decides `current_target`."""
    return _settings.backend or _environment.get(_BACKEND_KEY), _settings.sm_count, _settings.pinned


def backends(arch: str) -> tuple[str, ...]:
    """The back ends that an architecture can run, the default first."""
    return (HOPPER, PORTABLE) if arch == HOPPER_ARCH else (PORTABLE,)


def current_target(card: DeviceInfo) -> Target:
    """The target of this thread's calls on `card`."""
    if card.compute_capability < (8, 0):
        raise CudaUnavailableError(f"cuspear needs a GPU of sm_80 or newer; {card.name} is {card.arch}")
    forced = _settings.backend or os.environ.get("CUSPEAR_BACKEND")
    name = _known_backend(forced, "CUSPEAR_BACKEND") if forced else backends(card.arch)[0]
    if name not in backends(card.arch):
        raise ValueError(f'backend "{name}" needs an {HOPPER_ARCH} GPU; {card.name} is {card.arch}')
    return Target(card.arch, name, _settings.sm_count or card.sm_count, dict(_settings.pinned))


def _known_backend(name: str, source: str) -> str:
    if name not in (HOPPER, PORTABLE):
        raise ValueError(f'{source} must be "{HOPPER}" or "{PORTABLE}", got {name!r}')
    return name

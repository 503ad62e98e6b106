"""Where AdamW keeps each parameter's state, and the settings that its reference and its kernels share."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

LINE = 32  # Each parameter's state starts on a multiple of this many elements: a cache line.
GRAD = "the gradient of "  # Before a name, it keys that gradient among the op's arrays.
PARAMETER = "the parameter "


class Settings(NamedTuple):
    # For each parameter, its names. It has several if it is tied, and then their gradients add up.
    names: tuple[tuple[str, ...], ...]
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    max_grad_norm: float | None

    def unpack(self, tensors: Mapping[str, Any]) -> list[tuple[Any, list[Any], int]]:
        """From an op's arrays, each parameter with its gradients and the start of its state."""
        parameters = [tensors[PARAMETER + names[0]] for names in self.names]
        grads = ([tensors[GRAD + name] for name in names] for names in self.names)
        return list(zip(parameters, grads, state_starts(p.size for p in parameters)[:-1], strict=True))

    def decay_of(self, parameter: Any) -> float:
        """Norms, biases and other vectors do not decay."""
        return self.weight_decay if parameter.ndim > 1 else 0.0


def state_starts(sizes: Iterable[int]) -> list[int]:
    """Where the state of each parameter starts, and lastly the length of the whole."""
    return list(itertools.accumulate((size + -size % LINE for size in sizes), initial=0))

"""The base class of whole networks."""

import inspect
from typing import Any, ClassVar, Self

from cuspear.arrays import asarray, float_type
from cuspear.dtypes import BF16, Array
from cuspear.models.checkpoint import Checkpoint, Source
from cuspear.models.config import Config
from cuspear.nn.layer import Layer
from cuspear.nn.parameters import drawing, nothing_drawn, repeated_draws
from cuspear.ops import checks
from cuspear.ops.dispatch import copy
from cuspear.runtime.devices import resolve_device


class Model(Layer):
    """A layer that can be loaded from a checkpoint.

    A subclass takes its sizes, `dtype`, `device` and `rng` as arguments, draws its parameters with
    `nn.parameters.uniform`, and defines `_arguments`.
    """

    # What may precede the names of `state_dict` in a checkpoint.
    prefixes: ClassVar[tuple[str, ...]] = ("",)

    _checkpoint: Checkpoint | None = None  # For side files, which are read when they are first needed.

    @classmethod
    def from_pretrained(
        cls, folder_or_hub_id: Source, *, dtype: Any = BF16, device: str | None = None, **options: Any
    ) -> Self:
        """Load config.json and the safetensors weights of a folder or a Hugging Face id.

        Tensors that the model has no use for are not read, and shards that hold only those are not fetched.
        """
        with checks.blaming(f"{cls.__name__}.from_pretrained"):
            cls._check_options(options)
            placement = {"dtype": float_type(dtype), "device": resolve_device(device)}
            checkpoint = Checkpoint(folder_or_hub_id)
            arguments = cls._arguments(checkpoint.config, **options)
            with drawing(nothing_drawn):
                model = cls(**arguments, **placement)
            model._checkpoint = checkpoint
            model._load(checkpoint)
        return model

    @classmethod
    def with_random_weights(cls, *args: Any, **options: Any) -> Self:
        """Like the constructor, but quick: each weight repeats one run of random values. For benchmarks."""
        with drawing(repeated_draws):
            return cls(*args, **options)

    @classmethod
    def _arguments(cls, config: Config) -> dict[str, Any]:
        """The constructor's arguments for config.json. The options of `from_pretrained` come here too."""
        raise NotImplementedError(f"{cls.__name__} does not define _arguments")

    @classmethod
    def _check_options(cls, options: dict[str, Any]) -> None:
        signature = inspect.getfullargspec(cls._arguments)
        known = ["dtype", "device", *signature.args[2:], *signature.kwonlyargs]
        if not signature.varkw and (unknown := sorted(options.keys() - known)):
            raise TypeError(f"there is no option {unknown[0]}; it takes {', '.join(known)}")

    def _stored_names(self, name: str) -> list[str]:
        """The names that a checkpoint may give to the parameter that `state_dict` calls `name`."""
        return [prefix + name for prefix in self.prefixes]

    def _load(self, checkpoint: Checkpoint) -> None:
        parameters = self.state_dict()
        # One spelling holds for the whole checkpoint: the one that it has the most tensors of.
        spellings = zip(*map(self._stored_names, parameters), strict=True)
        names = max(spellings, key=lambda names: sum(name in checkpoint for name in names))
        if missing := [name for name in names if name not in checkpoint]:
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise ValueError(f"{checkpoint.source} lacks the tensor {missing[0]}{others}")
        for name, view in zip(names, parameters.values(), strict=True):
            stored = checkpoint.tensor(name, view.shape)
            copy(asarray(stored, dtype=view.dtype, device=self.device), out=view)

    def _input(self, x: Any) -> Array:
        """Floating data in the model's type and on its device."""
        return asarray(x, dtype=self.dtype, device=self.device)

    def _settings(self, name: str) -> Config:
        """A JSON side file of the checkpoint; empty if there is no such file, or no checkpoint."""
        return self._checkpoint.settings(name) if self._checkpoint else Config({}, f"{name}: ")

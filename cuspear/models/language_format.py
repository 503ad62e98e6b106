"""The config.json that `LanguageModel.save_pretrained` writes."""

from collections.abc import Mapping, Sequence
from typing import Any

from cuspear.models.config import Config
from cuspear.models.mixers import BUILT_IN, Mixer, classes_by_name
from cuspear.nn import Layer

MODEL_TYPE = "cuspear"
FORMAT_VERSION = 1  # Every earlier version must go on loading.
_SIZES = ("vocab_size", "dim", "mlp_dim", "tie_embeddings", "eps", "context_length")


def saved_config(model: Layer, mixers: Sequence[Mixer]) -> dict[str, Any]:
    classes_by_name(mixer.kind for mixer in mixers if mixer.kind not in BUILT_IN.values())
    return {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        **{name: getattr(model, name) for name in _SIZES},
        "layers": [mixer.to_config() for mixer in mixers],
    }


def saved_arguments(config: Config, classes: Mapping[str, type[Layer]]) -> dict[str, Any]:
    """LanguageModel's arguments. `classes` are the user's own mixers, by name."""
    if (version := config.count("format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"{config.where}format_version = {version} is newer than this release of cuspear reads, "
            f"{FORMAT_VERSION}; upgrade cuspear"
        )
    layers = config.get("layers")
    if not isinstance(layers, list):
        raise ValueError(f"{config.where}layers must be a list, got {layers!r:.80}")
    entries = (Config(entry, f"{config.where}layers[{index}].") for index, entry in enumerate(layers))
    return {
        **{name: config.count(name) for name in ("vocab_size", "dim", "mlp_dim")},
        "layers": [Mixer.from_config(entry, classes) for entry in entries],
        "tie_embeddings": config.choice("tie_embeddings", False, True),
        "eps": config.get("eps"),
        "context_length": config.values.get("context_length"),
    }

"""Reading the config.json of a Llama-family checkpoint. Its tensors already have LanguageModel's names."""

from typing import Any

from cuspear.models.config import Config

ARCHITECTURES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM"}
# Options that would change the result, each with the values that are implemented.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1.0,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "layer_types": (None,),
    "quantization_config": (None,),
    "auto_map": (None,),  # The model is then defined by code of its own.
}
# What transformers assumes for a Mistral config that lacks the key. A null means something else.
_MISTRAL_DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 8}


def llama_arguments(config: Config) -> dict[str, Any]:
    """LanguageModel's arguments. An option that is not implemented is refused by name."""
    model_type = config.choice("model_type", *ARCHITECTURES)
    config.choice("architectures", [ARCHITECTURES[model_type]])
    for key, values in _IMPLEMENTED.items():
        config.choice(key, *values)
    if model_type == "mistral":
        config = Config({**_MISTRAL_DEFAULTS, **config.values}, config.where)
    else:
        config.choice("sliding_window", None)

    dim, heads = config.count("hidden_size"), config.count("num_attention_heads")
    attention = {
        "heads": heads,
        "kv_heads": config.count("num_key_value_heads", heads),
        "head_dim": config.count("head_dim", dim // heads),
        "window": _optional_count(config, "sliding_window"),
        "rope_theta": _rope_theta(config),
    }
    return {
        "vocab_size": config.count("vocab_size"),
        "dim": dim,
        "layers": [("attention", attention)] * config.count("num_hidden_layers"),
        "mlp_dim": config.count("intermediate_size"),
        "tie_embeddings": config.choice("tie_word_embeddings", False, True),
        "eps": config.number("rms_norm_eps", 1e-6),
        "context_length": _optional_count(config, "max_position_embeddings"),
    }


def _optional_count(config: Config, key: str) -> int | None:
    return config.count(key) if key in config else None


def _rope_theta(config: Config) -> float:
    """transformers 4 writes rope_theta and rope_scaling, and transformers 5 writes rope_parameters."""
    theta = config.number("rope_theta", 10000.0)
    for rope in map(config.section, ("rope_parameters", "rope_scaling")):
        rope.choice("rope_type", "default")
        rope.choice("type", "default")
        rope.choice("partial_rotary_factor", 1.0)
        for key in sorted(rope.values.keys() - {"rope_type", "type", "partial_rotary_factor", "rope_theta"}):
            rope.choice(key, None)
        theta = rope.number("rope_theta", theta)
    return theta

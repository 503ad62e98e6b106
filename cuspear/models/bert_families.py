"""How the members of the BERT family differ in their configs and their tensors' names."""

from typing import Any

import numpy as np

from cuspear.dtypes import I32, Array
from cuspear.models.config import Config

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "distilbert", "mpnet")
RELATIVE_BUCKETS, RELATIVE_REACH = 32, 128  # MPNet's. Greater distances share the last bucket.

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
}
# What may precede a name, and what replaces the parts of BERT's, in this order.
_SPELLINGS: list[tuple[str, dict[str, str]]] = [
    ("bert.", {}),
    ("bert.", {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}),
    ("roberta.", {}),
    (
        "distilbert.",
        {
            "encoder.": "transformer.",
            "self.query": "q_lin",
            "self.key": "k_lin",
            "self.value": "v_lin",
            "attention.output.dense": "attention.out_lin",
            "attention.output.LayerNorm": "sa_layer_norm",
            "intermediate.dense": "ffn.lin1",
            "output.dense": "ffn.lin2",
            "output.LayerNorm": "output_layer_norm",
        },
    ),
    (
        "mpnet.",
        {
            "self.query": "attn.q",
            "self.key": "attn.k",
            "self.value": "attn.v",
            "attention.output.dense": "attention.attn.o",
            "attention.output.LayerNorm": "attention.LayerNorm",
        },
    ),
]


def stored_names(name: str) -> list[str]:
    """What the family's checkpoints call the tensor that BERT calls `name`."""
    names = []
    for prefix, replacements in _SPELLINGS:
        own = name
        for old, new in replacements.items():
            own = own.replace(old, new)
        names += [own, prefix + own]
    return names


def encoder_arguments(config: Config) -> dict[str, Any]:
    """The arguments of a TextEncoder, from transformers' keys."""
    family = config.choice("model_type", *MODEL_TYPES)
    config.choice("position_embedding_type", "absolute")
    config.choice("is_decoder", False)
    config.choice("relative_attention_num_buckets", RELATIVE_BUCKETS)

    def key(name: str) -> str:
        return _DISTILBERT_KEYS[name] if family == "distilbert" else name

    skips_padding = family not in ("bert", "distilbert")
    return {
        "vocab_size": config.count("vocab_size"),
        "dim": config.count(key("hidden_size"), 768),
        "depth": config.count(key("num_hidden_layers"), 6 if family == "distilbert" else 12),
        "heads": config.count(key("num_attention_heads"), 12),
        "mlp_dim": config.count(key("intermediate_size"), 3072),
        "activation": _ACTIVATIONS[config.choice(key("hidden_act"), *_ACTIVATIONS)],
        "positions": config.count("max_position_embeddings", 512),
        "token_types": 0 if family in ("distilbert", "mpnet") else config.count("type_vocab_size", 2),
        "padding_id": config.count("pad_token_id", 1, minimum=0) if skips_padding else None,
        "relative_bias": family == "mpnet",
        "eps": config.number("layer_norm_eps", 1e-12),
    }


def relative_buckets() -> Array:
    """MPNet's bucket for each distance from a query to a key, from -RELATIVE_REACH to RELATIVE_REACH.

    Each direction has half of the buckets. Half of those hold one distance each, and the others grow
    geometrically.
    """
    ahead = np.arange(-RELATIVE_REACH, RELATIVE_REACH + 1)
    half, exact, distance = RELATIVE_BUCKETS // 2, RELATIVE_BUCKETS // 4, np.abs(ahead)
    growth = np.log2(np.maximum(distance, exact) / exact) / np.log2(RELATIVE_REACH / exact)
    far = np.minimum(exact + (growth * (half - exact)).astype(int), half - 1)
    return (half * (ahead > 0) + np.where(distance < exact, distance, far)).astype(I32)

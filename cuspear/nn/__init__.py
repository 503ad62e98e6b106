"""Layers. Each is written once, on ops, and runs wherever its parameters are."""

from cuspear.nn.attention import Attention
from cuspear.nn.delta import KDA, GatedDeltaNet
from cuspear.nn.embedding import Embedding
from cuspear.nn.layer import Layer
from cuspear.nn.linear import Linear
from cuspear.nn.mlp import GatedMLP
from cuspear.nn.norm import LayerNorm, RMSNorm
from cuspear.nn.parameters import Packed, prefixed
from cuspear.nn.phalanx import Phalanx

__all__ = [
    "KDA",
    "Attention",
    "Embedding",
    "GatedDeltaNet",
    "GatedMLP",
    "Layer",
    "LayerNorm",
    "Linear",
    "Packed",
    "Phalanx",
    "RMSNorm",
    "prefixed",
]

"""Whole networks, loaded from checkpoints as Hugging Face publishes them."""

from cuspear.models.deep_encoder import DeepEncoder
from cuspear.models.glm_tower import GlmVisionTower
from cuspear.models.language import LanguageModel
from cuspear.models.model import Model
from cuspear.models.sam import SamEncoder
from cuspear.models.text_encoder import TextEncoder

__all__ = ["DeepEncoder", "GlmVisionTower", "LanguageModel", "Model", "SamEncoder", "TextEncoder"]

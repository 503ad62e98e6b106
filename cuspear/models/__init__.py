"""Whole networks, loaded from checkpoints as Hugging Face publishes them."""

from cuspear.models.language import LanguageModel
from cuspear.models.model import Model

__all__ = ["LanguageModel", "Model"]

"""The libraries of the extra `models`, which are imported on first use."""

import importlib
from typing import Any

from cuspear.origin import install_command


def library(module: str) -> Any:
    """A module of huggingface_hub, Pillow or tokenizers."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"cannot import {module} ({error}): {install_command('models')}") from error

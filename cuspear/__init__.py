"""Hopper-speed kernels for hybrid model architectures, called like NumPy.

CuPy arrays run on the GPU and NumPy arrays on the CPU. Importing the package needs neither a GPU nor CuPy,
and each family loads when it is first used. The public names are listed in `__init__.pyi`.
"""

import ast
import importlib
from pathlib import Path

_HOMES = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'cuspear' has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return importlib.import_module(f"{__name__}.{name}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__

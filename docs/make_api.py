"""Write docs/api.md from the signatures and docstrings of the public names: python docs/make_api.py"""

import dataclasses
import inspect
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import cuspear as cs

PAGE = Path(__file__).with_name("api.md")
WIDTH = 110
INTRODUCTION = """\
# API reference

`python docs/make_api.py` writes this page from the docstrings. [Conventions](conventions.md) has the rules
that all calls share. After `import cuspear as cs`, the types are `cs.bfloat16`, `cs.float16` and
`cs.float32`, and the version is `cs.__version__`."""


def modules() -> dict[str, Any]:
    inner = {f"cs.{name}": getattr(cs, name) for name in cs.__all__}
    return {"cs": cs} | {name: value for name, value in inner.items() if inspect.ismodule(value)}


def entries(prefix: str) -> dict[str, Any]:
    """The functions and classes of a public module, by their full names."""
    module = modules()[prefix]
    values = {f"{prefix}.{name}": getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: value for name, value in values.items() if _is_ours(value)}


def public_names() -> dict[str, Any]:
    return {name: value for prefix in modules() for name, value in entries(prefix).items()}


def members(cls: type) -> dict[str, Any]:
    """The public methods and properties of a class, but for those that a public base already shows."""
    shown = {base for public in _public_bases(cls).values() for base in public.__mro__}
    owners = [base for base in reversed(cls.__mro__) if _is_ours(base) and base not in shown]
    names = (name for owner in owners for name in vars(owner) if name == "__call__" or name[0] != "_")
    values = {name: getattr(cls, name) for name in names}
    return {name: value for name, value in values.items() if inspect.isroutine(value) or _is_property(value)}


def docstring(value: Any) -> str:
    text = inspect.cleandoc(value.__doc__ or "")
    # A dataclass that has none is given its signature, which is spelled differently by each Python.
    return "" if dataclasses.is_dataclass(value) and text.startswith(f"{value.__name__}(") else text


def page() -> str:
    index = ["| module | names |", "|---|---|"]
    sections = []
    for prefix, module in modules().items():
        names = entries(prefix)
        links = (f"[`{name.rpartition('.')[2]}`](#{name.replace('.', '').lower()})" for name in names)
        index.append(f"| `{prefix}` | {', '.join(links)} |")
        sections.append(f"## `{module.__name__}`")
        sections += (block for name, value in names.items() for block in _entry(name, value))
    return "\n\n".join(filter(None, [INTRODUCTION, "\n".join(index), *sections])) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if not inspect.isclass(value):
        yield from (_call(name, value), docstring(value))
        return
    if inspect.isfunction(value.__init__) and not _has_private_field(value):
        yield _call(name, value.__init__)
    yield docstring(value)
    if bases := _public_bases(value):
        yield f"It also has the members of {' and '.join(f'`{base}`' for base in bases)}."
    if _has_private_field(value):
        fields = (f"`{field.name}`" for field in dataclasses.fields(value) if field.name[0] != "_")
        yield f"Its fields are {', '.join(fields)}."
    for attribute, member in members(value).items():
        yield f"#### `{value.__name__}.{attribute}`"
        if not _is_property(member):
            owner = name if inspect.ismethod(member) else "self"
            yield _call(owner if attribute == "__call__" else f"{owner}.{attribute}", member)
        yield docstring(member)


def _call(name: str, function: Any) -> str:
    """The signature as it is called, without annotations, whose text depends on the version of Python."""
    words, keywords_only = [], False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not keywords_only:
            words.append("*")
        keywords_only |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={_spelled(parameter.default)}"
        if parameter.name != "self":
            words.append(stars + parameter.name + default)
    lines = textwrap.fill(f"{name}({', '.join(words)})", WIDTH, subsequent_indent="    ")
    return f"```text\n{lines}\n```"


def _spelled(default: Any) -> str:
    return f"cs.{default.name}" if isinstance(default, np.dtype) else repr(default).replace("'", '"')


def _public_bases(cls: type) -> dict[str, type]:
    return {name: value for name, value in public_names().items() if value in cls.__mro__[1:]}


def _has_private_field(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and any(field.name[0] == "_" for field in dataclasses.fields(cls))


def _is_ours(value: Any) -> bool:
    return callable(value) and value.__module__.startswith("cuspear.")


def _is_property(value: Any) -> bool:
    return isinstance(value, property | cached_property)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

"""One instantiation of a kernel template, and the source text that NVRTC compiles for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cuspear.runtime.arguments import Field, cuda_type


@dataclass(frozen=True, init=False)
class Kernel:
    """`name<Options>` from `header`, with a struct Options made of the keyword arguments.

    An int or a bool becomes a constant. A dtype, or a string that names a C++ type, becomes an alias.
    """

    header: str  # Relative to cuda_src.
    name: str  # Inside namespace cuspear.
    options: tuple[tuple[str, str | int], ...]

    def __init__(self, header: str, name: str, **options: Any) -> None:
        named = tuple((key, cuda_type(v) if isinstance(v, np.dtype) else v) for key, v in options.items())
        vars(self).update(header=header, name=name, options=named)

    def __str__(self) -> str:
        return f"{self.name}<{', '.join(f'{key}={value}' for key, value in self.options)}>"


@dataclass(frozen=True)
class Unit:
    """A kernel together with the layout in which Python packs its arguments."""

    kernel: Kernel
    fields: tuple[Field, ...]
    argument_bytes: int

    @property
    def entry_point(self) -> str:
        return f"cuspear::{self.kernel.name}<cuspear::Options>"

    def source(self) -> str:
        """The translation unit. It fails to compile if Python and C++ disagree about an argument."""
        return "\n".join(
            [
                f'#include "{self.kernel.header}"',
                '#include "common/launch_check.cuh"',
                "namespace cuspear {",
                "struct Options {",
                *(f"    {_declare(name, value)};" for name, value in self.kernel.options),
                "};",
                f"using Passed = decltype(argument_of(&{self.entry_point}));",
                *(f"CUSPEAR_CHECK_FIELD(Passed, {f.name}, {f.offset}, {f.cuda_type});" for f in self.fields),
                f'static_assert(sizeof(Passed) == {self.argument_bytes}, "the launch omits an argument");',
                "}",
            ]
        )


def _declare(name: str, value: str | int) -> str:
    if isinstance(value, str):
        return f"using {name} = {value}"
    return f"static constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {int(value)}"

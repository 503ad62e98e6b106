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

    header: str  # Relative to cuda_src, or absolute.
    name: str  # Inside namespace cuspear; a user's own starts with "::".
    includes: tuple[str, ...]  # Further headers, which define types that the options name.
    options: tuple[tuple[str, str | int], ...]

    def __init__(self, header: str, name: str, /, *includes: str, **options: Any) -> None:
        named = tuple((key, cuda_type(v) if isinstance(v, np.dtype) else v) for key, v in options.items())
        vars(self).update(header=header, name=name, includes=includes, options=named)

    @property
    def is_users(self) -> bool:
        return self.name.startswith("::")

    @property
    def reads_users_files(self) -> bool:
        return self.is_users or bool(self.includes)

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
        return f"{'' if self.kernel.is_users else 'cuspear::'}{self.kernel.name}<cuspear::Options>"

    def source(self) -> str:
        """The translation unit. It fails to compile if Python and C++ disagree about an argument."""
        return "\n".join(
            [
                *(f'#include "{header}"' for header in (self.kernel.header, *self.kernel.includes)),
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

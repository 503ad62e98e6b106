"""The rule for `out=` in a vjp: it must lie apart from every input that the pullback will read."""

from collections.abc import Mapping

from cuspear.dtypes import Array
from cuspear.ops.gradient import hold


def check_apart(caller: str, out: Array, held: Mapping[str, Array]) -> None:
    hold(caller, out, **held)

"""Several ways to do the same work, timed side by side."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from cuspear.display import html_table
from cuspear.profiler.measurement import Measurement, measure_together
from cuspear.profiler.plots import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.table import Table

_NUMBERS = ("ms", "spread", "vs fastest", "rate")


class Comparison(dict[str, Measurement]):
    """A Measurement for each name. It prints as a table."""

    def __rich__(self) -> "Table":
        from rich.table import Column, Table
        from rich.text import Text

        numbers = (Column(header, justify="right") for header in _NUMBERS)
        table = Table(Column("name", overflow="fold"), "device", *numbers, box=None)
        for row in self._rows("\n"):
            table.add_row(*map(Text, row))
        return table

    def _repr_html_(self) -> str:
        return html_table(["name", "device"], _NUMBERS, self._rows(", "))

    def _rows(self, between_rates: str) -> Iterator[list[str]]:
        fastest = min((m.ms for m in self.values()), default=0.0)
        for name, m in self.items():
            times = f"{m.ms:.4g}", f"{m.spread_ms / m.ms:.1%}", f"{m.ms / fastest:.2f}x"
            yield [str(name), m.device, *times, between_rates.join(m.rates)]

    def __repr__(self) -> str:
        from rich.console import Console

        console = Console(color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return capture.get().rstrip()

    def plot(self) -> "Figure":
        """A bar chart of the times, as a matplotlib figure to show or save."""
        figure, axes = new_figure(height=1 + 0.4 * len(self))
        axes.bar_label(axes.barh(range(len(self)), [m.ms for m in self.values()]), fmt="%.4g", padding=3)
        axes.set_yticks(range(len(self)), list(self), parse_math=False)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_xlabel("median time (ms)")
        return figure


def compare(
    contestants: Mapping[str, Callable[..., Any]],
    *args: Any,
    flops: float = 0,
    nbytes: float = 0,
    device: str | None = None,
) -> Comparison:
    """`measure` each contestant on the same `args`. They take turns, in shuffled rounds."""
    if not isinstance(contestants, Mapping):
        raise TypeError(f"compare: contestants must map names to functions, got {type(contestants).__name__}")
    if not contestants:
        raise ValueError("compare: contestants must hold at least one function, got none")
    return Comparison(measure_together("compare", contestants, args, flops, nbytes, device))

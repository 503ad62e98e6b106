"""Several ways to do the same work, timed side by side."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from cuspear.profiler.measurement import Measurement, measure_together

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.table import Table


class Comparison(dict[str, Measurement]):
    """A Measurement for each name. It prints as a table."""

    def __rich__(self) -> "Table":
        from rich.table import Column, Table
        from rich.text import Text

        numbers = (Column(header, justify="right") for header in ("ms", "spread", "vs fastest", "rate"))
        table = Table(Column("name", overflow="fold"), "device", *numbers, box=None)
        fastest = min(m.ms for m in self.values())
        for name, m in self.items():
            times = f"{m.ms:.4g}", f"{m.spread_ms / m.ms:.1%}", f"{m.ms / fastest:.2f}x"
            table.add_row(Text(str(name)), m.device, *times, "\n".join(m.rates))
        return table

    def __repr__(self) -> str:
        from rich.console import Console

        console = Console(color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return capture.get().rstrip()

    def plot(self) -> "Figure":
        """A bar chart of the times, as a matplotlib figure to show or save."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError('plot needs matplotlib: pip install ".[plot]" in a checkout') from error

        figure, axes = pyplot.subplots(figsize=(7, 1 + 0.4 * len(self)), layout="constrained")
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

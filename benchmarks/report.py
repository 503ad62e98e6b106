"""Draw the charts of docs/performance.md from the results saved in a folder, and put them there.

peers.png shows every JSON file that a script on harness.py wrote. copy.png shows the memory-bound rows of
bench.json, which `cuspear bench --json` wrote. A row that failed its check gets no bar.
"""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter
from PIL import Image

RESULTS = Path(__file__).resolve().parents[1] / "docs/results"
BLUE, ORANGE = "#2b6cb0", "#dd6b20"
RATIO_TICKS = (0.1, 0.25, 0.5, 0.7, 1, 1.4, 2, 3, 5, 10, 30, 100)
ROW_INCHES, FONT_POINTS, DPI, PALETTE = 0.18, 8, 100, 64

Record = Mapping[str, Any]


class Bar(NamedTuple):
    name: str
    value: float | None  # None if the row failed.


def peers_chart(results: Mapping[str, Record]) -> Figure:
    """The fastest peer's time over cuspear's, for each row of each file, on a logarithmic axis."""
    groups = {
        title: [
            Bar(f"{row['name']} ({row['best_peer']})", row["ratio"])
            if row["passed"]
            else Bar(row["name"], None)
            for row in record["rows"]
        ]
        for title, record in results.items()
    }
    figure, axes = _bars(groups, list(results.values()), origin=1, label="{:.2f}x")
    ratios = [1, *(bar.value for bars in groups.values() for bar in bars if bar.value)]
    margin = 1.05 * (max(ratios) / min(ratios)) ** 0.15
    axes.set_xscale("log")
    axes.set_xticks(RATIO_TICKS, [f"{tick}x" for tick in RATIO_TICKS])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min(ratios) / margin, max(ratios) * margin)
    axes.set_xlabel("speed over that of the fastest peer (in brackets)", fontsize=FONT_POINTS + 1)
    return figure


def copy_chart(record: Record) -> Figure:
    """The speed of each memory-bound benchmark, as a share of that of a copy of as many bytes."""
    groups: dict[str, list[Bar]] = {}
    for row in record["benchmarks"]:
        if row.get("copy_us") or "us" not in row:  # A row that never ran may have been memory-bound.
            bar = Bar(row["name"], row["share"] if row["passed"] else None)
            groups.setdefault(row["family"], []).append(bar)
    figure, axes = _bars(groups, [record], origin=0, label="{:.0%}")
    axes.set_xlim(0, 1.08 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel("share of the speed of a device copy", fontsize=FONT_POINTS + 1)
    return figure


def _bars(
    groups: Mapping[str, Sequence[Bar]], records: Sequence[Record], origin: float, label: str
) -> tuple[Figure, Axes]:
    """Bars that start at `origin`, each group under its heading, with a line at 1."""
    count = sum(len(bars) + 1 for bars in groups.values())
    figure = Figure(figsize=(4.5, ROW_INCHES * max(count, 1)))
    axes = figure.add_axes((0, 0, 1, 1))  # Saving widens the figure to hold the names.
    in_margin = {"transform": axes.get_yaxis_transform(), "ha": "right", "parse_math": False}
    style = {"fontsize": FONT_POINTS, "va": "center"}
    y = 0
    for title, bars in groups.items():
        axes.text(-0.01, y, title, weight="bold", **in_margin, **style)
        for name, value in bars:
            y += 1
            axes.text(-0.01, y, name, **in_margin, **style)
            if value is None:
                axes.text(origin, y, " failed", color=ORANGE, **style)
                continue
            drawn = axes.barh(y, value - origin, 0.7, left=origin, color=BLUE if value >= origin else ORANGE)
            axes.bar_label(drawn, [label.format(value)], padding=2, fontsize=FONT_POINTS)
        y += 1
    axes.axvline(1, color="0.6", linewidth=0.8, zorder=0)
    axes.set(ylim=(count - 0.3, -0.5), yticks=[])
    axes.tick_params(labelsize=FONT_POINTS, top=True, labeltop=True)
    axes.spines[["left", "right"]].set_visible(False)
    axes.set_title(" and ".join(sorted({record["gpu"]["name"] for record in records})), fontsize=10)
    return figure, axes


def _save(figure: Figure, path: Path) -> None:
    """As a PNG with a palette, which is far smaller."""
    full_colour = io.BytesIO()
    figure.savefig(full_colour, dpi=DPI, bbox_inches="tight")
    picture = Image.open(full_colour).convert("RGB")
    picture.quantize(PALETTE, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
    click.echo(path)


def _read(path: Path) -> Record:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise click.ClickException(f"{path} is not JSON: {error}") from error


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path), default=RESULTS)
def main(folder: Path) -> None:
    results = {path.stem: _read(path) for path in sorted(folder.glob("*.json"))}
    beside_peers = {
        name: record for name, record in results.items() if "rows" in record and "means" in record
    }
    if not beside_peers and "bench" not in results:
        raise click.ClickException(f"{folder} holds neither bench.json nor a comparison with peers")
    if beside_peers:
        _save(peers_chart(beside_peers), folder / "peers.png")
    if "bench" in results:
        _save(copy_chart(results["bench"]), folder / "copy.png")


if __name__ == "__main__":
    main()

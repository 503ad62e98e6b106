"""Charts of measurements. They need the extra `plot`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from cuspear.origin import install_command
from cuspear.profiler import ceilings
from cuspear.profiler.measurement import Measurement

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MARKERS = "osD^vPX"  # Seven, so that a pair of marker and colour comes back only after 70 points.


def new_figure(height: float) -> tuple["Figure", "Axes"]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(f"plot needs matplotlib: {install_command('plot')}") from error
    return pyplot.subplots(figsize=(7, height), layout="constrained")


def roofline(measurements: Mapping[str, Measurement]) -> "Figure":
    """Plot each one's rate against its FLOP per byte, under the device's measured ceilings.

    All must be of one device, and have `flops` and `nbytes`. The result is a matplotlib figure.
    """
    device = _common_device(measurements)
    figure, axes = new_figure(height=4)
    bandwidth, peak = ceilings.bytes_per_second(device), ceilings.flops_per_second(device)
    ridge, intensities = peak / bandwidth, [m.flops / m.nbytes for m in measurements.values()]
    corners = [min(ridge, *intensities) / 4, ridge, max(ridge, *intensities) * 4]
    axes.loglog(corners, [min(peak, x * bandwidth) / 1e12 for x in corners], color="0.4")
    points = [
        axes.scatter(x, m.tflops, marker=MARKERS[index % len(MARKERS)], zorder=3)
        for index, (x, m) in enumerate(zip(intensities, measurements.values(), strict=True))
    ]
    legend = figure.legend(points, list(map(str, measurements)), loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    title = f"{device}: {bandwidth / 1e9:.4g} GB/s and {peak / 1e12:.3g} TFLOP/s"
    axes.set(xlabel="FLOP per byte", ylabel="TFLOP/s", title=title)
    axes.grid(alpha=0.3)
    return figure


def _common_device(measurements: Mapping[str, Measurement]) -> str:
    if not isinstance(measurements, Mapping):
        raise TypeError(f"roofline: measurements must be a dict by name, got {type(measurements).__name__}")
    for name, measured in measurements.items():
        if not isinstance(measured, Measurement):
            raise TypeError(f"roofline: {name!r} must be a Measurement, got {type(measured).__name__}")
        if not (measured.flops and measured.nbytes):
            raise ValueError(f"roofline: {name!r} must be measured with both flops and nbytes")
    devices = sorted({measured.device for measured in measurements.values()})
    if len(devices) != 1:
        raise ValueError(f"roofline: needs measurements of one device, got {' and '.join(devices) or 'none'}")
    return devices[0]

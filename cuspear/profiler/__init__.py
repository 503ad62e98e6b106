"""Timing calls, comparing them, and listing the kernels that they launch."""

from cuspear.profiler.comparison import Comparison, compare
from cuspear.profiler.measurement import Measurement, measure
from cuspear.profiler.plots import roofline
from cuspear.profiler.tracing import TracedLaunch, trace

__all__ = ["Comparison", "Measurement", "TracedLaunch", "compare", "measure", "roofline", "trace"]

"""`check_layer`; the table of cases, and the checker, benchmark runner and compile check that it feeds."""

from cuspear.testing.layer_check import check_layer

__all__ = ["check_layer"]

"""The table of cases, and the checker, benchmark runner and compile check that it feeds."""

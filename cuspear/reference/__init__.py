"""Each op, forward and backward, in plain NumPy: the CPU path, and in float64 the oracle."""

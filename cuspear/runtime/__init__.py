"""Devices, compilation and launches. The only package that imports CuPy, and it does so on first use."""

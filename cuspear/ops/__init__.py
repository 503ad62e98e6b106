"""The public functions. Each validates its arguments, then runs its reference or its kernels."""

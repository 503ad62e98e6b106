"""Constants that turn a kernel's division into a multiplication."""


def divisor(value: int) -> dict[str, int]:
    """The struct Divisor of cuda_src/common/divisor.cuh.

    With 2^shift >= value and M = floor(2^(32 + shift) / value) + 1, n // value is n M >> (32 + shift).
    M has 33 bits, so the kernel multiplies by its low 32 and adds n for the top one.
    """
    shift = (value - 1).bit_length()
    low_bits = (1 << 32 + shift) // value + 1 - (1 << 32)
    return {"value": value, "multiplier": low_bits - (low_bits >> 31 << 32), "shift": shift}

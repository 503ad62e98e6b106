// Taking linear indices apart.
#pragma once
#include "common/types.cuh"

namespace cuspear {

// Division by a number that is known at planning time, as one multiplication. See kernels/divisor.py.
struct Divisor {
    int value, multiplier, shift;

    // For 0 <= n < 2^31.
    INLINE int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }

    // Returns n % value and leaves n / value in n.
    INLINE int split_off(int& n) const {
        const int whole = n;
        n = quotient(whole);
        return whole - n * value;
    }
};

// Splits the last axis, of length `extent`, off a row-major index. 64-bit division is slow and seldom needed.
INLINE i64 split_off(u64& index, u32 extent) {
    const u64 rest = index < extent ? 0 : index >> 32 ? index / extent : u32(index) / extent;
    const i64 last = index - rest * extent;
    index = rest;
    return last;
}

}  // namespace cuspear

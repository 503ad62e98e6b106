// Logarithms and roots as single instructions.
#pragma once
#include "common/types.cuh"

namespace cuspear::ptx {

// Near 1 the error is 2^-22 absolute, not relative.
INLINE float log2(float x) {
    float y;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float reciprocal_root(float x) {
    float y;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

}  // namespace cuspear::ptx

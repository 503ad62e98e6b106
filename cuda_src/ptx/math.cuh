// One-instruction approximations, good to about 2^-22 relative.
#pragma once
#include "common/types.cuh"

namespace cuspear::ptx {

INLINE float exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

}  // namespace cuspear::ptx

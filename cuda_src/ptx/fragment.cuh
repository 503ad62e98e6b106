// Rearranging tensor-core fragments between the lanes of a warp.
#pragma once
#include "common/types.cuh"

namespace cuspear::ptx {

// Transposes an 8 x 8 matrix of 16-bit elements, of which lane l holds two neighbours in row l / 4.
INLINE u32 transposed(u32 matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}

}  // namespace cuspear::ptx

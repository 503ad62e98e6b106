// Tensor-core products by one warp, and moving their fragments to and from shared memory.
//
// With g = lane / 4 and q = lane % 4, accumulator i is row g + 8 (i / 2 % 2), column 8 (i / 4) + 2 q + i % 2.
// A slice of K is 32 bytes for every type. wgmma uses the same layout for each of its four warps.
#pragma once
#include "ptx/convert.cuh"

namespace cuspear::ptx {

#define CUSPEAR_MMA(shape_and_types, accumulator)                                    \
    asm("mma.sync.aligned." shape_and_types                                          \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
        : accumulator(d[0]), accumulator(d[1]), accumulator(d[2]), accumulator(d[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d (16 x 8) += a (16 x slice) b (slice x 8). Operands of type float are read as tf32.
template <class T, class Sum>
INLINE void mma(Sum* d, const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (kSame<T, bf16>) {
        CUSPEAR_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    } else if constexpr (kSame<T, f16>) {
        CUSPEAR_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    } else if constexpr (kSame<T, float>) {
        CUSPEAR_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
    } else {
        CUSPEAR_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
    }
}

#undef CUSPEAR_MMA

// Rounds 16 columns of accumulators. The words are at once an A operand, and matrices for stmatrix.
template <class T>
INLINE void round_fragment(u32 (&words)[4], const float* d) {
    UNROLLED_FOR (int i = 0; i < 4; i++) words[i] = pack_pair<T>(d[2 * i], d[2 * i + 1]);
}

// Four matrices of 8 rows x 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
INLINE void load_matrices(u32 (&m)[4], u32 row_address) {
    if constexpr (kTransposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(row_address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(row_address)
                     : "memory");
    }
}

// The reverse. Needs sm_90.
INLINE void store_matrices(u32 row_address, const u32 (&m)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
}

INLINE void store_transposed_matrices(u32 row_address, const u32 (&m)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
}

}  // namespace cuspear::ptx

// Tensor-core products by a warpgroup, which run while the threads go on. Needs sm_90a.
//
// The order is: pin the accumulators, wgmma_fence, the products, wgmma_commit, wgmma_wait, pin again.
// Until the wait, the accumulators and all operands belong to the tensor cores.
#pragma once
#include "common/types.cuh"
#include "ptx/wgmma_operands.cuh"

namespace cuspear::ptx {

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest kPending committed groups.
template <int kPending>
INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across this point.
template <class Value, int N>
INLINE void pin(Value (&registers)[N]) {
    UNROLLED_FOR (int i = 0; i < N; i++) {
        if constexpr (kSame<Value, float>) {
            asm volatile("" : "+f"(registers[i])::"memory");
        } else {
            asm volatile("" : "+r"(registers[i])::"memory");
        }
    }
}

// d (64 x N) = a (64 x slice) b (slice x N), plus d if `accumulate`. Operands in shared memory are given by
// descriptors (see common/shared_tile.cuh); K is their contiguous axis unless they are kTransposed, which
// only 16-bit types can be. Operands of type float are read as tf32.
template <int N>
struct Wgmma;

// clang-format off
#define CUSPEAR_WGMMA(N, types, kind, ACCUMULATE, operands, ...)                                           \
    asm volatile("{ .reg .pred p;\nsetp.ne.b32 p, " ACCUMULATE ", 0;\n"                                    \
                 "wgmma.mma_async.sync.aligned.m64n" #N types " {" CUSPEAR_NAMES_##N "}, " operands "; }"  \
                 : CUSPEAR_BIND_##N(kind) : "r"(int(accumulate)), __VA_ARGS__)

#define CUSPEAR_DEFINE_WGMMA(N, P, B, I2, I3, I4, I5, I6)                                                  \
    template <>                                                                                            \
    struct Wgmma<N> {                                                                                      \
        template <class T, bool kTransposedA, bool kTransposedB, class Sum>                                \
        static INLINE void from_shared(Sum* d, u64 a, u64 b, bool accumulate) {                            \
            if constexpr (kSame<T, bf16>)                                                                  \
                CUSPEAR_WGMMA(N, "k16.f32.bf16.bf16", "+f", P, I2 ", " B ", p, 1, 1, " I3 ", " I4,         \
                              "l"(b), "l"(a), "n"(int(kTransposedA)), "n"(int(kTransposedB)));             \
            else if constexpr (kSame<T, f16>)                                                              \
                CUSPEAR_WGMMA(N, "k16.f32.f16.f16", "+f", P, I2 ", " B ", p, 1, 1, " I3 ", " I4,           \
                              "l"(b), "l"(a), "n"(int(kTransposedA)), "n"(int(kTransposedB)));             \
            else if constexpr (kSame<T, float>)                                                            \
                CUSPEAR_WGMMA(N, "k8.f32.tf32.tf32", "+f", P, I2 ", " B ", p, 1, 1", "l"(b), "l"(a));      \
            else                                                                                           \
                CUSPEAR_WGMMA(N, "k32.s32.s8.s8", "+r", P, I2 ", " B ", p", "l"(b), "l"(a));               \
        }                                                                                                  \
        template <class T, bool kTransposedB, class Sum>                                                   \
        static INLINE void from_registers(Sum* d, const u32* a, u64 b, bool accumulate) {                  \
            if constexpr (kSame<T, bf16>)                                                                  \
                CUSPEAR_WGMMA(N, "k16.f32.bf16.bf16", "+f", P,                                             \
                              "{" I2 ", " I3 ", " I4 ", " I5 "}, " B ", p, 1, 1, " I6,                     \
                              "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(int(kTransposedB))); \
            else if constexpr (kSame<T, float>)                                                            \
                CUSPEAR_WGMMA(N, "k8.f32.tf32.tf32", "+f", P,                                              \
                              "{" I2 ", " I3 ", " I4 ", " I5 "}, " B ", p, 1, 1",                          \
                              "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                         \
            else if constexpr (kSame<T, i8>)                                                               \
                CUSPEAR_WGMMA(N, "k32.s32.s8.s8", "+r", P,                                                 \
                              "{" I2 ", " I3 ", " I4 ", " I5 "}, " B ", p",                                \
                              "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                         \
            else                                                                                           \
                CUSPEAR_WGMMA(N, "k16.f32.f16.f16", "+f", P,                                               \
                              "{" I2 ", " I3 ", " I4 ", " I5 "}, " B ", p, 1, 1, " I6,                     \
                              "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(int(kTransposedB))); \
        }                                                                                                  \
    };

CUSPEAR_FOR_EACH_WGMMA_WIDTH(CUSPEAR_DEFINE_WGMMA)
// clang-format on

#undef CUSPEAR_DEFINE_WGMMA
#undef CUSPEAR_WGMMA

}  // namespace cuspear::ptx

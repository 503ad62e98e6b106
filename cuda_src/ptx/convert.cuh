// Conversions between float and the narrower floating types, all rounding to nearest.
#pragma once
#include "common/types.cuh"

namespace cuspear::ptx {

// Two values as one word of 16-bit type T, `low` at the lower address.
template <class T>
INLINE u32 pack_pair(float low, float high) {
    static_assert(kIsHalf<T>);
    u32 word;
    if constexpr (kSame<T, bf16>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    }
    return word;
}

// Half 0 (the lower address) or 1 of such a word. Volatile, so that a word which is used twice is unpacked
// twice: keeping both floats alive instead would double the registers that a tile takes.
template <class T>
INLINE float unpack_half(u32 word, int half) {
    static_assert(kIsHalf<T>);
    float value;
    if constexpr (kSame<T, bf16>) {
        asm volatile("prmt.b32 %0, %1, 0, %2;" : "=f"(value) : "r"(word), "r"(half ? 0x3244 : 0x1044));
    } else {
        asm volatile("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(half ? word >> 16 : word)));
    }
    return value;
}

INLINE u32 round_to_tf32(u32 float_bits) {
    u32 rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(float_bits)));
    return rounded;
}

}  // namespace cuspear::ptx

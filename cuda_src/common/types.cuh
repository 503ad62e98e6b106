// Element types and views. Nothing in cuda_src includes a CUDA header, which keeps compiles short.
#pragma once

#define INLINE __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for

namespace cuspear {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Storage only: arithmetic is done in float.
struct bf16 {
    u16 bits;
};
struct f16 {
    u16 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class First, class Second>
struct Choice {
    using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
    using Type = Second;
};
template <bool kFirst, class First, class Second>
using Either = typename Choice<kFirst, First, Second>::Type;

// A bool that a generic lambda can use at compile time.
template <bool kValue>
struct Flag {
    INLINE constexpr operator bool() const { return kValue; }
};

template <class T>
constexpr bool kIsHalf = kSame<T, bf16> || kSame<T, f16>;

constexpr int kWarpSize = 32;
constexpr u32 kWholeWarp = 0xffffffff;

template <class Int>
INLINE constexpr Int ceil_div(Int dividend, int divisor) {
    return (dividend + divisor - 1) / divisor;
}

INLINE int clamp(int value, int low, int high) { return min(max(value, low), high); }

INLINE float quiet_nan() { return __uint_as_float(0x7fc00000); }

// A strided array. Offsets are 64-bit; `data` is null for an optional argument that was not given.
template <class T, int kRank>
struct View {
    T* data;
    i64 stride[kRank];

    INLINE explicit operator bool() const { return data != nullptr; }

    // The address of an element; indices left out at the end are 0.
    template <class... Index>
    INLINE T* at(Index... index) const {
        static_assert(sizeof...(Index) <= kRank);
        i64 offset = 0;
        int axis = 0;
        ((offset += index * stride[axis++]), ...);
        return data + offset;
    }
};

// An opaque descriptor for TMA, encoded by the driver.
struct alignas(64) TensorMap {
    u64 words[16];
};

}  // namespace cuspear

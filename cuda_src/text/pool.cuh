// One float row from each packed sequence of x. An empty sequence gives zeros.
//
// A thread walks down kWidth columns of one sequence.
//
// Options: T; kWidth; Mode, one of the structs below.
#pragma once
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "common/packing.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"

namespace cuspear::text {

// A mode says which tokens count, how two values join, and what divides the result.
struct Mean {
    static INLINE Span tokens(Span all) { return all; }
    static INLINE float join(float a, float b) { return a + b; }
    static INLINE float divisor(int count) { return count; }
};
struct MeanBySquareRoot : Mean {
    static INLINE float divisor(int count) { return sqrtf(count); }
};
struct First : Mean {
    static INLINE Span tokens(Span all) { return {0, all.begin, min(all.begin + 1, all.end)}; }
};
struct Last : Mean {
    static INLINE Span tokens(Span all) { return {0, max(all.end - 1, all.begin), all.end}; }
};
struct Largest : Mean {
    static INLINE float join(float a, float b) { return -ptx::min_or_nan(-a, -b); }
    static INLINE float divisor(int) { return 1.f; }
};

template <class C>
struct PoolArgs {
    View<float, 2> y;
    View<const typename C::T, 2> x;
    Packing packing;
    int columns;
};

template <class C>
__global__ void pool(const __grid_constant__ PoolArgs<C> args) {
    using Mode = typename C::Mode;
    constexpr int kWidth = C::kWidth;
    u64 sequence = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 column = split_off(sequence, args.columns / kWidth) * kWidth;
    ptx::wait_for_previous_launch();
    if (sequence >= args.packing.count) return;

    const Span span = Mode::tokens(args.packing.span(sequence));
    float joined[kWidth] = {};
    if (span.begin < span.end) load_run<kWidth>(joined, args.x.at(span.begin, column));
#pragma unroll 8
    for (int token = span.begin + 1; token < span.end; token++) {
        const auto values = Pack<typename C::T, kWidth>::load(args.x.at(token, column));
        UNROLLED_FOR (int i = 0; i < kWidth; i++) joined[i] = Mode::join(joined[i], values[i]);
    }
    const float divisor = Mode::divisor(max(span.end - span.begin, 1));
    UNROLLED_FOR (int i = 0; i < kWidth; i++) *args.y.at(sequence, column + i) = joined[i] / divisor;
}

}  // namespace cuspear::text

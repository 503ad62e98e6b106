// Turning the pair of columns (i, i + D/2) by the angle position * theta^(-2i/D).
//
// A row of a block's threads works out its token's D/2 cosines and sines once, for all heads.
#pragma once
#include "common/pack.cuh"

namespace cuspear::rope {

struct Rotary {
    int pairs;
    float step_high, step_low;  // Their sum is log2(theta^(-2 axes/D)), to 48 bits.

    // The block must synchronise before it calls `turn`.
    INLINE void prepare(i64 position) const {
        for (int i = threadIdx.x; i < pairs; i += blockDim.x) set_angle(i, position, rate(i));
    }

    // The same by the whole block, whose tokens share the rates: with few heads those are most of the work.
    // Needs room for `pairs` doubles after the angles.
    INLINE void prepare_together(i64 position) const {
        double* const rates = reinterpret_cast<double*>(cosines(blockDim.y));
        for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < pairs; i += blockDim.x * blockDim.y)
            rates[i] = rate(i);
        __syncthreads();
        for (int i = threadIdx.x; i < pairs; i += blockDim.x) set_angle(i, position, rates[i]);
    }

    // The same in two dimensions: half of the pairs follow y, and the others follow x at the same rates.
    INLINE void prepare_axes(int y, int x) const {
        for (int i = threadIdx.x; i < pairs; i += blockDim.x) {
            const bool follows_y = i < pairs / 2;
            set_angle(i, follows_y ? y : x, rate(follows_y ? i : i - pairs / 2));
        }
    }

    // `first` holds the columns from `column`, and `second` their partners.
    template <class T, int N>
    INLINE void turn(Pack<T, N>& first, Pack<T, N>& second, int column) const {
        const auto cos = Pack<float, N>::load(cosines() + column);
        const auto sin = Pack<float, N>::load(cosines() + pairs + column);
        float x[N], y[N];
        UNROLLED_FOR (int i = 0; i < N; i++) {
            const float u = first[i], v = second[i];
            x[i] = fmaf(u, cos[i], -v * sin[i]);
            y[i] = fmaf(v, cos[i], u * sin[i]);
        }
        round_into(first, x);
        round_into(second, y);
    }

  private:
    INLINE double rate(int steps) const { return exp2(steps * (double(step_high) + step_low)); }

    INLINE void set_angle(int pair, i64 position, double rate) const {
        constexpr double kTurnsPerRadian = 0.15915494309189535;
        // Whole turns are dropped in double: as a float, the angle at position 131072 is off by 0.008.
        const double turns = position * kTurnsPerRadian * rate;
        sincospif(float(2 * (turns - rint(turns))), cosines() + pairs + pair, cosines() + pair);
    }

    // A token's; its sines follow.
    INLINE float* cosines(int token = threadIdx.y) const {
        extern __shared__ __align__(16) float angles[];
        return angles + token * 2 * pairs;
    }

    template <class T, int N>
    static INLINE void round_into(Pack<T, N>& pack, const float (&values)[N]) {
        if constexpr (kIsHalf<T> && N > 1) {
            UNROLLED_FOR (int i = 0; i < N; i += 2)
                pack.words[i / 2] = ptx::pack_pair<T>(values[i], values[i + 1]);
        } else {
            UNROLLED_FOR (int i = 0; i < N; i++) pack.set(i, values[i]);
        }
    }
};

}  // namespace cuspear::rope

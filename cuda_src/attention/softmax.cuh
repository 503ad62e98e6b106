// The online softmax of a thread's two rows of a strip, whose columns the four lanes of a quad share.
//
//     weight = 2^(rate (score - peak));   when the peak moves, what was summed before is rescaled
//
// Each choice here is made row by row, so a row's bits never depend on its neighbours.
#pragma once
#include "attention/scores.cuh"
#include "ptx/math.cuh"

namespace cuspear::attention {

// kExact gives float accuracy. Without it, weights are good enough to be rounded to 16 bits, and faster.
template <bool kExact, int kLag>
struct Softmax {
    float peak[2] = {-kInfinity, -kInfinity};
    float sum[2] = {};  // Over this lane's columns.
    float rescale[2];   // Of the earlier tiles, after the latest `update`.

    // Turns a tile's scores, laid out as accumulators, into weights. Row r's are s + shift[r].
    template <int N>
    INLINE void update(float (&s)[N], const float (&shift)[2], float rate) {
        float subtracted[2], offset[2];
        bool subtracts[2];
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const float old_peak = peak[r], highest = row_max(s, r) + shift[r];
            // Weights may grow to 2^kLag before the peak follows, which makes most rescaling unnecessary.
            peak[r] = (highest - old_peak) * rate > kLag ? highest : old_peak;
            const float finite_peak = peak[r] == -kInfinity ? 0.f : peak[r];
            rescale[r] = ptx::exp2((old_peak - finite_peak) * rate);
            // One multiply-add gives the exponent, but rate * level is rounded, so it must be small.
            const float level = finite_peak - shift[r];
            subtracts[r] = kExact || fabsf(level * rate) > 256.f;
            subtracted[r] = subtracts[r] ? level : 0.f;
            offset[r] = subtracts[r] ? 0.f : -level * rate;
            sum[r] *= rescale[r];
        }
        if (kExact || __any_sync(kWholeWarp, subtracts[0] || subtracts[1])) {
            UNROLLED_FOR (int i = 0; i < N; i++) s[i] -= subtracted[i / 2 % 2];
        }
        UNROLLED_FOR (int i = 0; i < N; i++) {
            s[i] = ptx::exp2(fmaf(s[i], rate, offset[i / 2 % 2]));
            sum[i / 2 % 2] += s[i];
        }
    }

    template <int N>
    INLINE void rescale_earlier(float (&accumulators)[N]) const {
        if (kLag > 0 && __all_sync(kWholeWarp, rescale[0] == 1.f && rescale[1] == 1.f)) return;
        UNROLLED_FOR (int i = 0; i < N; i++) accumulators[i] *= rescale[i / 2 % 2];
    }

    INLINE float total(int r) const {
        const float pair = sum[r] + __shfl_xor_sync(kWholeWarp, sum[r], 1);
        return pair + __shfl_xor_sync(kWholeWarp, pair, 2);
    }

  private:
    template <int N>
    static INLINE float row_max(const float (&s)[N], int r) {
        float even = s[2 * r], odd = s[2 * r + 1];  // Two chains, to halve the latency.
        UNROLLED_FOR (int i = 4 + 2 * r; i < N; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
        float highest = fmaxf(even, odd);
        highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, 1));
        return fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, 2));
    }
};

INLINE float log_sum_exp(float peak, float total, float rate) {
    return total == 0.f ? -kInfinity : fmaf(peak, rate, log2f(total)) * 0.6931471805599453f;
}

}  // namespace cuspear::attention

// The online softmax of a thread's two rows of a strip, whose columns the four lanes of a quad share.
//
//     weight = 2^(rate (score - peak));   when the peak moves, what was summed before is rescaled
//
// Each choice here is made row by row, so a row's bits never depend on its neighbours.
#pragma once
#include "attention/scores.cuh"
#include "ptx/math.cuh"

namespace cuspear::attention {

// kExact gives float accuracy. Without it, weights are good enough to be rounded to 16 bits, and faster: the
// peak lags behind the highest score, so that most tiles need no shuffle and no rescaling. It follows once a
// weight outweighs all that its lane has summed. A weight that dominates its row is then exactly 1, and
// rounding it to 16 bits does not double the result's error.
//
// Scores are laid out as accumulators, and row r's are s + shift[r].
template <bool kExact>
struct Softmax {
    float peak[2] = {-kInfinity, -kInfinity};
    float sum[2] = {};  // Over this lane's columns.
    float rescale[2];   // Of the earlier tiles, after `follow`.

    // Turns a tile's scores into weights, by the three steps below.
    template <int N>
    INLINE void update(float (&s)[N], const float (&shift)[2], float rate) {
        has_followed = kExact || __any_sync(kWholeWarp, lags_behind(s, shift, rate));
        if (has_followed) follow(s, shift, rate);
        exponentiate(s, rate);
    }

    // Whether this lane needs its warp to call `follow`.
    template <int N>
    INLINE bool lags_behind(const float (&s)[N], const float (&shift)[2], float rate) {
        bool lags = kExact;
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            offset[r] = (shift[r] - peak[r]) * rate;
            lags |= outgrows(lane_max(s, r) + shift[r], r, rate) | !(fabsf(offset[r]) <= kLargestOffset);
        }
        return lags;
    }

    template <int N>
    INLINE void follow(float (&s)[N], const float (&shift)[2], float rate) {
        float subtracted[2];
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const float old_peak = peak[r], highest = lane_max(s, r) + shift[r];
            peak[r] = quad_max(outgrows(highest, r, rate) ? highest : old_peak);
            const float finite_peak = peak[r] == -kInfinity ? 0.f : peak[r];
            rescale[r] = ptx::exp2((old_peak - finite_peak) * rate);
            sum[r] *= rescale[r];
            offset[r] = (shift[r] - finite_peak) * rate;
            const bool subtracts = kExact || fabsf(offset[r]) > kLargestOffset;
            subtracted[r] = subtracts ? finite_peak - shift[r] : 0.f;
            if (subtracts) offset[r] = 0.f;
        }
        if (kExact || __any_sync(kWholeWarp, subtracted[0] != 0.f || subtracted[1] != 0.f)) {
            UNROLLED_FOR (int i = 0; i < N; i++) s[i] -= subtracted[i / 2 % 2];
        }
        has_followed = true;
    }

    template <int N>
    INLINE void exponentiate(float (&s)[N], float rate) {
        UNROLLED_FOR (int i = 0; i < N; i++) {
            s[i] = ptx::exp2(fmaf(s[i], rate, offset[i / 2 % 2]));
            sum[i / 2 % 2] += s[i];
        }
    }

    template <int N>
    INLINE void rescale_earlier(float (&accumulators)[N]) const {
        if (!has_followed) return;
        UNROLLED_FOR (int i = 0; i < N; i++) accumulators[i] *= rescale[i / 2 % 2];
    }

    INLINE float total(int r) const {
        const float pair = sum[r] + __shfl_xor_sync(kWholeWarp, sum[r], 1);
        return pair + __shfl_xor_sync(kWholeWarp, pair, 2);
    }

  private:
    // One multiply-add gives the exponent, as rate * s + offset. The offset is rounded, so it must be small:
    // beyond this the peak is subtracted first.
    static constexpr float kLargestOffset = 256.f;
    static constexpr float kLargestLag = 8.f;  // Weights of 2^8 are well inside the range of float16.
    float offset[2];
    bool has_followed;

    INLINE bool outgrows(float score, int r, float rate) const {
        const float lag = kExact ? 0.f : fminf(fmaxf(ptx::log2(sum[r]), 0.f), kLargestLag);
        return (score - peak[r]) * rate > lag;
    }

    template <int N>
    static INLINE float lane_max(const float (&s)[N], int r) {
        float even = s[2 * r], odd = s[2 * r + 1];  // Two chains, to halve the latency.
        UNROLLED_FOR (int i = 4 + 2 * r; i < N; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
        return fmaxf(even, odd);
    }
    static INLINE float quad_max(float highest) {
        highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, 1));
        return fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, 2));
    }
};

// A row's weighted values and the sum of its weights, over some of its keys.
template <int kDim>
struct alignas(32) RowSums {
    float out[kDim], peak, total;
};

// What the sums over a part of a row's keys count for, beside the part with the highest peak.
INLINE float share_of_part(float peak, float highest, float rate) {
    return peak == highest ? 1.f : ptx::exp2((peak - highest) * rate);  // Both may be -infinity.
}

INLINE float log_sum_exp(float peak, float total, float rate) {
    return total == 0.f ? -kInfinity : fmaf(peak, rate, log2f(total)) * 0.6931471805599453f;
}

}  // namespace cuspear::attention

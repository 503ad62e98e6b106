// Where sequences start, for a run of tokens that may cross from one into the next.
//
// Such runs stay full however short the sequences are. A tap that reaches back past a start is skipped, and
// not multiplied by 0, so no NaN crosses.
#pragma once
#include "common/divisor.cuh"
#include "common/packing.cuh"
#include "ptx/warp.cuh"

namespace cuspear::conv {

// A bit for each of kTokens tokens and the kPast before them. The unused tail counts as a sequence.
template <int kPast, int kTokens>
struct Starts {
    static constexpr int kWords = ceil_div(kPast + kTokens, 32);
    u32 words[kWords] = {};

    // By a whole warp, for the run from token `first` on. Sequences that are not packed have one `length`.
    INLINE Starts(const Packing& packing, const Divisor& length, int first) {
        const int origin = first - kPast;
        if (!packing.cu_seqlens) {
            UNROLLED_FOR (int i = 0; i < kWords; i++) {
                int token = max(origin + 32 * i + ptx::lane(), 0);
                words[i] = __ballot_sync(kWholeWarp, length.split_off(token) == 0);
            }
            return;
        }
        const int earlier = packing.find_by_warp(origin, [&](int n) { return packing.boundary(n); });
        for (int n = earlier + ptx::lane();; n += kWarpSize) {
            const int bit = n <= packing.count ? packing.boundary(n) - origin : 32 * kWords;
            UNROLLED_FOR (int i = 0; i < kWords; i++) words[i] |= bit >> 5 == i ? 1u << (bit & 31) : 0;
            if (__any_sync(kWholeWarp, bit >= 32 * kWords)) break;
        }
        UNROLLED_FOR (u32& word : words) word = __reduce_or_sync(kWholeWarp, word);
    }

    // Whether tap `tap` of token `index` < 32 - kPast lies in that token's own sequence.
    INLINE bool keeps(int index, int tap) const {
        return tap == kPast || !(words[0] & ((1u << (kPast - tap)) - 1) << (index + tap + 1));
    }

    template <int kCount>
    INLINE void skip() {
        static_assert(kPast + kCount <= 32 && kCount < 32);
        UNROLLED_FOR (int i = 0; i < kWords; i++)
            words[i] = __funnelshift_r(words[i], i + 1 < kWords ? words[i + 1] : 0, kCount);
    }
};

// For a run that lies in one sequence.
struct NoStarts {
    INLINE NoStarts(const Packing&, const Divisor&, int) {}
    INLINE bool keeps(int, int) const { return true; }
    template <int kCount>
    INLINE void skip() {}
};

}  // namespace cuspear::conv

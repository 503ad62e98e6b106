// The search for a cutoff: the highest rank at or above which a row's tokens weigh enough.
//
// For top-k each token weighs 1, and k is enough. For top-p it weighs its probability, and p of the total is.
// A round of the search tallies the weights by the next 8 bits of their ranks, which settles those bits of
// the cutoff. Nothing is sorted. The weights are integers, so the order of their sums does not matter.
//
// Options: kThreads, one for each digit; kTallyBytes.
#pragma once
#include "common/types.cuh"

namespace cuspear::sampling {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits, kFirstShift = 32 - kDigitBits;

struct Search {
    u32 found;   // The cutoff's leading digits, and then zeros.
    u64 needed;  // From the tokens that have those digits. 0 stands for top_p of all their weight.
};

struct Tally {
    u64 weights[kDigits];
    Search before;
};

// One round's tallies.
template <class C>
struct Round {
    static_assert(C::kThreads == kDigits && sizeof(Tally) == C::kTallyBytes);

    View<u8, 2> tallies;  // [row, byte]. Optional.
    int shift;            // Where its digit lies in a rank.
    float top_p;

    INLINE Tally& tally() const { return *reinterpret_cast<Tally*>(tallies.at(blockIdx.x)); }

    // The search after this round, or 0 if there is none. By the whole block, once, in a later launch.
    INLINE Search outcome() const {
        constexpr int kWarps = kDigits / kWarpSize;
        __shared__ u64 warp_sums[kWarps];
        __shared__ Search after;
        if (!tallies) return {};

        const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
        const u32 digit = kDigits - 1 - threadIdx.x;
        const Search before = tally().before;
        const u64 weight = tally().weights[digit];
        u64 from_digit = weight, total = 0;
        UNROLLED_FOR (int distance = 1; distance < kWarpSize; distance *= 2) {
            const u64 higher = __shfl_up_sync(kWholeWarp, from_digit, distance);
            if (lane >= distance) from_digit += higher;
        }
        if (lane == kWarpSize - 1) warp_sums[warp] = from_digit;
        __syncthreads();
        UNROLLED_FOR (int w = 0; w < kWarps; w++) {
            if (w == warp) from_digit += total;
            total += warp_sums[w];
        }

        // Some weight is always needed, so the peak stays however small top_p is.
        const u64 needed = before.needed ? before.needed : max(__double2ull_ru(double(top_p) * total), 1ull);
        const u64 above = from_digit - weight;
        if (above < needed && needed <= from_digit) after = {before.found | digit << shift, needed - above};
        __syncthreads();
        return after;
    }
};

}  // namespace cuspear::sampling

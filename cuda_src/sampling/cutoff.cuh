// The launches of the searches for top-k's cutoff, and then top-p's; see tally.cuh.
//
// One block per part of a row. Options: kTopP, whether tokens weigh their probabilities; and those of
// part.cuh and tally.cuh.
#pragma once
#include "common/activation.cuh"
#include "ptx/grid.cuh"
#include "sampling/part.cuh"
#include "sampling/tally.cuh"

namespace cuspear::sampling {

template <class C>
struct StartSearchArgs {
    View<const typename C::T, 2> logits;
    View<u8, 3> tallies;  // [round, row, byte]
    View<u32, 2> peaks;   // [row, part]: the highest rank.
    int vocab_size, rounds;
};

// Clears the tallies and, for top-p, finds the peaks.
template <class C>
__global__ void __launch_bounds__(C::kThreads) start_search(const __grid_constant__ StartSearchArgs<C> args) {
    ptx::wait_for_previous_launch();
    for (int round = blockIdx.y; round < args.rounds; round += gridDim.y)
        reinterpret_cast<Tally*>(args.tallies.at(round, blockIdx.x))->weights[threadIdx.x] = 0;
    if constexpr (C::kTopP) {
        const Part<C> part(args.logits, args.vocab_size);
        float peak = part.logit(0);
        UNROLLED_FOR (int i = 1; i < C::kPerThread; i++) peak = fmaxf(peak, part.logit(i));
        const u32 highest = block_max<C::kThreads>(rank_of(peak));
        if (threadIdx.x == 0) *args.peaks.at(blockIdx.x, blockIdx.y) = highest;
    }
}

// A block's sums for each digit, in shared memory, where only 32-bit additions are quick. Logits crowd into
// few digits, so lanes add to different copies.
template <class C>
struct DigitSums {
    static constexpr int kCopies = 8;
    static_assert(C::kThreads * C::kPerThread / kCopies < 1 << 12);  // So that terms can have 20 bits.
    Run<u32, 4> copies[kDigits][kCopies / 4];

    INLINE void clear(int digit) {
        UNROLLED_FOR (auto& run : copies[digit]) run = {};
    }
    INLINE void add(int digit, u32 term) {
        atomicAdd(&copies[digit][threadIdx.x % kCopies / 4].values[threadIdx.x % 4], term);
    }
    INLINE u64 total(int digit) const {
        u64 sum = 0;
        UNROLLED_FOR (const auto run : copies[digit]) {
            UNROLLED_FOR (u32 value : run.values) sum += value;
        }
        return sum;
    }
};

template <class C>
struct SearchRoundArgs {
    View<const typename C::T, 2> logits;
    View<const u32, 2> peaks;
    Round<C> previous, round;
    int vocab_size, top_k;
    float temperature;
};

template <class C>
INLINE float row_peak(const View<const u32, 2>& peaks) {
    u32 highest = kLowestRank;
    for (int part = threadIdx.x; part < gridDim.y; part += C::kThreads)
        highest = max(highest, *peaks.at(blockIdx.x, part));
    return value_of(block_max<C::kThreads>(highest));
}

// Top-p's weights have 39 bits after the point, summed as 19 and 20. The peak weighs 1.
template <class C>
__global__ void __launch_bounds__(C::kThreads) search_round(const __grid_constant__ SearchRoundArgs<C> args) {
    __shared__ DigitSums<C> sums[1 + C::kTopP];
    UNROLLED_FOR (auto& word : sums) word.clear(threadIdx.x);
    __syncthreads();
    ptx::wait_for_previous_launch();
    const Part<C> part(args.logits, args.vocab_size);
    const float peak = C::kTopP ? row_peak<C>(args.peaks) : 0.f, scale = kLog2E / args.temperature;
    const Search earlier = args.previous.outcome();

    // A first round takes all that an earlier search has kept, and a later one what has the digits found.
    const int shift = args.round.shift;
    const bool is_first = shift == kFirstShift;
    const u32 reach = is_first ? ~earlier.found : (kDigits << shift) - 1;
    UNROLLED_FOR (int i = 0; i < C::kPerThread; i++) {
        const float logit = part.logit(i);
        if (rank_of(logit) - earlier.found > reach) continue;
        const int digit = (rank_of(logit) >> shift) % kDigits;
        if constexpr (C::kTopP) {
            const float weight = 0x1p19f * (logit == peak ? 1.f : ptx::exp2((logit - peak) * scale));
            const u32 whole = __float2uint_rz(weight);
            sums[1].add(digit, whole);
            sums[0].add(digit, __float2uint_rz(0x1p20f * (weight - whole)));
        } else {
            sums[0].add(digit, 1);
        }
    }
    __syncthreads();

    Tally& tally = args.round.tally();
    u64 weight = sums[0].total(threadIdx.x);
    if constexpr (C::kTopP) weight += sums[1].total(threadIdx.x) << 20;
    if (weight) atomicAdd(tally.weights + threadIdx.x, weight);
    if (blockIdx.y == 0 && threadIdx.x == 0)
        tally.before = is_first ? Search{0, C::kTopP ? 0 : u64(args.top_k)} : earlier;
}

}  // namespace cuspear::sampling

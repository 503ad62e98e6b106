// The rank of the lowest logit that top-k, and then top-p, keep in a row.
//
// Each is the highest rank at or above which the tokens weigh enough: k if each weighs 1, or p of the total
// if each weighs its probability. It is found two bits at a time, a pass over the row for each. Nothing is
// sorted, and the sums have a fixed order.
//
// One block per row, which must start on a 16-byte boundary. Options: T; kThreads.
#pragma once
#include "common/activation.cuh"
#include "common/group_sum.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"
#include "sampling/ranks.cuh"

namespace cuspear::sampling {

template <class C>
struct Row {
    using T = typename C::T;
    static constexpr int kWidth = 16 / sizeof(T);
    // The leading bits of a rank that tell all values of T apart, rounded up to an even number.
    static constexpr int kRankBits = kSame<T, bf16> ? 16 : kSame<T, f16> ? 20 : 32;

    const T* logits;
    int length;

    // Calls visit(logit) for each of this thread's logits with a rank of at least `lowest`.
    template <class Visit>
    INLINE void for_each_from(u32 lowest, Visit visit) const {
        const float bound = value_of(max(lowest, kLowestRank));
        const auto offer = [&](float logit) {
            if (logit >= bound) visit(logit + 0.f);
        };
        const int packs = length / kWidth;
#pragma unroll 4
        for (int index = threadIdx.x; index < packs; index += C::kThreads) {
            const auto pack = Pack<T, kWidth>::load(logits + index * kWidth);
            float peak = pack[0];
            UNROLLED_FOR (int i = 1; i < kWidth; i++) peak = fmaxf(peak, pack[i]);
            if (peak >= bound) {  // Seldom, once the search has narrowed.
                UNROLLED_FOR (int i = 0; i < kWidth; i++) offer(pack[i]);
            }
        }
        if (const int id = packs * kWidth + threadIdx.x; id < length) offer(convert<float>(logits[id]));
    }

    // The highest rank, from `floor` on, at or above which the weights add up to `needed`.
    template <class Weigh>
    INLINE u32 highest_rank_with(float needed, u32 floor, Weigh weigh) const {
        constexpr int kTrials = 3;
        u32 found = 0;
        for (int shift = 30; shift >= 32 - kRankBits; shift -= 2) {
            float sums[kTrials] = {};
            for_each_from(max(found + (1u << shift), floor), [&](float logit) {
                const u32 steps = (rank_of(logit) - found) >> shift;
                const float weight = weigh(logit);
                UNROLLED_FOR (u32 i = 0; i < kTrials; i++) sums[i] += steps > i ? weight : 0.f;
            });
            u32 passed = 0;
            UNROLLED_FOR (int i = 0; i < kTrials; i++) passed += group_sum<C::kThreads>(sums[i]) >= needed;
            found += passed << shift;
        }
        return max(found, floor);
    }
};

template <class C>
struct CutoffArgs {
    View<const typename C::T, 2> logits;
    View<u32, 1> cutoffs;
    int vocab_size, top_k;
    float top_p, temperature;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) cutoff(const __grid_constant__ CutoffArgs<C> args) {
    ptx::wait_for_previous_launch();
    const Row<C> row{args.logits.at(blockIdx.x), args.vocab_size};
    u32 lowest = 0;
    if (args.top_k < args.vocab_size)
        lowest = row.highest_rank_with(args.top_k, 0, [](float) { return 1.f; });
    if (args.top_p < 1.f) {
        u32 highest = kLowestRank;
        row.for_each_from(lowest, [&](float logit) { highest = max(highest, rank_of(logit)); });
        const float peak = value_of(block_max<C::kThreads>(highest)), scale = kLog2E / args.temperature;
        const auto weigh = [=](float logit) {
            return logit == peak ? 1.f : ptx::exp2((logit - peak) * scale);
        };
        float total = 0.f;
        row.for_each_from(lowest, [&](float logit) { total += weigh(logit); });
        // The peak weighs 1, so it stays however small top_p is.
        lowest = row.highest_rank_with(fmaxf(args.top_p * group_sum<C::kThreads>(total), 1.f), lowest, weigh);
    }
    if (threadIdx.x == 0) *args.cutoffs.at(blockIdx.x) = lowest;
}

}  // namespace cuspear::sampling

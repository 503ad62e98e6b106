// The best token in each part of a row of logits.
//
// The largest of logit / temperature + Gumbel noise is a draw from softmax(logit / temperature), so sampling
// is the same search as greedy decoding. The noise is a hash of (seed, count, id): nothing is carried from
// one token to the next, and how a row is split does not matter.
//
// One block per part of a row. Options: kNoisy, and those of part.cuh and tally.cuh.
#pragma once
#include "ptx/grid.cuh"
#include "sampling/part.cuh"
#include "sampling/tally.cuh"

namespace cuspear::sampling {

// Output `index` of the generator SplitMix64.
INLINE u64 split_mix(u64 seed, u32 index) {
    u64 z = seed + (index + 1ull) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

// The large values, which decide a draw, come from a small `uniform`, where a float keeps all 32 bits.
INLINE float gumbel(u64 bits) {
    const float uniform = fminf((float(u32(bits >> 32)) + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f);
    return -logf(-log1pf(-uniform));
}

template <class C>
struct CandidatesArgs {
    View<const typename C::T, 2> logits;
    Round<C> last_round;  // Of the search for the lowest rank that may be drawn.
    View<const i64, 1> seeds;
    View<const int, 1> counts;
    View<u64, 2> best;  // [row, part]
    int vocab_size;
    float logit_scale, noise_scale;  // Their ratio is the temperature. Neither is above 1, so none overflows.
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) candidates(const __grid_constant__ CandidatesArgs<C> args) {
    ptx::wait_for_previous_launch();
    const int row = blockIdx.x;
    const Part<C> part(args.logits, args.vocab_size);
    const u64 stream = C::kNoisy ? split_mix(*args.seeds.at(row), *args.counts.at(row)) : 0;
    const u32 cutoff = C::kNoisy ? args.last_round.outcome().found : 0;
    u64 best = 0;
    UNROLLED_FOR (int i = 0; i < C::kPerThread; i++) {
        const int id = part.id(i);
        float score = part.logit(i);
        if (rank_of(score) < cutoff) continue;
        if constexpr (C::kNoisy)
            score = score * args.logit_scale + gumbel(split_mix(stream, id)) * args.noise_scale;
        best = max(best, candidate(score, id));
    }
    best = block_max<C::kThreads>(best);
    if (threadIdx.x == 0) *args.best.at(row, blockIdx.y) = best;
}

}  // namespace cuspear::sampling

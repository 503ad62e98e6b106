// Runs of tokens, and the numbering of the pieces that sequences are cut into.
#pragma once
#include "common/packing.cuh"
#include "kda/chunk.cuh"

namespace cuspear::kda {

// Consecutive tokens of one sequence.
struct TokenRun {
    int batch, token, length;

    static INLINE TokenRun of(const Packing& packing, int sequence) {
        const Span span = packing.span(sequence);
        return {span.batch, span.begin, max(span.end - span.begin, 0)};
    }
    INLINE int chunks() const { return ceil_div(length, kChunkTokens); }
    // What is left from chunk `index` on; past the end, the length is 0 or less.
    INLINE TokenRun from_chunk(int index) const {
        return {batch, token + index * kChunkTokens, length - index * kChunkTokens};
    }
    INLINE bool has_mine(int odd) const { return 2 * quad() + odd < length; }
    INLINE int my_token(int odd) const { return token + 2 * quad() + odd; }
};

// Each piece of kChunks chunks has a slot, and those of a sequence are consecutive. See
// kernels/kda/inputs.py.
template <int kChunks>
struct Slot {
    static constexpr int kTokens = kChunks * kChunkTokens;

    TokenRun run;    // Without tokens, if the slot is spare.
    bool is_unused;  // They lie past the last packed sequence.

    static INLINE int first_of(const Packing& packing, int sequence) {
        return packing.cu_seqlens ? packing.boundary(sequence) / kTokens + sequence
                                  : sequence * ceil_div(packing.tokens, kTokens);
    }

    // By a whole warp.
    static INLINE Slot at(const Packing& packing, int slot) {
        const auto first = [&](int sequence) { return first_of(packing, sequence); };
        const int sequence = packing.cu_seqlens ? packing.find_by_warp(slot, first) : slot / first(1);
        const int piece = slot - first(sequence);
        TokenRun run = TokenRun::of(packing, sequence).from_chunk(piece * kChunks);
        run.length = piece < 0 ? 0 : clamp(run.length, 0, kTokens);
        // Telling the compiler that the warp agrees lets it keep these in uniform registers.
        const auto uniform = [](int x) { return __shfl_sync(kWholeWarp, x, 0); };
        return {{uniform(run.batch), uniform(run.token), uniform(run.length)}, sequence == packing.count};
    }
};

}  // namespace cuspear::kda

// The gradients of the delta rule take two steps. In the terms of kda/chunk.cuh, with X the gradient of the
// state that a chunk leaves and Y = scale s dO:
//
// 1. Two scans, in which value columns are independent. One goes forwards and recomputes U; the other does
//
//        B = -r M' (P' Y + Kr X)        X <- e(15, -1) X + Qp' Y + Kp' B
//
//    backwards, where B is the gradient of what the keys recall. They record U and B on a Tape, with S and X
//    once in each span of a few chunks.
// 2. Given U and B, key channels are independent, and so are spans. See channel.cuh.
//
// Options: kSpanChunks; Kept, the type of the recorded states.
#pragma once
#include "kda/chunk_state.cuh"

namespace cuspear::kda {

template <class C>
struct Tape {
    static constexpr int kSpanTokens = C::kSpanChunks * kChunkTokens;

    View<float, 4> updates, recalls;  // U and B: [batch, head, strip, token], then the strip's columns.
    View<typename C::Kept, 3> entries,
        exits;                 // S before a span and X after it: [slot, head, strip], then data.
    View<float, 3> strengths;  // [batch, token, head], from strengths.cuh.
    View<float, 3> key_factors, query_factors;  // r and s, likewise.

    // The spans of a sequence lie in slots, one after another from this one on.
    static INLINE int first_slot(const Packing& packing, int sequence) {
        return packing.cu_seqlens ? packing.boundary(sequence) / kSpanTokens + sequence
                                  : sequence * ceil_div(packing.tokens, kSpanTokens);
    }
};

// The tokens of the span in a slot. A spare slot has none.
struct SlotTokens {
    TokenRun run;
    bool is_unused;  // They lie past the last packed sequence.

    template <class C>
    static INLINE SlotTokens of(const Packing& packing, int slot) {
        const auto first = [&](int sequence) { return Tape<C>::first_slot(packing, sequence); };
        const int sequence = packing.cu_seqlens ? packing.find(slot, first) : slot / first(1);
        const int span = slot - first(sequence);
        TokenRun run = TokenRun::of(packing, sequence).from_chunk(span * C::kSpanChunks);
        run.length = span < 0 ? 0 : clamp(run.length, 0, Tape<C>::kSpanTokens);
        // Telling the compiler that the warp agrees lets it keep these in uniform registers.
        const auto uniform = [](int x) { return __shfl_sync(kWholeWarp, x, 0); };
        return {{uniform(run.batch), uniform(run.token), uniform(run.length)}, sequence == packing.count};
    }
};

// Which scan a block belongs to. Each sequence and head has `parts` blocks in each direction.
struct ScanJob {
    int sequence, head, part;
    bool goes_back;

    static INLINE ScanJob of_block(int heads, int parts) {
        const int scan = blockIdx.x / parts;
        return {scan / 2 / heads, scan / 2 % heads, int(blockIdx.x % parts), scan % 2 == 0};
    }
};

// Each is optional: [sequence, head, channel, column].
struct StateEnds {
    View<const float, 4> entry, dfinal;
    View<float, 4> dentry;

    INLINE const View<const float, 4>& start(bool goes_back) const { return goes_back ? dfinal : entry; }
};

}  // namespace cuspear::kda

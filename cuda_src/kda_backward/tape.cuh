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
// A short sequence needs neither step; see short_gradients.cuh.
//
// Options: T; kSpanChunks.
#pragma once
#include "kda/chunk_state.cuh"
#include "kda/token_run.cuh"

namespace cuspear::kda {

// Each is optional: [sequence, head, channel, column].
struct EndStates {
    View<const float, 4> entry, dfinal;
    View<float, 4> dentry;
};

template <class C>
struct Tape {
    static constexpr int kSpanTokens = C::kSpanChunks * kChunkTokens;

    struct Span {
        TokenRun run;             // Without tokens, if the slot is spare.
        bool is_unused;           // They lie past the last packed sequence.
        int has_entry, has_exit;  // Else that state is 0.
        int record;               // Where its states are; see first_record.
    };

    // U and B: [batch, head, strip, token], then the strip's columns.
    View<float, 4> updates, recalls;
    // S before a span and X after it: [record, head, strip], then data. They are absent if no sequence can
    // have two spans, for then the EndStates are all that is needed.
    View<typename C::T, 3> entries, exits;
    // [batch, token, head]: beta as strengths.cuh gives it, r and s.
    View<float, 3> strengths, key_factors, query_factors;
    // Each span has a slot, and those of a sequence are consecutive. Packed sequence n has those from
    // boundary(n) / 2^slot_shift + n spare_slots on.
    int slot_shift, spare_slots;
    int skipped;                            // Sequences of up to this many tokens are not on the tape.
    int has_first_entries, has_last_exits;  // Without a state, or its gradient, those are 0 and not recorded.

    INLINE int first_slot(const Packing& packing, int sequence) const {
        return packing.cu_seqlens ? (packing.boundary(sequence) >> slot_shift) + sequence * spare_slots
                                  : sequence * ceil_div(packing.tokens, kSpanTokens);
    }

    // A sequence's spans have consecutive records. Without a state, only those that end or begin inside it
    // use theirs, and so it may share its last record with the next sequence.
    INLINE int first_record(const Packing& packing, int sequence) const {
        if (has_first_entries) return first_slot(packing, sequence);
        return packing.cu_seqlens ? packing.boundary(sequence) / kSpanTokens
                                  : first_slot(packing, sequence) - sequence;
    }

    // By a whole warp.
    INLINE Span span_at(const Packing& packing, int slot) const {
        const auto first = [&](int sequence) { return first_slot(packing, sequence); };
        const int sequence = packing.cu_seqlens ? packing.find_by_warp(slot, first) : slot / first(1);
        const int piece = slot - first(sequence);
        const TokenRun whole = TokenRun::of(packing, sequence),
                       run = whole.from_chunk(piece * C::kSpanChunks);
        const int length = piece < 0 || whole.length <= skipped ? 0 : clamp(run.length, 0, kSpanTokens);
        // Telling the compiler that the warp agrees lets it keep these in uniform registers.
        const auto uniform = [](int x) { return __shfl_sync(kWholeWarp, x, 0); };
        return {{uniform(run.batch), uniform(run.token), uniform(length)},
                sequence == packing.count,
                uniform(piece > 0 || has_first_entries),
                uniform(run.length > kSpanTokens || has_last_exits),
                uniform(entries ? first_record(packing, sequence) + piece : sequence)};
    }

    INLINE const auto& rows(bool goes_back) const { return goes_back ? recalls : updates; }
    INLINE const auto& states(bool goes_back) const { return goes_back ? exits : entries; }
};

// What the scans read and write, beside Inputs that have the tape's strengths as beta and a scale of 1.
template <class C>
struct Recording {
    View<const typename C::T, 4> v, dy;
    EndStates states;
    Tape<C> tape;
    float scale;

    INLINE const auto& given(bool goes_back) const { return goes_back ? dy : v; }
    INLINE const auto& start(bool goes_back) const { return goes_back ? states.dfinal : states.entry; }
};

}  // namespace cuspear::kda

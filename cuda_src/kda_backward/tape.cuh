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
// Options: T; kSpanChunks; Kept, the type of the recorded states.
#pragma once
#include "kda/chunk_state.cuh"
#include "kda/token_run.cuh"

namespace cuspear::kda {

template <class C>
struct Tape {
    using Span = Slot<C::kSpanChunks>;
    static constexpr int kSpanTokens = Span::kTokens;

    // U and B: [batch, head, strip, token], then the strip's columns.
    View<float, 4> updates, recalls;
    // S before a span and X after it: [slot, head, strip], then data.
    View<typename C::Kept, 3> entries, exits;
    // [batch, token, head]: beta as strengths.cuh gives it, r and s.
    View<float, 3> strengths, key_factors, query_factors;

    INLINE const auto& rows(bool goes_back) const { return goes_back ? recalls : updates; }
    INLINE const auto& states(bool goes_back) const { return goes_back ? exits : entries; }
};

// What the scans read and write, beside Inputs that have the tape's strengths as beta and a scale of 1.
template <class C>
struct Recording {
    View<const typename C::T, 4> v, dy;
    View<const float, 4> entry, dfinal;  // Optional, as is the next: [sequence, head, channel, column].
    View<float, 4> dentry;
    Tape<C> tape;
    float scale;

    INLINE const auto& given(bool goes_back) const { return goes_back ? dy : v; }
    INLINE const auto& start(bool goes_back) const { return goes_back ? dfinal : entry; }
};

}  // namespace cuspear::kda

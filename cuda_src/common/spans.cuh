// Where each sequence of a batch lies, packed or not. See kernels/spans.py.
#pragma once
#include "common/types.cuh"

namespace cuspear {

struct Span {
    int batch;       // The row of the data.
    int begin, end;  // Tokens of that row.
};

// When they are packed, the tokens after the last sequence are one more span, number `count`.
struct Spans {
    View<const int, 1> cu_seqlens;  // Optional.
    int count;
    int tokens;  // Of a batch row.

    // Clamped, so that malformed offsets cannot lead out of bounds.
    INLINE int boundary(int n) const { return n > count ? tokens : clamp(*cu_seqlens.at(n), 0, tokens); }
    INLINE Span operator[](int n) const {
        return cu_seqlens ? Span{0, boundary(n), boundary(n + 1)} : Span{n, 0, tokens};
    }
    INLINE bool is_sequence(int n) const { return n < count; }
};

}  // namespace cuspear

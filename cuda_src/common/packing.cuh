// Where sequences lie: each in a row of the batch, or packed one after another in a single row.
#pragma once
#include "common/types.cuh"

namespace cuspear {

struct Span {
    int batch;       // The row of the data.
    int begin, end;  // Tokens of that row.
};

struct Packing {
    View<const int, 1> cu_seqlens;  // Optional.
    int count;                      // Of sequences. If packed, sequence `count` is the unused tail.
    int tokens;                     // Of a batch row.

    // Where packed sequence n starts. Clamped, so that malformed offsets cannot lead out of bounds.
    INLINE int boundary(int n) const { return n > count ? tokens : clamp(*cu_seqlens.at(n), 0, tokens); }
    INLINE int length(int n) const { return cu_seqlens ? max(boundary(n + 1) - boundary(n), 0) : tokens; }
    INLINE Span span(int n) const {
        return cu_seqlens ? Span{0, boundary(n), boundary(n + 1)} : Span{n, 0, tokens};
    }

    // The packed sequence that owns `slot`. Work on pieces of size S is numbered without a prefix sum by
    // first_slot(n) = boundary(n) / S + n, which leaves each sequence enough slots and at most one too many.
    template <class FirstSlot>
    INLINE int find(int slot, FirstSlot first_slot) const {
        int sequence = 0;
        for (int last = count; sequence < last;) {
            const int middle = last - (last - sequence) / 2;
            if (first_slot(middle) <= slot) {
                sequence = middle;
            } else {
                last = middle - 1;
            }
        }
        return sequence;
    }

    // The same for a whole warp that wants one slot. Each step tries 32 sequences, and not one.
    template <class FirstSlot>
    INLINE int find_by_warp(int slot, FirstSlot first_slot, int lane = threadIdx.x % kWarpSize) const {
        int sequence = 0;
        for (int last = count; sequence < last;) {
            const int stride = ceil_div(last - sequence, kWarpSize);
            const int tried = sequence + (lane + 1) * stride;
            sequence +=
                stride * __popc(__ballot_sync(kWholeWarp, tried <= last && first_slot(tried) <= slot));
            last = min(last, sequence + stride - 1);
        }
        return sequence;
    }
};

}  // namespace cuspear

// Cutting sequences into runs of kSteps tokens, and numbering the runs of all sequences as slots.
//
// A packed sequence's length is known only on the device, so it gets a slot for each multiple of kSteps that
// it spans and one more, which may be spare. With kCrosses there is one row, cut without regard to sequences.
#pragma once
#include "common/divisor.cuh"
#include "common/packing.cuh"

namespace cuspear::conv {

struct Slot {
    int sequence, batch, first;
    int own;   // Tokens; negative if the slot is spare. An empty sequence has a run without any.
    int left;  // From the first token to where the inputs end. There are none past the last packed sequence.
    bool opens;  // No inputs lie before it.
};

// `runs` are those of a batch row, if not packed. With kOfWarp, a whole warp must ask for the same slot.
template <int kSteps, bool kCrosses, bool kOfWarp>
INLINE Slot slot_at(int slot, const Packing& packing, const Divisor& runs) {
    if constexpr (kCrosses) {
        const int first = slot * kSteps, own = min(packing.tokens - first, kSteps);
        const int end = packing.cu_seqlens ? packing.boundary(packing.count) : packing.tokens;
        return {0, 0, first, own > 0 ? own : -1, end - first, first == 0};
    } else {
        int sequence = slot, run;
        if (packing.cu_seqlens) {
            const auto first_slot = [&](int n) { return packing.boundary(n) / kSteps + n; };
            sequence = kOfWarp ? packing.find_by_warp(slot, first_slot) : packing.find(slot, first_slot);
            run = slot - first_slot(sequence);
        } else {
            run = runs.split_off(sequence);
        }
        const Span span = packing.span(sequence);
        const bool is_sequence = sequence < packing.count;
        const int length = max(span.end - span.begin, 0);
        if (run < 0 || run >= max(ceil_div(length, kSteps), int(is_sequence)) ||
            !(is_sequence || packing.cu_seqlens))
            return {0, 0, 0, -1};
        const int left = length - run * kSteps;
        return {sequence, span.batch, span.begin + run * kSteps, min(left, kSteps), is_sequence ? left : 0,
                run == 0};
    }
}

}  // namespace cuspear::conv

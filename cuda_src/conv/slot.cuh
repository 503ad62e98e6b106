// Cutting sequences into runs of kSteps tokens, and numbering the runs of all sequences as slots.
//
// A packed sequence's length is known only on the device, so it gets a slot for each multiple of kSteps that
// it spans and one more, which may be empty.
#pragma once
#include "common/divisor.cuh"
#include "common/packing.cuh"

namespace cuspear::conv {

// With kOfWarp, a whole warp must ask for the same slot.
template <int kSteps, bool kOfWarp = false>
struct Slot {
    int sequence, run;

    // `runs` are those of a batch row, if not packed.
    INLINE Slot(int slot, const Packing& packing, const Divisor& runs) {
        if (!packing.cu_seqlens) {
            run = runs.split_off(slot);
            sequence = slot;
            return;
        }
        const auto first_slot = [&](int n) { return packing.boundary(n) / kSteps + n; };
        sequence = kOfWarp ? packing.find_by_warp(slot, first_slot) : packing.find(slot, first_slot);
        run = slot - first_slot(sequence);
    }
};

}  // namespace cuspear::conv

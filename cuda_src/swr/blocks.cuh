// Cutting sequences into blocks of 16 tokens, and numbering the blocks of all sequences as one run of slots.
//
// A sequence's blocks have consecutive slots. Its phase and, when packed, its length are known only on the
// device, so it gets enough slots for the worst case and the last of them may be empty.
#pragma once
#include "common/divisor.cuh"
#include "common/packing.cuh"

namespace cuspear::swr {

constexpr int kSteps = 16;

// In a thread block of any shape.
INLINE int lane_of_patch() { return (threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize; }

// Some of the steps of a block.
struct Steps {
    u32 mask;

    // Steps [begin, end); either may lie outside the block.
    static INLINE Steps between(int begin, int end) {
        return {((1u << clamp(end, 0, kSteps)) - 1) & (~0u << clamp(begin, 0, kSteps))};
    }
    INLINE bool empty() const { return mask == 0; }
    INLINE bool whole() const { return mask == (1u << kSteps) - 1; }
    INLINE bool contains(int step) const { return mask & (1u << step); }
    INLINE Steps only_if(bool wanted) const { return {wanted ? mask : 0}; }
};

struct Block {
    int sequence;   // The row of the state.
    int batch;      // The row of the data.
    int token;      // Of step 0, which lies before the first token when a sequence resumes inside a block.
    Steps read;     // The steps that hold this sequence's tokens.
    Steps written;  // The same, or tokens past the last packed sequence: unread, so their results are 0.
    Steps before;   // What the sequence's previous block writes.
    Steps starts;   // In a bundle, where further sequences do; see bundles.cuh.
    bool opens, closes;  // Whether this is the sequence's first block in this call; its last.
};

struct Sequences {
    Packing packing;
    View<const int, 1> position;  // Optional: each sequence's earlier tokens, modulo 16.
    Divisor slots;  // Of each sequence; if packed, beyond one for each multiple of 16 that it spans.

    // Any slot is accepted; one that holds no tokens gives empty steps. With kByWarp a whole warp must call
    // this, for slots that lie near each other.
    template <bool kByWarp = true>
    INLINE Block block_at(int slot) const {
        Block block = {};
        const int count = packing.count, tokens = packing.tokens;
        int index, begin = 0, end = tokens;
        if (packing.cu_seqlens) [[unlikely]] {
            const auto first_slot = [&](int n) { return packing.boundary(n) / kSteps + n * slots.value; };
            block.sequence = kByWarp ? find_by_warp(slot, first_slot) : packing.find(slot, first_slot);
            index = slot - first_slot(block.sequence);
            begin = packing.boundary(block.sequence);
            end = packing.boundary(block.sequence + 1);
        } else {
            block.batch = slot;
            index = slots.split_off(block.batch);
            block.sequence = block.batch;
            if (slot < 0 || block.batch >= count) return {};
        }
        if (index < 0 || index > tokens / kSteps + 1) return {};

        const bool is_real = block.sequence < count;
        const int phase = position && is_real ? *position.at(block.sequence) & (kSteps - 1) : 0;
        block.token = begin - phase + index * kSteps;
        block.written = Steps::between(begin - block.token, end - block.token);
        block.read = block.written.only_if(is_real);
        block.before = Steps::between(begin - block.token + kSteps, kSteps).only_if(index > 0);
        block.opens = index == 0;
        block.closes = end - block.token <= kSteps;
        return block;
    }

  private:
    // The warp finds the least of its slots together, and each lane walks on from there.
    template <class FirstSlot>
    INLINE int find_by_warp(int slot, FirstSlot first_slot) const {
        int sequence = packing.find_by_warp(__reduce_min_sync(kWholeWarp, slot), first_slot, lane_of_patch());
#pragma unroll 1
        while (sequence < packing.count && first_slot(sequence + 1) <= slot) sequence++;
        return sequence;
    }
};

}  // namespace cuspear::swr

// How threads share the work. A thread block is a patch of kColumns x kRows threads: a column is kChannels
// channels of a head, and a row is a slot. Neighbouring rows pass sums through shared memory. The first row,
// and in a backward pass the last, is a halo: it repeats a block of the neighbouring patch, only for that
// sum.
#pragma once
#include "swr/blocks.cuh"

namespace cuspear::swr {

struct Patches {
    int heads, dim;
    Divisor columns_per_head;  // With idle ones, where lanes must come in whole groups.
    // Consecutive thread blocks should be neighbours in memory. They go down the slots if `down_first`, as
    // for long sequences in time-major order, and else across the columns; there are `run` of them that way.
    Divisor run;
    int down_first;
};

// One thread's work.
template <class C, bool kBackward>
struct Cell {
    int head, channel;
    Block block;         // Empty for a thread with no work.
    bool is_halo_above;  // It supplies w to the next row.
    bool is_halo_below;  // It supplies p to the previous row.

    INLINE Cell(const Patches& patches, const Sequences& sequences) {
        int slow = blockIdx.x;
        const int fast = patches.run.split_off(slow);
        const int across = patches.down_first ? slow : fast, down = patches.down_first ? fast : slow;
        head = across * C::kColumns + threadIdx.x;
        channel = patches.columns_per_head.split_off(head) * C::kChannels;
        block = sequences.block_at(int(down * (C::kRows - 1 - kBackward) + threadIdx.y) - 1);

        is_halo_above = threadIdx.y == 0;
        is_halo_below = kBackward && threadIdx.y == C::kRows - 1;
        const bool exists = head < patches.heads && channel < patches.dim;
        const bool is_needed = !(is_halo_above && block.closes) && !(is_halo_below && block.opens);
        block.read = block.read.only_if(exists && is_needed);
        block.written = block.written.only_if(exists && !is_halo());
    }

    INLINE bool is_halo() const { return is_halo_above || is_halo_below; }
};

// A sum for each channel of each thread, in shared memory. A halo's outer neighbour is the halo itself.
template <class C>
struct Exchange {
    float sums[C::kChannels][C::kRows][C::kColumns];

    INLINE void publish(const float (&mine)[C::kChannels], int row = threadIdx.y, int column = threadIdx.x) {
        UNROLLED_FOR (int c = 0; c < C::kChannels; c++) sums[c][row][column] = mine[c];
    }
    INLINE auto of_row(int row, int column = threadIdx.x) const {
        return [this, row = clamp(row, 0, C::kRows - 1), column](int c) { return sums[c][row][column]; };
    }
};

}  // namespace cuspear::swr

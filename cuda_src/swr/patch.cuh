// How threads share the work. A thread block is a patch of kColumns x kRows threads: a column is kChannels
// channels of a head, and a row is a slot. Neighbouring rows pass sums through shared memory. The first row,
// and in a backward pass the last, is a halo: it repeats a block of the neighbouring patch, only for that
// sum. With kBundled, the slots are those of bundles.cuh.
#pragma once
#include "swr/bundles.cuh"
#include "swr/shifted_tile.cuh"

namespace cuspear::swr {

struct Patches {
    int heads, dim;
    Divisor columns_per_head;  // With idle ones, where lanes must come in whole groups.
    // Consecutive thread blocks should be neighbours in memory. They go down the slots if `down_first`, as
    // for long sequences in time-major order, and else across the columns; there are `run` of them that way.
    Divisor run;
    int down_first;

    // How many patches lie before this one, across and down.
    INLINE int2 corner() const {
        int slow = blockIdx.x;
        const int fast = run.split_off(slow);
        return down_first ? int2{slow, fast} : int2{fast, slow};
    }
};

template <class C, class T, int kChannels>
using Tile = Either<C::kShifted, ShiftedTile<T, kChannels, C::kColumns * C::kRows>,
                    Either<C::kTimeMajor, TimeMajorTile<T, kChannels>, TokenMajorTile<T, kChannels>>>;

template <class C>
using Slots = Either<C::kBundled, Bundles, Sequences>;

// One thread's work.
template <class C, bool kBackward>
struct Cell {
    int head, channel;
    Block block;  // Empty for a thread with no work.
    struct {
        Steps read, written;
    } head_steps;        // The block's steps, even in an idle column of a head.
    bool is_halo_above;  // It supplies w to the next row.
    bool is_halo_below;  // It supplies p to the previous row.

    INLINE Cell(const Patches& patches, const Slots<C>& slots, int row = threadIdx.y)
        : Cell(patches, slots.block_at(slot(patches, row)), row, patches.corner().x) {}

    INLINE Cell(const Patches& patches, const Block& block_of_row, int row, int across)
        : block(block_of_row) {
        head = across * C::kColumns + threadIdx.x;
        channel = patches.columns_per_head.split_off(head) * C::kChannels;

        is_halo_above = row == 0;
        is_halo_below = kBackward && row == C::kRows - 1;
        const bool is_needed = !(is_halo_above && block.closes) && !(is_halo_below && block.opens);
        head_steps.read = block.read.only_if(head < patches.heads && is_needed);
        head_steps.written = block.written.only_if(head < patches.heads && !is_halo());
        block.read = head_steps.read.only_if(channel < patches.dim);
        block.written = head_steps.written.only_if(channel < patches.dim);
    }

    static INLINE int slot(const Patches& patches, int row) {
        return patches.corner().y * (C::kRows - 1 - kBackward) + row - 1;
    }

    INLINE bool is_halo() const { return is_halo_above || is_halo_below; }
    INLINE Steps starts() const { return block.starts.only_if(C::kBundled); }

    // Whether there is nothing to write, as in the many spare slots of bundles. By the whole patch.
    INLINE bool is_patch_idle() const { return C::kBundled && __syncthreads_and(block.written.empty()); }

    // Writes this thread's steps from `channel` on, if `wanted`. A time-major patch must call this together.
    template <class Values, class T>
    INLINE void store(const Values& tile, const View<T, 4>& view, int channel, bool wanted = true) const {
        const Place<T> to = place(view, block, head, channel);
        if constexpr (C::kShifted) {
            const bool is_last_row = threadIdx.y == C::kRows - 1 - kBackward;
            const Seams seams = {block.before.only_if(threadIdx.y > 1), !is_last_row && !block.closes};
            tile.store(to, block.written.only_if(wanted), seams);
        } else {
            tile.store(to, block.written.only_if(wanted));
        }
    }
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

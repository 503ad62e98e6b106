// A time-major tile that may start anywhere: in rows of an odd length, in packed sequences, or after a state.
//
// Memory is accessed in aligned runs of 16 bytes. A run that two blocks share is read by both, and written by
// the later one, which gets the rest through shared memory.
#pragma once
#include "common/realign.cuh"
#include "swr/tile.cuh"

namespace cuspear::swr {

// How a tile meets those of the neighbouring rows of its patch.
struct Seams {
    Steps inherited;  // The steps of the row above whose last run this thread writes.
    bool hands_on;    // Whether the row below does that for this one.
};

template <class T, int kChannels, int kThreads>
struct ShiftedTile {
    using Row = Pack<T, kSteps>;
    Row rows[kChannels] = {};

    // Steps outside `steps` become zero.
    INLINE void load(Place<const T> from, Steps steps) {
        Window runs[kChannels];
        UNROLLED_FOR (int c = 0; c < kChannels; c++)
            runs[c].load(from.origin + c * from.channel_stride, steps.mask);
        UNROLLED_FOR (int c = 0; c < kChannels; c++) {
            runs[c].drop(Window::past_boundary(from.origin + c * from.channel_stride));
            UNROLLED_FOR (int i = 0; i < Row::kWords; i++)
                rows[c].words[i] = runs[c].words[i] & bits_of(steps, i);
        }
    }

    // By the whole thread block.
    INLINE void store(Place<T> to, Steps steps, Seams seams) const {
        __shared__ uint4 last_runs[kChannels][kThreads];
        const int thread = threadIdx.y * blockDim.x + threadIdx.x;
        Window runs[kChannels];  // The previous block's last run, and then this block.
        __syncthreads();         // An earlier tile's have been read.
        UNROLLED_FOR (int c = 0; c < kChannels; c++) {
            UNROLLED_FOR (int i = 0; i < Row::kWords; i++) runs[c].words[4 + i] = rows[c].words[i];
            last_runs[c][thread] = runs[c].get_run(kSteps / kRunSteps);
        }
        __syncthreads();
        if (steps.empty()) return;

        const u32 held = steps.mask << kRunSteps | seams.inherited.mask >> (kSteps - kRunSteps);
        const u32 kept = seams.hands_on ? (1u << kSteps) - 1 : ~0u;
        UNROLLED_FOR (int c = 0; c < kChannels; c++) {
            T* const start = to.origin + c * to.channel_stride;
            const int to_boundary = (kRunSteps - Window::past_boundary(start)) % kRunSteps;
            runs[c].set_run(0, last_runs[c][max(thread - int(blockDim.x), 0)]);
            runs[c].drop(to_boundary);
            runs[c].store(start - kRunSteps + to_boundary, held >> to_boundary & kept);
        }
    }

    INLINE float operator()(int t, int c) const { return rows[c][t]; }
    INLINE void set(int t, int c, float value) { rows[c].set(t, value); }

  private:
    static constexpr int kRunSteps = 16 / sizeof(T);
    using Window = AlignedRuns<T, kSteps / kRunSteps + 1>;

    // Ones in those bits of a row's word that hold one of `steps`.
    static INLINE u32 bits_of(Steps steps, int word) {
        if (!kIsHalf<T>) return steps.contains(word) ? ~0u : 0;
        return (steps.contains(2 * word) ? 0xffffu : 0) | (steps.contains(2 * word + 1) ? 0xffff0000u : 0);
    }
};

}  // namespace cuspear::swr

// A thread's share of an array: the 16 steps of one block for kChannels channels, held as in memory.
#pragma once
#include "common/pack.cuh"
#include "ptx/address.cuh"
#include "swr/blocks.cuh"

namespace cuspear::swr {

// Where a tile lies: its step 0 and first channel, and the strides from there.
template <class T>
struct Place {
    T* origin;
    i64 step_stride, channel_stride;

    // Whole blocks skip the tests. The branch also keeps the compiler from scheduling the use of one load,
    // and so a wait for it, before the later loads have been issued.
    template <class Visit>
    INLINE void for_each_step(Steps steps, Visit visit) const {
        if (steps.whole()) [[likely]] {
            walk(visit);
        } else {
            for_some_steps(steps, visit);
        }
    }
    template <class Visit>
    INLINE void for_some_steps(Steps steps, Visit visit) const {
        if (steps.empty()) return;
        walk([&](int t, T* at) {
            if (steps.contains(t)) visit(t, at);
        });
    }

  private:
    template <class Visit>
    INLINE void walk(Visit visit) const {
        T* at = origin;
        UNROLLED_FOR (int t = 0; t < kSteps; t++) {
            at = ptx::advance(at, t ? step_stride : 0);
            visit(t, at);
        }
    }
};

// Views are indexed [batch, token, head, channel], whatever their order in memory.
template <class T>
INLINE Place<T> place(const View<T, 4>& view, const Block& block, int head, int channel) {
    return {view.at(block.batch, block.token, head, channel), view.stride[1], view.stride[3]};
}

// Channels are contiguous and aligned, so each step is one access. With one channel any strides will do.
template <class T, int kChannels>
struct TokenMajorTile {
    using Row = Pack<T, kChannels>;
    Row rows[kSteps] = {};

    // Steps outside `steps` stay zero.
    INLINE void load(Place<const T> from, Steps steps) {
        from.for_each_step(steps, [&](int t, const T* at) { rows[t] = Row::load(at); });
    }
    INLINE void store(Place<T> to, Steps steps) const {
        to.for_each_step(steps, [&](int t, T* at) { rows[t].store(at); });
    }
    INLINE float operator()(int t, int c) const { return rows[t][c]; }
    INLINE void set(int t, int c, float value) { rows[t].set(c, value); }

    template <class Value>
    INLINE void fill(const Value& value) {
        UNROLLED_FOR (int t = 0; t < kSteps; t++) {
            UNROLLED_FOR (int c = 0; c < kChannels; c++) set(t, c, value(t, c));
        }
    }
};

// Steps are contiguous, so a whole, aligned block moves 16 bytes at a time. Any other goes step by step.
template <class T, int kChannels>
struct TimeMajorTile {
    using Row = Pack<T, kSteps>;
    Row rows[kChannels] = {};

    INLINE void load(Place<const T> from, Steps steps) {
        if (is_vectorized(from, steps)) [[likely]] {
            UNROLLED_FOR (int c = 0; c < kChannels; c++)
                rows[c] = Row::load(from.origin + c * from.channel_stride);
        } else if (!steps.empty()) {
            for_each_element(from, steps, [&](int t, int c, const T* at) { rows[c].set_raw(t, *at); });
        }
    }
    // By a whole warp.
    INLINE void store(Place<T> to, Steps steps) const {
        const bool is_vector = is_vectorized(to, steps);
        if constexpr (sizeof(Row) == 32) {
            const u32 pair = 3u << (lane() & ~1u);
            if ((__ballot_sync(kWholeWarp, is_vector) & pair) == pair) [[likely]]
                return store_sectors(to, pair);
        }
        if (is_vector) {
            UNROLLED_FOR (int c = 0; c < kChannels; c++) rows[c].store(to.origin + c * to.channel_stride);
        } else if (!steps.empty()) {
            for_each_element(to, steps, [&](int t, int c, T* at) { *at = rows[c].raw(t); });
        }
    }
    INLINE float operator()(int t, int c) const { return rows[c][t]; }
    INLINE void set(int t, int c, float value) { rows[c].set(t, value); }

  private:
    static INLINE u32 lane() { return (threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize; }

    // A row is one 32-byte sector, but a store moves 16. Two lanes trade halves, and write whole sectors.
    INLINE void store_sectors(Place<T> to, u32 pair) const {
        const bool is_odd = lane() % 2;
        T* const theirs = reinterpret_cast<T*>(__shfl_xor_sync(pair, reinterpret_cast<u64>(to.origin), 1));
        __builtin_assume(__isGlobal(theirs));
        UNROLLED_FOR (int c = 0; c < kChannels; c++) {
            Pack<T, 8> of_even, of_odd;
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                const u32 low = rows[c].words[i], high = rows[c].words[4 + i];
                const u32 received = __shfl_xor_sync(pair, is_odd ? low : high, 1);
                of_even.words[i] = is_odd ? received : low;
                of_odd.words[i] = is_odd ? high : received;
            }
            const i64 offset = c * to.channel_stride + 8 * is_odd;
            of_even.store((is_odd ? theirs : to.origin) + offset);
            of_odd.store((is_odd ? to.origin : theirs) + offset);
        }
    }

    template <class U>
    static INLINE bool is_vectorized(Place<U> at, Steps steps) {
        const u64 offsets =
            reinterpret_cast<u64>(at.origin) | (kChannels > 1 ? at.channel_stride * sizeof(T) : 0);
        return steps.whole() && at.step_stride == 1 && offsets % 16 == 0;
    }
    template <class U, class Visit>
    static INLINE void for_each_element(Place<U> at, Steps steps, Visit visit) {
        UNROLLED_FOR (int c = 0; c < kChannels; c++, at.origin += at.channel_stride) {
            at.for_some_steps(steps, [&](int t, U* element) { visit(t, c, element); });
        }
    }
};

template <class T, int kChannels, bool kTimeMajor>
using Tile = Either<kTimeMajor, TimeMajorTile<T, kChannels>, TokenMajorTile<T, kChannels>>;

}  // namespace cuspear::swr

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
        if (steps.whole()) {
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
        if (is_vectorized(from, steps)) {
            UNROLLED_FOR (int c = 0; c < kChannels; c++)
                rows[c] = Row::load(from.origin + c * from.channel_stride);
        } else if (!steps.empty()) {
            for_each_element(from, steps, [&](int t, int c, const T* at) { rows[c].set_raw(t, *at); });
        }
    }
    INLINE void store(Place<T> to, Steps steps) const {
        if (is_vectorized(to, steps)) {
            UNROLLED_FOR (int c = 0; c < kChannels; c++) rows[c].store(to.origin + c * to.channel_stride);
        } else if (!steps.empty()) {
            for_each_element(to, steps, [&](int t, int c, T* at) { *at = rows[c].raw(t); });
        }
    }
    INLINE float operator()(int t, int c) const { return rows[c][t]; }
    INLINE void set(int t, int c, float value) { rows[c].set(t, value); }

  private:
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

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
        } else if (!steps.empty()) {
            walk([&](int t, T* at) {
                if (steps.contains(t)) visit(t, at);
            });
        }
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

// Steps are contiguous, and blocks are aligned to 16 bytes and either whole or empty. See also
// shifted_tile.cuh.
template <class T, int kChannels>
struct TimeMajorTile {
    using Row = Pack<T, kSteps>;
    Row rows[kChannels] = {};

    INLINE void load(Place<const T> from, Steps steps) {
        if (steps.empty()) return;
        UNROLLED_FOR (int c = 0; c < kChannels; c++)
            rows[c] = Row::load(from.origin + c * from.channel_stride);
    }
    // By a whole warp.
    INLINE void store(Place<T> to, Steps steps) const {
        const u32 pair = 3u << (lane_of_patch() & ~1u);
        if ((__ballot_sync(kWholeWarp, !steps.empty()) & pair) == pair) [[likely]]
            return store_sectors(to, pair);
        if (steps.empty()) return;
        UNROLLED_FOR (int c = 0; c < kChannels; c++) rows[c].store(to.origin + c * to.channel_stride);
    }
    INLINE float operator()(int t, int c) const { return rows[c][t]; }
    INLINE void set(int t, int c, float value) { rows[c].set(t, value); }

  private:
    // A sector has 32 bytes, but a store moves 16. Two lanes trade halves, and write whole sectors.
    INLINE void store_sectors(Place<T> to, u32 pair) const {
        const bool is_odd = lane_of_patch() % 2;
        T* const theirs = reinterpret_cast<T*>(__shfl_xor_sync(pair, reinterpret_cast<u64>(to.origin), 1));
        __builtin_assume(__isGlobal(theirs));
        constexpr int kHalf = 16 / sizeof(T);  // The steps in half a sector.
        UNROLLED_FOR (int c = 0; c < kChannels; c++) {
            UNROLLED_FOR (int sector = 0; sector < sizeof(Row) / 32; sector++) {
                const u32* words = rows[c].words + 8 * sector;
                Pack<T, kHalf> of_even, of_odd;
                UNROLLED_FOR (int i = 0; i < 4; i++) {
                    const u32 low = words[i], high = words[4 + i];
                    const u32 received = __shfl_xor_sync(pair, is_odd ? low : high, 1);
                    of_even.words[i] = is_odd ? received : low;
                    of_odd.words[i] = is_odd ? high : received;
                }
                const i64 offset = c * to.channel_stride + (2 * sector + is_odd) * kHalf;
                of_even.store((is_odd ? theirs : to.origin) + offset);
                of_odd.store((is_odd ? to.origin : theirs) + offset);
            }
        }
    }
};

}  // namespace cuspear::swr
